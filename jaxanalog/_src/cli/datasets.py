"""Data sets: the digits in the package, files in a folder, or the user's own arrays."""

import gzip
import math
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.cli import dataset_files, user_code
from jaxanalog._src.cli.dataset_files import Stored

_MAX_CLASSES = 100_000


class Examples(NamedTuple):
    """Float32 images `[n, height, width, channels]`, or a user's inputs, and int32 labels."""

    images: np.ndarray
    labels: np.ndarray


class Dataset(NamedTuple):
    """A training set and a test set."""

    train: Examples
    test: Examples

    @property
    def classes(self) -> int:
        """The number of classes."""
        return int(max(self.train.labels.max(), self.test.labels.max())) + 1


def load(folder: str | None, pixels: bool | None = None) -> Dataset:
    """Return the data in a folder, or the packaged digits for None.

    `pixels` says whether the inputs are divided by 255. With None, they are if the files hold
    images of bytes.
    """
    if folder is None:
        return _digits()
    stored, holds_images = dataset_files.read(Path(folder))
    data = _dataset(stored, are_images=True)
    if pixels is None:
        inputs = [one.array for one in stored[::2]]
        holds_images |= all(a.dtype == np.uint8 and a.ndim > 2 for a in inputs)
        largest = max(float(a.max()) for a in inputs)
        are_bytes = 1 < largest <= 255 and all(map(_are_counts, inputs))
        if are_bytes and largest > 127 and not holds_images:
            raise ValueError(
                f"{stored[0].name} holds whole numbers up to {largest:g}, but not as uint8 images;"
                " set data.pixels=true to divide them by 255, or false to use them as they are"
            )
        pixels = are_bytes and holds_images
    return _as_pixels(data) if pixels else data


def divided(data: Dataset) -> Dataset:
    """Return the data with their inputs divided by 255."""
    return Dataset(*(Examples(x.astype("f", copy=False) / 255, y) for x, y in data))


def _as_pixels(data: Dataset) -> Dataset:
    low, high = min(x.min() for x, _ in data), max(x.max() for x, _ in data)
    if low < 0 or not 1 < high <= 255:
        raise ValueError(
            f"data.pixels is true, but the inputs run from {low:g} to {high:g}; give pixels from 0"
            " to 255, or leave it out"
        )
    return divided(data)


def from_factory(name: str, are_images: bool, pixels: bool | None = None) -> Dataset:
    """Return the arrays of the user's function, in their own shapes unless they must be images."""
    given = user_code.call("data.factory", name)
    names = [names[0] for names in dataset_files.PARTS]
    if isinstance(given, Mapping):
        given = [given[key] for key in names if key in given]
    elif isinstance(given, tuple | list) and all(isinstance(p, tuple | list) for p in given):
        given = [array for pair in given for array in pair] if len(given) == 2 else given
    if not isinstance(given, tuple | list) or len(given) != 4:
        raise TypeError(
            f"data.factory returns {checks.describe(given)}; return ((x_train, y_train), (x_test,"
            " y_test)), or a dict with those four names"
        )
    pairs = zip(names, given, strict=True)
    data = _dataset([Stored(f"{k} of {name}", np.asarray(a)) for k, a in pairs], are_images)
    return _as_pixels(data) if pixels else data


def _dataset(stored: list[Stored], are_images: bool) -> Dataset:
    x_train, y_train, x_test, y_test = stored
    train, test = _examples(x_train, y_train, are_images), _examples(x_test, y_test, are_images)
    if train.images.shape[1:] != test.images.shape[1:]:
        raise ValueError(
            f"{x_test.name} has images of shape {test.images.shape[1:]} and {x_train.name} of"
            f" {train.images.shape[1:]}; use the files of one data set"
        )
    return Dataset(train, test)


def augmented(rng: np.random.Generator, images: np.ndarray) -> np.ndarray:
    """Shift each image by up to an eighth of its size, filling with zeros, and mirror half."""
    n, height, width, _ = images.shape
    down, along = height // 8, width // 8
    padded = np.pad(images, [(0, 0), (down, down), (along, along), (0, 0)])
    rows = rng.integers(0, 2 * down + 1, (n, 1)) + np.arange(height)
    columns = rng.integers(0, 2 * along + 1, (n, 1)) + np.arange(width)
    columns = np.where(rng.random((n, 1)) < 0.5, columns[:, ::-1], columns)
    return np.asarray(padded[np.arange(n)[:, None, None], rows[:, :, None], columns[:, None]])


def _digits() -> Dataset:
    packed = resources.files(__package__).joinpath("digits", "digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).decode().splitlines(), np.float32, delimiter=",")
    images, labels = table[:, :-1].reshape(-1, 8, 8, 1) / 16, table[:, -1].astype(np.int32)
    held_out = np.arange(len(table)) % 5 == 0
    return Dataset(*(Examples(images[part], labels[part]) for part in (~held_out, held_out)))


def _are_tokens(array: np.ndarray) -> bool:
    """Return whether an array holds token numbers: integers, but not bytes, which are pixels."""
    return array.dtype.kind in "iu" and array.dtype != np.uint8


def _are_counts(array: np.ndarray) -> bool:
    """Return whether an array holds only whole numbers that are not negative."""
    return bool(array.min() >= 0 and (array == np.floor(array)).all())


def _examples(images: Stored, labels: Stored, are_images: bool) -> Examples:
    for name, array in (images, labels):
        if array.dtype.kind not in "buif" or not array.size or not np.isfinite(array).all():
            raise ValueError(f"{name} is empty, or has values that are not finite numbers; mend it")
    x, y = np.atleast_1d(images.array), _as_labels(labels)
    x = _as_images(images) if are_images else x.astype(np.int32 if _are_tokens(x) else "f")
    if len(x) != len(y):
        raise ValueError(
            f"{images.name} has {len(x)} images and {labels.name} has {len(y)} labels;"
            " use the files of one data set"
        )
    return Examples(x, y)


def _as_images(stored: Stored) -> np.ndarray:
    """Return flat, grey or channels-first images as float32 `[n, height, width, channels]`."""
    x = stored.array.astype(np.float32)
    if x.ndim == 2:
        side = math.isqrt(x.shape[1])
        x = x.reshape(len(x), side if side**2 == x.shape[1] else 1, -1)
    if x.ndim == 3:
        x = x[..., None]
    if x.ndim != 4:
        raise ValueError(f"{stored.name} has shape {x.shape}; use [n, height, width(, channels)]")
    channels_first = x.shape[1] in (1, 3) and x.shape[3] > 4
    return np.moveaxis(x, 1, 3) if channels_first else x


def _as_labels(stored: Stored) -> np.ndarray:
    """Return class numbers, a column of them or one-hot rows as int32 `[n]`."""
    y: np.ndarray = stored.array.astype(np.float64)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and _are_counts(y) and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.ndim != 1 or not _are_counts(y) or y.max() >= _MAX_CLASSES:
        raise ValueError(
            f"{stored.name} has shape {y.shape} and values from {y.min():g} to {y.max():g};"
            " use one class number for each image, counted from 0, or one-hot rows"
        )
    return y.astype(np.int32)

"""Reading a data set's four arrays from IDX files, an .npz file, or CIFAR-10 as it is published.

No file can run code. The source of CIFAR-10's formats is Krizhevsky, Learning Multiple Layers of
Features from Tiny Images (2009).
"""

import gzip
import io
import math
import pickle
import re
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jaxanalog._src.base import checks

_AGAIN = "download or copy it again"

# The four arrays: how each is named in an .npz, and the end of its IDX file's name.
PARTS = {
    ("x_train", "train_images"): r"train[-_.]images[-_.]idx3[-_.]ubyte",
    ("y_train", "train_labels"): r"train[-_.]labels[-_.]idx1[-_.]ubyte",
    ("x_test", "test_images"): r"(t10k|test)[-_.]images[-_.]idx3[-_.]ubyte",
    ("y_test", "test_labels"): r"(t10k|test)[-_.]labels[-_.]idx1[-_.]ubyte",
}
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}

_CIFAR_BATCHES = (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch")
_CIFAR_BATCH = re.compile(r"(data_batch_\d|test_batch)(\.bin)?", re.IGNORECASE)
_CIFAR_ARCHIVE = re.compile(r"cifar-?10(?!0).*\.(tar|tar\.gz|tgz|gz)", re.IGNORECASE)
_CIFAR_PIXELS = 3 * 32 * 32


class Stored(NamedTuple):
    """An array as a file holds it, and its name for errors."""

    name: str
    array: np.ndarray


def read(path: Path) -> tuple[list[Stored], bool]:
    """Return the arrays of `PARTS` in a file or a folder, and whether the format is for images."""
    if path.is_file() and path.suffix.lower() == ".npz":
        return _read_npz(path), False
    if (arrays := _find_cifar(path)) is not None:
        return [Stored(str(path), array) for array in arrays], True
    if not path.is_dir():
        hidden = f", with {unseen}" if (unseen := checks.unseen(str(path))) else ""
        raise ValueError(
            f"data.folder is {str(path)!r}{hidden}, which is not a folder; name one that holds"
            " IDX files, CIFAR-10 or an .npz, with --set data.folder=PATH"
        )
    files = sorted(f for f in path.iterdir() if f.is_file() and not f.name.startswith("."))
    matches = [
        [f for f in files if re.search(rf"{pattern}(\.gz)?$", f.name, re.IGNORECASE)]
        for pattern in PARTS.values()
    ]
    archives = [f for f in files if f.suffix.lower() == ".npz"]
    if archives and not all(matches):
        if len(archives) > 1:
            raise ValueError(f"{path} has several .npz files; set data.folder to one of them")
        return _read_npz(archives[0]), False
    usual = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
    for name, found in zip(usual, matches, strict=True):
        if not found:
            raise ValueError(
                f"{path} has no {name}-ubyte, gzipped or not, and no .npz; add the file,"
                " or name another folder with --set data.folder=PATH"
            )
        if len({f.name.lower().removesuffix(".gz") for f in found}) > 1:
            names = " and ".join(f.name for f in found)
            raise ValueError(f"{path} has {names}; keep one data set in a folder")
    return [_read_idx(found[0]) for found in matches], True


def _read_idx(path: Path) -> Stored:
    raw = path.read_bytes()
    try:
        while raw.startswith(b"\x1f\x8b"):  # A browser may add or remove the compression.
            raw = gzip.decompress(raw)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise ValueError(f"{path} is a truncated or damaged gzip file; {_AGAIN}") from None
    if len(raw) >= 4 and (raw[:2] != b"\0\0" or raw[2] not in _IDX_TYPES):
        raise ValueError(f"{path} is not an IDX file: it starts with {raw[:8]!r}; {_AGAIN}")
    if len(raw) < 4 or len(raw) < (start := 4 + 4 * raw[3]):
        raise ValueError(f"{path} is truncated within its header; {_AGAIN}")
    shape, dtype = np.frombuffer(raw[4:start], ">u4").tolist(), np.dtype(_IDX_TYPES[raw[2]])
    expected = start + math.prod(shape) * dtype.itemsize
    if len(raw) != expected:
        state = "truncated" if len(raw) < expected else "too long"
        raise ValueError(f"{path} is {state}: {len(raw)} bytes, not {expected}; {_AGAIN}")
    return Stored(str(path), np.frombuffer(raw, dtype, offset=start).reshape(shape))


def _read_npz(path: Path) -> list[Stored]:
    with path.open("rb") as file:
        starts_well = file.read(2) == b"PK"
    if not starts_well or not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated, or not an .npz file; {_AGAIN}")
    stored = []
    with np.load(path, allow_pickle=False) as archive:
        keys = {key.lower(): key for key in archive.files}
        for names in PARTS:
            key = next((keys[name] for name in names if name in keys), None)
            if key is None:
                raise ValueError(
                    f"{path} has no array {names[0]}, only {archive.files};"
                    " save x_train, y_train, x_test and y_test"
                )
            try:
                stored.append(Stored(f"{key} in {path}", np.asarray(archive[key])))
            except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(
                    f"{key} in {path} cannot be read ({error}); save it again as a numeric array"
                ) from None
    return stored


def _find_cifar(path: Path) -> list[np.ndarray] | None:
    """Return CIFAR-10's training images and labels and then its test set's, if a path has them."""
    if path.is_file():
        is_archive = path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))
        if is_archive or _CIFAR_ARCHIVE.fullmatch(path.name):
            return _joined_batches(path, _unpacked_batches(path))
        return None
    for folder in (path, *sorted(path.glob("cifar-10-batches-*"))):
        matches = ((_CIFAR_BATCH.fullmatch(file.name), file) for file in sorted(folder.glob("*")))
        if files := {match[1].lower(): file for match, file in matches if match}:
            return _joined_batches(folder, {k: file.read_bytes() for k, file in files.items()})
    archives = (f for f in sorted(path.glob("*")) if _CIFAR_ARCHIVE.fullmatch(f.name))
    return next((_find_cifar(file) for file in archives if file.is_file()), None)


def _unpacked_batches(path: Path) -> dict[str, bytes]:
    try:
        with tarfile.open(path) as archive:
            return {
                match[1].lower(): file.read()
                for member in archive
                if member.isfile()
                and (match := _CIFAR_BATCH.fullmatch(Path(member.name).name))
                and (file := archive.extractfile(member))
            }
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error):
        raise ValueError(f"{path} is truncated, or not a tar archive; {_AGAIN}") from None


def _joined_batches(path: Path, files: dict[str, bytes]) -> list[np.ndarray]:
    if missing := [name for name in _CIFAR_BATCHES if name not in files]:
        raise ValueError(f"{path} lacks CIFAR-10's {', '.join(missing)}; {_AGAIN}")
    *train, test = (_read_batch(f"{name} in {path}", files[name]) for name in _CIFAR_BATCHES)
    return [*map(np.concatenate, zip(*train, strict=True)), *test]


def _read_batch(name: str, raw: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the images `[n, 32, 32, 3]` and the labels of a binary or a pickled batch."""
    if raw.startswith(pickle.PROTO):  # A binary batch starts with a label.
        pixels, labels = _unpickled_batch(name, raw)
    elif raw and len(raw) % (_CIFAR_PIXELS + 1) == 0:
        records = np.frombuffer(raw, np.uint8).reshape(-1, _CIFAR_PIXELS + 1)
        pixels, labels = records[:, 1:], records[:, 0]
    else:
        raise ValueError(f"{name} has {len(raw)} bytes, not whole records of 3073; {_AGAIN}")
    has_labels = labels.ndim == 1 and labels.size and np.isin(labels, range(10)).all()
    if not has_labels or pixels.dtype != np.uint8 or pixels.size != labels.size * _CIFAR_PIXELS:
        raise ValueError(f"{name} does not hold 32x32 images with labels from 0 to 9; {_AGAIN}")
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def _unpickled_batch(name: str, raw: bytes) -> tuple[np.ndarray, np.ndarray]:
    def as_array(value: object) -> np.ndarray:
        if isinstance(value, bytes | bytearray):
            return np.frombuffer(value, np.uint8)
        # A pickle can set any attribute of a stand-in, and NumPy would obey `__array_interface__`.
        array = value.array if isinstance(value, _PickledArray) else value
        if type(array) is not np.ndarray and not _is_plain_numbers(array):
            raise _NotABatchError("its 'data' or 'labels' is not an array or a list of numbers")
        return np.array(array)

    try:
        batch = _BatchUnpickler(io.BytesIO(raw), encoding="bytes").load()
        pixels, labels = (batch.get(key, batch.get(key.encode())) for key in ("data", "labels"))
        if pixels is None or labels is None:
            raise _NotABatchError("it lacks the entry 'data' or 'labels'")
        return as_array(pixels), as_array(labels)
    except _NotABatchError as error:
        raise ValueError(
            f"{name} does not hold 32x32 images as CIFAR-10 does: {error}; use the published"
            " batches, or an .npz"
        ) from None
    except Exception:  # A damaged pickle can raise anything.
        raise ValueError(f"{name} is truncated or damaged; {_AGAIN}") from None


def _is_plain_numbers(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain_numbers, value))
    return isinstance(value, int | float)


class _NotABatchError(Exception):
    """A pickle holds something other than a batch of CIFAR-10."""


class _PickledType:
    """Stands in for `numpy.dtype` in a pickle, and accepts only the types of numbers."""

    def __init__(self, code: str | np.dtype, *flags: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "iuf":
            raise _NotABatchError(f"it has an array of type {self.dtype}")

    def __setstate__(self, state: tuple[int, Literal["<", ">", "|"]]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray:
    """Stands in for `numpy.ndarray` in a pickle, since NumPy trusts the state that it is given."""

    def __init__(self, *arguments: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[int, tuple[int, ...], _PickledType, bool, bytes]) -> None:
        _, shape, kind, is_fortran, data = state
        # The type is checked again, since a pickle can also set attributes of these classes.
        self.array = np.frombuffer(data, _PickledType(kind.dtype).dtype).reshape(
            shape, order="F" if is_fortran else "C"
        )


class _BatchUnpickler(pickle.Unpickler):
    """Builds Python's plain values and arrays of numbers. It imports nothing that a file names."""

    def find_class(self, module: str, name: str) -> object:
        """Return the stand-in for a function or a class with which NumPy pickles an array."""

        def from_buffer(data: bytes, kind: _PickledType, shape: tuple[int], order: str) -> object:
            array = _PickledArray()
            array.__setstate__((1, shape, kind, order == "F", data))
            return array

        stand_ins = {
            "numpy.dtype": _PickledType,
            "numpy.ndarray": _PickledArray,
            "numpy._reconstruct": _PickledArray,
            "numpy._frombuffer": from_buffer,
            "_codecs.encode": lambda text, _: text.encode("latin-1"),  # Bytes, in protocol 2.
        }
        if (key := f"{module.partition('.')[0]}.{name}") not in stand_ins:
            raise _NotABatchError(f"it names {module}.{name}, and a data file may not run code")
        return stand_ins[key]

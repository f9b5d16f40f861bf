"""Data files as people really have them."""

import gzip
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from support import refused

from jaxanalog._src.cli import datasets

RNG = np.random.default_rng(0)
ARRAYS = {
    "x_train": RNG.integers(0, 256, (12, 6, 6), np.uint8),
    "y_train": np.arange(12, dtype=np.uint8) % 3,
    "x_test": RNG.integers(0, 256, (4, 6, 6), np.uint8),
    "y_test": np.arange(4, dtype=np.uint8) % 3,
}
NAMES = ["train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1"]


def write_idx(folder, rename=str, pack=bytes):
    for name, a in zip(NAMES, ARRAYS.values(), strict=True):
        raw = struct.pack(f">4B{a.ndim}I", 0, 0, 8, a.ndim, *a.shape) + a.tobytes()
        (folder / rename(f"{name}-ubyte")).write_bytes(pack(raw))


def assert_clean(path, pixels=None):
    loaded = datasets.load(str(path), pixels)
    for (images, labels), part in zip(loaded, ("train", "test"), strict=True):
        np.testing.assert_array_equal(
            images, np.float32(ARRAYS[f"x_{part}"][..., None]) / 255, strict=True
        )
        np.testing.assert_array_equal(labels, np.int32(ARRAYS[f"y_{part}"]), strict=True)
    assert loaded.classes == 3


def test_the_packaged_digits():
    train, test = datasets.load(None)
    assert (train.images.shape, test.images.shape) == ((1437, 8, 8, 1), (360, 8, 8, 1))
    assert (train.images.min(), train.images.max()) == (0, 1)
    assert set(train.labels) == set(test.labels) == set(range(10))


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, bytes),
        (lambda name: name + ".gz", gzip.compress),
        (lambda name: name + ".gz", bytes),
        (str, gzip.compress),
        (lambda name: name.replace("-idx", ".idx").upper(), bytes),
        (lambda name: "emnist-" + name.replace("t10k", "test"), bytes),
    ],
)
def test_idx_files(tmp_path, rename, pack):
    write_idx(tmp_path, rename, pack)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"macOS leaves these")
    assert_clean(tmp_path)


@pytest.mark.parametrize(
    ("images", "labels", "pixels"),
    [
        (np.asarray, np.asarray, None),
        (np.float64, np.float32, True),
        (lambda x: np.float32(x) / 255, lambda y: np.eye(3)[y], None),
        (lambda x: x.reshape(len(x), -1), lambda y: y[:, None], True),
        (lambda x: x[:, None], np.int64, None),
        (lambda x: x[..., None], np.asarray, None),
    ],
)
def test_npz_files(tmp_path, images, labels, pixels):
    arrays = {name.title(): (images if "x" in name else labels)(a) for name, a in ARRAYS.items()}
    np.savez_compressed(tmp_path / "mnist.npz", **arrays)
    assert_clean(tmp_path, pixels)
    assert_clean(tmp_path / "mnist.npz", pixels)


def largest(tmp_path, x, pixels=None):
    np.savez(tmp_path / "a.npz", x_train=x, y_train=[0], x_test=x, y_test=[1])
    return datasets.load(str(tmp_path), pixels).train.images.max()


@pytest.mark.parametrize(
    ("x", "pixels", "expected"),
    [
        (np.float32([[1, 5, 3, 2]]), None, 5),
        (np.uint8([[1, 5, 3, 2]]), None, 5),
        (np.int64([[[1, 16], [3, 2]]]), None, 16),
        (np.uint8([[[0, 1], [1, 0]]]), None, 1),
        (np.uint8([[[0, 51], [1, 0]]]), None, 0.2),
        (np.uint8([[[0, 255], [1, 0]]]), False, 255),
        (np.float32([[0.5, 127.5]]), True, 0.5),
    ],
)
def test_only_pixels_are_divided_by_255(tmp_path, x, pixels, expected):
    assert largest(tmp_path, x, pixels) == np.float32(expected)


def test_what_may_be_pixels_is_asked_about(tmp_path):
    for x in (np.uint8([[0, 255]]), np.float32([[[0, 254]]])):
        with refused("x_train in .* set data.pixels=true to divide them by 255, or false"):
            largest(tmp_path, x)
    with refused("data.pixels is true, but the inputs run from 0 to 1;"):
        largest(tmp_path, np.float32([[0, 1]]), True)
    with refused("data.pixels is true, but the inputs run from -"):
        datasets.from_factory("own_code:signs", False, True)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda raw: raw[:-1], "is truncated: 447 bytes, not 448; download"),
        (lambda raw: raw[:6], "truncated within its header"),
        (lambda raw: b"", "truncated within its header"),
        (lambda raw: raw + b"0", "too long"),
        (lambda raw: gzip.compress(raw)[:-9], "truncated or damaged gzip"),
        (lambda raw: b"<html>404</html>", "not an IDX file"),
    ],
)
def test_damaged_idx_files(tmp_path, pack, message):
    write_idx(tmp_path, pack=pack)
    with refused(f"train-images-idx3-ubyte.*{message}"):
        datasets.load(str(tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "has no array y_test"),
        ({"y_train": np.arange(5)}, "12 images and .* 5 labels"),
        ({"y_train": np.arange(12) - 1}, "counted from 0"),
        ({"y_train": np.arange(12) / 2}, "counted from 0"),
        ({"x_test": np.ones((4, 5, 5))}, "the files of one data set"),
        ({"x_test": np.full((4, 6, 6), np.nan)}, "not finite"),
        ({"x_test": np.array([{}])}, "as a numeric array"),
    ],
)
def test_bad_npz_files(tmp_path, changes, message):
    np.savez(tmp_path / "a.npz", **{k: v for k, v in (ARRAYS | changes).items() if v is not None})
    with refused(message):
        datasets.load(str(tmp_path))


def test_missing_and_ambiguous_files(tmp_path):
    with refused("not a folder.*--set data.folder=PATH"):
        datasets.load(str(tmp_path / "nowhere"))
    write_idx(tmp_path)
    write_idx(tmp_path, lambda name: name + ".gz", gzip.compress)
    assert_clean(tmp_path)
    for path in tmp_path.glob("t10k-labels*"):
        path.unlink()
    with refused("has no t10k-labels-idx1-ubyte"):
        datasets.load(str(tmp_path))
    write_idx(tmp_path, lambda name: "other-" + name)
    with refused("keep one data set in a folder"):
        datasets.load(str(tmp_path))
    archive = tmp_path / "a.npz"
    np.savez(archive, **ARRAYS)
    archive.write_bytes(archive.read_bytes()[:-30])
    with refused("a.npz is truncated"):
        datasets.load(str(archive))
    with zipfile.ZipFile(archive, "w") as file:
        for name in ARRAYS:
            file.writestr(f"{name}.npy", b"")
    with refused("is empty"):
        datasets.load(str(archive))
    archive.write_bytes(b"junk" + archive.read_bytes())
    with refused("not an .npz file"):
        datasets.load(str(archive))


PIXELS = RNG.integers(0, 256, (6, 2, 3072), np.uint8)
BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]


def python2_pickle(pixels, labels):
    """The opcodes of the published batches: byte strings, with a numpy array's state."""
    array = b"cnumpy.core.multiarray\n_reconstruct\nq\x03"
    array += b"cnumpy\nndarray\nq\x04K\x00\x85U\x01b\x87Rq\x05"
    array += b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07"
    array += b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
    array += struct.pack("<I", pixels.size) + pixels.tobytes() + b"tb"
    numbers = b"".join(b"K" + bytes([label]) for label in labels)
    rest = b"U\x06labelsq\x08]q\t(" + numbers + b"eU\x0bbatch_labelq\nU\x05batchq\x0bu."
    return b"\x80\x02}q\x01(U\x04dataq\x02" + array + rest


def write_cifar(root, version):
    folder = root / f"cifar-10-batches-{'bin' if version == 'binary' else 'py'}"
    folder.mkdir()
    for n, (name, pixels) in enumerate(zip(BATCHES, PIXELS, strict=True)):
        if version == "binary":
            (folder / f"{name}.bin").write_bytes(np.uint8(np.c_[[n, 9], pixels]).tobytes())
        elif version == "python":
            (folder / name).write_bytes(python2_pickle(pixels, [n, 9]))
        else:
            (folder / name).write_bytes(pickle.dumps({"labels": [n, 9], "data": pixels}, version))
    return folder


@pytest.mark.parametrize("version", ["binary", "python", 2, 4, 5])
def test_cifar_in_each_version_packed_or_not(tmp_path, version):
    folder = write_cifar(tmp_path, version)
    (tmp_path / "downloads").mkdir()
    archive = tmp_path / "downloads" / "cifar-10-python (1).tar.gz"
    with tarfile.open(archive, "w:gz") as file:
        file.add(folder, folder.name)
    for path in (tmp_path, folder, archive, archive.parent):
        train, test = datasets.load(str(path))
        assert (train.labels.tolist(), test.labels.tolist()) == (
            [0, 9, 1, 9, 2, 9, 3, 9, 4, 9],
            [5, 9],
        )
        assert train.images.shape == (10, 32, 32, 3)
        assert test.images[1, 3, 5, 2] == np.float32(PIXELS[5, 1, 2 * 1024 + 3 * 32 + 5]) / 255


@pytest.mark.parametrize("version", ["binary", "python"])
def test_damaged_cifar_names_the_batch(tmp_path, version):
    (batch,) = write_cifar(tmp_path, version).glob("data_batch_2*")
    batch.write_bytes(batch.read_bytes()[:-100])
    with refused("data_batch_2 in .* download or copy it again"):
        datasets.load(str(tmp_path))
    batch.write_bytes(b"\x80\x02cbuiltins\nexit\n)R.")  # Loading this would end the process.
    with refused("does not hold 32x32 images"):
        datasets.load(str(tmp_path))
    batch.unlink()
    with refused("lacks CIFAR-10's data_batch_2"):
        datasets.load(str(tmp_path))


def test_a_pickled_batch_is_read_by_its_structure(tmp_path):
    batch = write_cifar(tmp_path, 4) / "test_batch"
    expected = datasets.load(str(tmp_path)).test
    for protocol in (2, 5):
        entries = {b"labels": np.array([5, 9], ">i4"), b"data": np.asfortranarray(PIXELS[5])}
        batch.write_bytes(pickle.dumps(entries, protocol))
        np.testing.assert_equal(datasets.load(str(tmp_path)).test, expected)
    for entries, message in [
        ({"labels": [5, 9], "pixels": PIXELS[5]}, "lacks the entry 'data'"),
        ({"labels": [5, 9], "data": PIXELS[5].astype(object)}, "an array of type object"),
        ({"labels": [5, 9], "data": PIXELS[5], "day": range(2)}, "it names builtins.range"),
        ({"labels": [5, 10], "data": PIXELS[5]}, "labels from 0 to 9"),
    ]:
        batch.write_bytes(pickle.dumps(entries))
        with refused(f"test_batch in .*{message}"):
            datasets.load(str(tmp_path))


def test_a_pickled_batch_cannot_make_numpy_read_other_memory(tmp_path):
    mine = np.zeros(3072, np.uint8)
    interface = {"__array_interface__": mine.__array_interface__}

    def body(value):
        return pickle.dumps(value, 2)[2:-1]

    data = b"c_codecs\nencode\n" + body(interface) + b"b"  # An allowed function, with attributes.
    raw = b"\x80\x02}" + body("data") + data + b"s" + body("labels") + body([1]) + b"s."
    (write_cifar(tmp_path, 4) / "test_batch").write_bytes(raw)
    with refused("test_batch in .*not an array or a list of numbers"):
        datasets.load(str(tmp_path))


def test_augmenting_shifts_and_mirrors():
    image = np.zeros((1, 8, 8, 1), "f")
    image[0, 3, 1] = 1
    found = datasets.augmented(np.random.default_rng(0), image.repeat(400, 0))
    places = set(map(tuple, np.argwhere(found)[:, 1:3].tolist()))
    assert places == {(row, column) for row in (2, 3, 4) for column in (0, 1, 2, 5, 6, 7)}

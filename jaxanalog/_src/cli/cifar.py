"""CIFAR-10 as it is published: the binary or the Python version, packed or unpacked.

The Python version's batches are pickles. They are only scanned for their bytes and numbers, and
never loaded, so a file cannot run code. Source: Krizhevsky, Learning Multiple Layers of Features
from Tiny Images (2009).
"""

import gzip
import pickletools
import re
import tarfile
import zlib
from pathlib import Path

import numpy as np

_BATCHES = (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch")
_BATCH = re.compile(r"(data_batch_\d|test_batch)(\.bin)?", re.IGNORECASE)
_ARCHIVE = re.compile(r"cifar-?10(?!0).*\.(tar|tar\.gz|tgz|gz)", re.IGNORECASE)
_PIXELS = 3 * 32 * 32
_AGAIN = "download or copy it again"


def find(path: Path) -> list[np.ndarray] | None:
    """Return the training images and labels and then the test set's, or None if none are there."""
    if path.is_file():
        is_archive = path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))
        return (
            _joined(path, _unpacked(path)) if is_archive or _ARCHIVE.fullmatch(path.name) else None
        )
    for folder in (path, *sorted(path.glob("cifar-10-batches-*"))):
        files = {
            m[1].lower(): f for f in sorted(folder.glob("*")) if (m := _BATCH.fullmatch(f.name))
        }
        if files:
            return _joined(folder, {name: file.read_bytes() for name, file in files.items()})
    archives = [f for f in sorted(path.glob("*")) if _ARCHIVE.fullmatch(f.name) and f.is_file()]
    return find(archives[0]) if archives else None


def _unpacked(path: Path) -> dict[str, bytes]:
    try:
        with tarfile.open(path) as archive:
            return {
                found[1].lower(): archive.extractfile(member).read()  # type: ignore[union-attr]
                for member in archive
                if member.isfile() and (found := _BATCH.fullmatch(Path(member.name).name))
            }
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error):
        raise ValueError(f"{path} is truncated, or not a tar archive; {_AGAIN}") from None


def _joined(path: Path, files: dict[str, bytes]) -> list[np.ndarray]:
    if missing := [name for name in _BATCHES if name not in files]:
        raise ValueError(f"{path} lacks CIFAR-10's {', '.join(missing)}; {_AGAIN}")
    *train, test = (_batch(f"{name} in {path}", files[name]) for name in _BATCHES)
    return [*map(np.concatenate, zip(*train, strict=True)), *test]


def _batch(name: str, raw: bytes) -> tuple[np.ndarray, np.ndarray]:
    if raw.startswith(b"\x80"):  # A binary batch starts with a label.
        pixels, labels = _scanned(name, raw)
    elif raw and len(raw) % (_PIXELS + 1) == 0:
        records = np.frombuffer(raw, np.uint8).reshape(-1, _PIXELS + 1)
        pixels, labels = records[:, 1:], records[:, 0]
    else:
        raise ValueError(f"{name} has {len(raw)} bytes, not whole records of 3073; {_AGAIN}")
    if (
        not len(labels)
        or pixels.size != len(labels) * _PIXELS
        or not 0 <= min(labels) <= max(labels) <= 9
    ):
        raise ValueError(f"{name} does not hold 32x32 images with labels from 0 to 9; {_AGAIN}")
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def _scanned(name: str, raw: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The pixels are the longest string, and the labels the numbers after the string "labels"."""
    longest, last, labels = b"", b"", []
    try:
        for _, value, _ in (
            op for op in pickletools.genops(raw) if not op[0].name.endswith(("PUT", "GET", "FRAME"))
        ):
            if isinstance(value, str | bytes | bytearray):
                last = (
                    value.encode("latin-1", "replace") if isinstance(value, str) else bytes(value)
                )
                longest = max(longest, last, key=len)
            elif isinstance(value, int) and last == b"labels":
                labels.append(value)
    except ValueError:
        raise ValueError(f"{name} is truncated or damaged; {_AGAIN}") from None
    return np.frombuffer(longest, np.uint8), np.array(labels)

"""Writing files so that a crash or a full disk leaves the old ones whole."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxanalog._src.base import checks

PARTIAL = ".partial"
"""The suffix of what is still being written."""


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    is_folder = path.is_dir()
    with contextlib.suppress(*[OSError] * is_folder):  # Not every system can sync a folder.
        handle = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write, which takes the place of `path` once it is whole.

    The new file has the old one's permissions, and a link to the old one leads to it.
    """
    if checks.path("path", path).exists() and not (path.is_file() or path.is_dir()):
        yield path  # A pipe or a terminal holds nothing to lose.
        return
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{secrets.token_hex(4)}{PARTIAL}"
    try:
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        yield partial
        sync(partial)
        if target.is_file():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise type(error)(
            f"{path} could not be written ({error.strerror or error}); free some space, or use a"
            " folder that can be written"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()

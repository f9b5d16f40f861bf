"""The files of a checkpoint: where they lie, how they are checksummed, and how they are verified.

step-120/hardware.json   the format's version, and the tiles, memories and algorithms
step-120/index.json      the metadata, a list of the arrays, and checksums of everything
step-120/arrays/         written by Orbax
"""

import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple, NotRequired, TypedDict, cast

from etils import epath  # type: ignore[import-untyped]

from jaxanalog._src.base import checks
from jaxanalog._src.base.jax import processes
from jaxanalog._src.storage.config_tables import Table

FORMAT = 1
KIND = "jaxanalog checkpoint"
HARDWARE, INDEX, ARRAYS = "hardware.json", "index.json", "arrays"
STEP_NAME = re.compile(r"step-(0|[1-9][0-9]*)")
_BUCKET = re.compile(r"gs://[^/]")
Folder = str | os.PathLike[str]


class Entry(TypedDict, total=False):
    """What index.json says about one leaf.

    Attributes:
        value: A Python number, flag or text. Such a leaf has no other field.
        shape: An array's shape.
        dtype: The name of an array's type.
        key: The name of a PRNG key's implementation.
        is_weak: Whether an array has a weak type, as a Python number does in JAX.
    """

    value: bool | int | float | str
    shape: list[int]
    dtype: str
    key: str
    is_weak: bool


class Index(TypedDict):
    """The content of index.json, without its checksums."""

    step: int
    metadata: Table
    arrays: dict[str, Entry]


class HardwareFile(TypedDict):
    """The content of hardware.json, without its kind and version.

    Attributes:
        tiles: For each group of layers on the same hardware, its configs, and under "layers" its
            members.
        devices: The algorithm and the devices of each in-memory optimizer and bare tile, by name.
        is_complex: Whether each `AnalogMatrix` is complex, by name. Version 0.1.0 did not write it.
    """

    tiles: list[Table]
    devices: dict[str, Table]
    is_complex: NotRequired[dict[str, bool]]


class Saved(NamedTuple):
    """A checkpoint that has been verified: its folder, and its two JSON files."""

    path: epath.Path
    hardware: HardwareFile
    index_file: Index


class DamagedError(ValueError):
    """A checkpoint is not as it was written."""


def as_path(folder: Folder) -> epath.Path:
    """Return the absolute path of a local folder, or of one in a Google Cloud Storage bucket."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder is {checks.describe(folder)}; use a path")
    name = os.fspath(folder)
    if _BUCKET.match(name):
        return epath.Path(name)
    if not name or "://" in name:
        raise ValueError(f"folder is {name!r}; use a local or mounted folder, or gs://BUCKET/NAME")
    path = epath.Path(checks.utf8_path("folder", os.path.expanduser(checks.path("folder", name))))
    if is_remote(path):  # epath spells gs://a as /gs/a.
        raise ValueError(f"folder is {name!r}, which Orbax takes for {path}; use a link to it")
    return path


def as_destination(folder: Folder) -> epath.Path:
    """Return `as_path(folder)`, if a checkpoint that is saved there can be loaded again."""
    path = as_path(folder)
    if re.search(r"\[.+\]", str(path)):  # Orbax looks for its own files with a glob pattern.
        raise ValueError(
            f"folder is {str(path)!r}, and Orbax cannot save under a name with [brackets]; use"
            " another folder"
        )
    return path


def is_remote(path: epath.Path) -> bool:
    """Return whether a path lies in a bucket."""
    return "://" in str(path)


def of_step(folder: epath.Path, step: int) -> epath.Path:
    """Return where a step's checkpoint lies."""
    return folder / f"step-{step}"


def steps(folder: Folder) -> list[int]:
    """Return the steps that a folder has checkpoints of, the latest last.

    The folder need not exist:

    >>> steps("no/such/folder")
    []
    """
    path = as_path(folder)
    names = (STEP_NAME.fullmatch(child.name) for child in (path.iterdir() if path.is_dir() else ()))
    found = sorted(int(name[1]) for name in names if name)
    if is_remote(path):  # There a step is written in place, and its index comes last.
        return [step for step in found if (of_step(path, step) / INDEX).exists()]
    return found


def _files_in(folder: epath.Path) -> Iterator[epath.Path]:
    """Yield every file under a folder, at any depth."""
    for child in folder.iterdir():
        if not child.is_dir():
            yield child
        elif child != folder:  # A bucket can list a folder among its own entries.
            yield from _files_in(child)


def write_json_files(path: epath.Path, hardware: HardwareFile, index: Index) -> None:
    """Write hardware.json and then index.json, with the checksums of a checkpoint's arrays."""
    versioned = {"kind": KIND, "format": FORMAT, **hardware}
    files = {
        file.relative_to(path).as_posix(): _size_and_checksum(file)
        for file in sorted(_files_in(path / ARRAYS))
    }
    listed = {**index, "files": files, "hardware_checksum": _checksum(versioned)}
    contents = {HARDWARE: versioned, INDEX: {**listed, "checksum": _checksum(listed)}}
    for name, content in contents.items():
        (path / name).write_bytes(f"{_readable_json(content)}\n".encode("ascii"))


def _readable_json(value: object, indent: str = "") -> str:
    """Return JSON with a line for each setting, in which short lists stay on one line."""
    flat, inner = json.dumps(value), indent + "  "
    if not isinstance(value, dict | list) or len(flat) + len(indent) <= 72:
        return flat
    if isinstance(value, list):
        lines, brackets = [_readable_json(item, inner) for item in value], "[]"
    else:
        lines = [f"{json.dumps(key)}: {_readable_json(item, inner)}" for key, item in value.items()]
        brackets = "{}"
    body = f",\n{inner}".join(lines)
    return f"{brackets[0]}\n{inner}{body}\n{indent}{brackets[1]}"


def _checksum(content: Mapping[str, object]) -> int:
    """Return the CRC-32 of JSON's content, which ignores how its file is laid out and encoded."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _size_and_checksum(path: epath.Path) -> list[int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, checksum]


def opened(folder: epath.Path, step: int | None) -> Saved:
    """Return a folder's checkpoint of a step, or its latest, or the one that the folder is.

    Only the first process reads all the files to verify them.
    """

    def verified_name() -> str:
        path = _chosen(folder, step)
        try:
            verified(path)
        except DamagedError as error:
            number = STEP_NAME.fullmatch(path.name)
            earlier = [n for n in steps(path.parent) if number and n < int(number[1])]
            other = f"load step={earlier[-1]}, or " if earlier else ""
            raise DamagedError(f"{error}; {other}copy the checkpoint again") from None
        return "" if path == folder else str(path.name)

    path = folder / processes.on_first(verified_name)
    return Saved(path, read_hardware(path), cast(Index, _read_json(path / INDEX)))


def _chosen(folder: epath.Path, step: int | None) -> epath.Path:
    known = steps(folder)
    if not known and ((folder / HARDWARE).exists() or (folder / INDEX).exists()):
        if step is not None and folder != of_step(folder.parent, step):
            raise ValueError(f"step is {step}, but {folder} is one checkpoint; leave step out")
        return folder
    if not known:
        state = "holds no jaxanalog checkpoint" if folder.exists() else "does not exist"
        raise ValueError(
            f"{folder} {state}; name a folder that ja.checkpoint.save wrote. Load others with"
            " Orbax itself, and PyTorch's weights with from_torch"
        )
    if step is not None and step not in known:
        raise ValueError(f"step is {step}, which {folder} lacks; choose from {known[-10:]}")
    return of_step(folder, known[-1] if step is None else step)


def verified(path: epath.Path) -> Saved:
    """Return a checkpoint, unless it is foreign, too new, or not as it was written."""
    hardware, index = read_hardware(path), _read_json(path / INDEX)
    if not isinstance(index, dict) or index.pop("checksum", None) != _checksum(index):
        raise DamagedError(f"{path / INDEX} has been changed or damaged")
    if index["hardware_checksum"] != _checksum(hardware):
        raise DamagedError(
            f"{path / HARDWARE} has been changed, and no longer describes the arrays"
        )
    for name, (size, checksum) in index["files"].items():
        if not (file := path / name).is_file():
            raise DamagedError(f"{file} is missing")
        found_size, found_checksum = _size_and_checksum(file)
        if found_size != size:
            state = "truncated" if found_size < size else "too long"
            raise DamagedError(f"{file} is {state}: {found_size} bytes, not {size}")
        if found_checksum != checksum:
            raise DamagedError(f"{file} is damaged: its checksum differs")
    return Saved(path, hardware, cast(Index, index))


def read_hardware(path: epath.Path) -> HardwareFile:
    """Return a checkpoint's hardware.json, unless another program or a later format wrote it."""
    content = _read_json(path / HARDWARE)
    hardware = content if isinstance(content, dict) else {}
    version = hardware.get("format")
    if type(version) is not int or version < 1 or hardware.get("kind") != KIND:
        raise ValueError(f"{path} is not a {KIND}; name a folder that ja.checkpoint.save wrote")
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this version reads up to {FORMAT}; upgrade jaxanalog"
        )
    return cast(HardwareFile, hardware)


def _read_json(path: epath.Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{path} is missing") from None
    except ValueError as error:
        raise DamagedError(f"{path} is truncated, or not JSON ({error})") from None


def set_aside(path: epath.Path) -> epath.Path:
    """Rename a damaged checkpoint, so that its step can be saved again. Return its new path."""
    names = (path.with_suffix(f".damaged-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))

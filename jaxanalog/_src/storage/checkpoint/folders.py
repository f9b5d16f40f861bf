"""Checkpoints on disk. Each is a folder that appears whole or not at all.

step-120/hardware.json   the format's version, and the tiles, memories and algorithms
step-120/index.json      the metadata, a list of the arrays, and checksums of everything
step-120/arrays/         written by Orbax
"""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxanalog._src.base import atomic_files, checks
from jaxanalog._src.base.jax import processes

FORMAT = 1
KIND = "jaxanalog checkpoint"
HARDWARE, INDEX, ARRAYS = "hardware.json", "index.json", "arrays"
_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
Folder = str | os.PathLike[str]


class DamagedError(ValueError):
    """A checkpoint is not as it was written."""


class Saved(NamedTuple):
    """A checkpoint that is whole: its folder, and its two JSON files."""

    path: Path
    hardware: dict[str, Any]
    record: dict[str, Any]


def as_path(folder: Folder) -> Path:
    """Return the absolute path of a local folder."""
    checks.instance("folder", folder, kind=str | os.PathLike, example="a path")  # type: ignore[arg-type]
    if not os.fspath(folder) or "://" in os.fspath(folder):
        raise ValueError(f"folder is {os.fspath(folder)!r}; use a local or mounted folder")
    return checks.utf8_path("folder", os.path.expanduser(checks.path("folder", folder)))


def of_step(folder: Path, step: int) -> Path:
    """Return where a step's checkpoint lies."""
    return folder / f"step-{step}"


def steps(folder: Folder) -> list[int]:
    """Return the steps that a folder has checkpoints of, the latest last. It need not exist."""
    path = as_path(folder)
    names = map(_STEP.fullmatch, os.listdir(path) if path.is_dir() else [])
    return sorted(int(name[1]) for name in names if name)


def write(
    folder: Path,
    step: int | None,
    keep: int | None,
    hardware: dict[str, Any],
    record: dict[str, Any],
    write_arrays: Callable[[Path], None],
) -> Path:
    """Add a checkpoint to a folder, and only then delete all but the last `keep`."""
    # The name is new each time, since the threads of a write that failed may still be at work.
    number, mark = processes.on_first(lambda: (_next_step(folder, step), secrets.token_hex(4)))
    final = of_step(folder, number)
    partial = final.with_suffix(f".{mark}{atomic_files.PARTIAL}")
    try:
        processes.on_first(lambda: _begin(partial))
        write_arrays(partial / ARRAYS)
        processes.on_first(lambda: _finish(partial, final, hardware, {"step": number} | record))
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        earlier = [f", and {of_step(folder, n).name} is intact" for n in steps(folder)[-1:]]
        raise OSError(
            f"{final} could not be written ({error.strerror or error}){''.join(earlier)}; free some"
            " space, or use a folder that can be written"
        ) from error
    processes.on_first(lambda: _prune(folder, keep))
    return final


def _next_step(folder: Path, step: int | None) -> int:
    if (folder / HARDWARE).exists():
        raise ValueError(f"folder is {folder}, which is a checkpoint; use the folder around it")
    for later in (n for n in reversed(steps(folder)) if step is not None and n >= step):
        try:
            verified(of_step(folder, later))
            break
        except DamagedError:
            set_aside(of_step(folder, later))
    last = max(steps(folder), default=-1)
    if step is not None and step <= last:
        raise ValueError(
            f"step is {step}, but {folder} already has step {last}; use a later step, or another"
            " folder"
        )
    return last + 1 if step is None else step


def set_aside(path: Path) -> Path:
    """Rename a damaged checkpoint, so that its step can be saved again."""
    names = (path.with_suffix(f".damaged-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _begin(partial: Path) -> None:
    for old in partial.parent.glob(f"step-*{atomic_files.PARTIAL}"):  # Left by a killed process.
        if _STEP.fullmatch(old.name.partition(".")[0]):
            shutil.rmtree(old, ignore_errors=True)
    partial.mkdir(parents=True)


def _finish(partial: Path, final: Path, hardware: dict[str, Any], record: dict[str, Any]) -> None:
    files = sorted(path for path in partial.rglob("*") if path.is_file())
    hardware = {"kind": KIND, "format": FORMAT} | hardware
    sums = {path.relative_to(partial).as_posix(): _size_and_checksum(path) for path in files}
    record = record | {"files": sums, "hardware_checksum": _checksum(hardware)}
    for name, content in {
        HARDWARE: hardware,
        INDEX: record | {"checksum": _checksum(record)},
    }.items():
        (partial / name).write_text(_readable(content), encoding="ascii", newline="\n")
    for path in [*partial.rglob("*"), partial]:
        atomic_files.sync(path)
    partial.rename(final)
    atomic_files.sync(final.parent)


def _prune(folder: Path, keep: int | None) -> None:
    for step in steps(folder)[:-keep] if keep else ():
        path = of_step(folder, step)
        with contextlib.suppress(OSError, ValueError):  # What is not ours stays.
            _hardware(path)
            shutil.rmtree(path.rename(path.with_suffix(atomic_files.PARTIAL)))


def _readable(value: Any, indent: str = "") -> str:
    """Return JSON with a line for each setting, in which short lists stay on one."""
    flat, inner = json.dumps(value), indent + "  "
    if not isinstance(value, dict | list) or len(flat) + len(indent) <= 72:
        return flat + "\n" * (not indent)
    if isinstance(value, list):
        lines, ends = [_readable(item, inner) for item in value], "[]"
    else:
        lines, ends = [f"{json.dumps(k)}: {_readable(v, inner)}" for k, v in value.items()], "{}"
    return (
        f"{ends[0]}\n{inner}"
        + f",\n{inner}".join(lines)
        + f"\n{indent}{ends[1]}"
        + "\n" * (not indent)
    )


def _checksum(content: Any) -> int:
    """It ignores how the JSON is laid out and encoded."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _size_and_checksum(path: Path) -> list[int]:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
        return [file.tell(), total]


def opened(folder: Path, step: int | None) -> Saved:
    """Return a folder's checkpoint of a step, or its latest, or the one that the folder is."""

    def whole() -> str:
        path = _chosen(folder, step)
        try:
            verified(path)
        except DamagedError as error:
            number = _STEP.fullmatch(path.name)
            earlier = [n for n in steps(path.parent) if number and n < int(number[1])]
            other = f"load step={earlier[-1]}, or " if earlier else ""
            raise DamagedError(f"{error}; {other}copy the checkpoint again") from None
        return path.relative_to(folder).as_posix()

    path = folder / processes.on_first(whole)
    return Saved(path, _hardware(path), _json(path / INDEX))


def _chosen(folder: Path, step: int | None) -> Path:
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


def verified(path: Path) -> Saved:
    """Return a checkpoint, unless it is foreign, too new, or not as it was written."""
    hardware, record = _hardware(path), _json(path / INDEX)
    if not isinstance(record, dict) or record.pop("checksum", None) != _checksum(record):
        raise DamagedError(f"{path / INDEX} has been changed or damaged")
    if record["hardware_checksum"] != _checksum(hardware):
        raise DamagedError(
            f"{path / HARDWARE} has been changed, and no longer describes the arrays"
        )
    for name, (size, checksum) in record["files"].items():
        if not (file := path / name).is_file():
            raise DamagedError(f"{file} is missing")
        if (found := file.stat().st_size) != size:
            state = "truncated" if found < size else "too long"
            raise DamagedError(f"{file} is {state}: {found} bytes, not {size}")
        if _size_and_checksum(file)[1] != checksum:
            raise DamagedError(f"{file} is damaged: its checksum differs")
    return Saved(path, hardware, record)


def _hardware(path: Path) -> dict[str, Any]:
    hardware = _json(path / HARDWARE)
    version = hardware.get("format") if isinstance(hardware, dict) else None
    if type(version) is not int or version < 1 or hardware.get("kind") != KIND:
        raise ValueError(f"{path} is not a {KIND}; name a folder that ja.checkpoint.save wrote")
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this version reads up to {FORMAT}; upgrade jaxanalog"
        )
    return hardware


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{path} is missing") from None
    except ValueError as error:
        raise DamagedError(f"{path} is truncated, or not JSON ({error})") from None

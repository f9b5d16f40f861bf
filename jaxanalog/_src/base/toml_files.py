"""Config, device and memory files. They share one format, with one version."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from jaxanalog._src.base import checks, text_files

FORMAT = 1
"""The version of the files that `dumps` writes. A file without a version is of format 1."""


def dumps(tables: Mapping[str, object]) -> str:
    """Return the TOML text of some tables, headed by the format's version."""
    return tomli_w.dumps({"format": FORMAT, **tables})


def read(path: Path) -> dict[str, object]:
    """Return a TOML file's tables, without the format's version."""
    try:
        raw = checks.path("the file", path).read_bytes()
    except OSError as error:
        found = checks.unseen(str(path))
        remedy = f"its name has {found}, so type it again" if found else "name a TOML file"
        raise ValueError(f"{path} cannot be read ({error.strerror}); {remedy}") from None
    text, encoding = text_files.decode(raw)
    if not encoding.startswith("utf"):  # A wrong code page would change a path without a word.
        raise ValueError(f"{path} is not UTF-8; save it as UTF-8")
    return loads(text, path)


def loads(text: str, path: Path) -> dict[str, object]:
    """Return the tables of TOML text, without the format's version. Messages name `path`."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not TOML: {error}; {_remedy(text, str(error))}") from None
    if (version := checks.integer("format", tables.pop("format", 1), at_least=1)) > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this version reads up to {FORMAT}; upgrade jaxanalog"
        )
    return tables


def _remedy(text: str, error: str) -> str:
    """Return the remedy for a syntax error. It names a character that is unseen or misleading."""
    place = re.search(r"line (\d+), column (\d+)", error)
    letter = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if "\0" in text:
        return f"it has {checks.character(chr(0))}, so save it again as plain text in UTF-8"
    if checks.unseen(letter) or not (letter.isascii() or letter.isalpha()):
        return f"that is {checks.character(letter)}, so remove it or type the plain character"
    return "write name = value, with text and paths in single quotes"

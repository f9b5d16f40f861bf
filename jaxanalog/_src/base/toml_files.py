"""Config, device and memory files. They share one format, with one version."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from jaxanalog._src.base import checks

FORMAT = 1
"""The version of the files that `dumps` writes. One without a version is read as the first."""


def dumps(tables: dict[str, Any]) -> str:
    """Return the text of a file."""
    return tomli_w.dumps({"format": FORMAT} | tables)


def read(path: Path) -> dict[str, Any]:
    """Return a file's tables."""
    try:
        raw = checks.path("the file", path).read_bytes()
    except OSError as error:
        found = checks.unseen(str(path))
        remedy = f"its name has {found}, so type it again" if found else "name a TOML file"
        raise ValueError(f"{path} cannot be read ({error.strerror}); {remedy}") from None
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    return loads(text, path)


def loads(text: str, path: Path) -> dict[str, Any]:
    """Return the tables of text that was found at a path."""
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
    """Name the character at which the parser stopped, if it is easily mistaken or not seen."""
    place = re.search(r"line (\d+), column (\d+)", error)
    letter = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if "\0" in text:
        return f"it has {checks.character(chr(0))}, so save it again as plain text in UTF-8"
    if checks.unseen(letter) or not (letter.isascii() or letter.isalpha()):
        return f"that is {checks.character(letter)}, so remove it or type the plain character"
    return "write name = value, with text and paths in single quotes"

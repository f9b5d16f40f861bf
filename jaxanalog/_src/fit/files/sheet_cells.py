"""A text file or a workbook as rows of cells."""

import csv
import functools
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from jaxanalog._src.fit.files import workbooks
from jaxanalog._src.fit.files.read_options import Reading

MAX_BYTES = 200 * 2**20
"""The largest file, also once it is unpacked."""
SAMPLE = 400
"""The rows that a guess at the layout looks at."""

Rows = list[tuple[int, list[str]]]
"""The rows that hold anything, each with its number in the file."""

_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_GZIP = b"\x1f\x8b"


def read(path: Path, options: Reading) -> tuple[Rows, str]:
    """Return a file's rows, and its format in words."""
    raw = _bytes(path)
    if raw.startswith(workbooks.SIGNATURES):
        table, name = workbooks.read(path, raw, options, functools.partial(_check_size, path))
        return _filled(list(enumerate(table, 1))[options.skip_rows :]), f"sheet {name!r}"
    if options.sheet:
        raise ValueError(f"--sheet is {options.sheet!r}, but {path} is no workbook; leave it out")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:  # As Excel saves CSV on Windows.
        text = raw.decode("cp1252", "replace")
    if "\0" in text:
        raise ValueError(f"{path} is neither text nor a workbook; save it as CSV or xlsx")
    # A lone column's blank cell is saved as two quotes, which tells it from an empty row.
    lines = ["nan\n" if line == '""\n' else line for line in io.StringIO(text, newline=None)]
    lines[: options.skip_rows] = ["\n"] * min(options.skip_rows, len(lines))
    delimiter = {"tab": "\t", "space": " ", None: None}.get(options.delimiter, options.delimiter)
    delimiter = delimiter or _delimiter(path, lines, options)
    if delimiter == " ":
        rows = _filled((number, _words(line)) for number, line in enumerate(lines, 1))
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=False)
        try:
            rows = _filled((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise ValueError(f"{path}, row {reader.line_num}: {error}; check its quotes") from None
    return rows, f"text with {_NAMES.get(delimiter, repr(delimiter))}"


def _bytes(path: Path) -> bytes:
    """Return a file's content, unpacked if it is compressed with gzip."""
    try:
        _check_size(path, path.stat().st_size)
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror}); check the path") from None
    if not raw.startswith(_GZIP):
        return raw
    try:
        raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be unpacked ({error}); copy or pack it again") from None
    if len(raw) > MAX_BYTES:
        raise ValueError(
            f"{path} unpacks to over {MAX_BYTES // 2**20} MiB; keep fewer ramps or devices in it"
        )
    return raw


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} holds {size / 2**20:,.0f} MiB, and the limit is {MAX_BYTES // 2**20}; keep"
            " fewer ramps or devices in it"
        )


def _filled(rows: Iterable[tuple[int, list[str]]]) -> Rows:
    stripped = ((number, list(map(str.strip, cells))) for number, cells in rows)
    return [row for row in stripped if any(row[1])]


def _words(line: str) -> list[str]:
    """Split at spaces. Quotes hold words together, and a unit stays with its name."""
    if not any(sign in line for sign in '"(['):
        return line.split()
    words = re.findall(r'"([^"]*)"|(\S+(?: [(\[][^)\]]*[)\]])?)', line)
    return [quoted or plain for quoted, plain in words]


def sample(items: list) -> list:
    """Return some items from all over a list, in order."""
    return items[:: 1 + len(items) // SAMPLE]


def _delimiter(path: Path, lines: list[str], options: Reading) -> str:
    filled = [line.strip("\n") for line in sample(lines) if re.search(r"\d", line)]
    bare = [re.sub(r'"[^"]*"', "x", line) for line in filled]
    for mark in "\t;|,":
        if 2 * sum(mark in line for line in bare) > len(bare):
            break
    else:
        return " "
    if mark != ",":
        return mark
    # Commas may be decimal marks, in one column or in several with spaces between them.
    numeric = [words for words in map(str.split, bare) if any("," in word for word in words)]
    could_be = [all(_DECIMAL_COMMA.fullmatch(w) for w in words if "," in w) for words in numeric]
    if options.decimal == "point" or 10 * sum(could_be) < 9 * len(could_be):
        return ","
    if options.decimal == "comma" or 2 * sum(len(words) > 1 for words in numeric) > len(numeric):
        return " "
    first = next((i for i, line in enumerate(lines) if _DECIMAL_COMMA.fullmatch(line.strip())), -1)
    if first < 0:
        return ","
    if above := [line for line in lines[:first] if line.strip()]:
        return "," if "," in above[-1] else ";"
    raise ValueError(
        f"{path}, row {first + 1}: {lines[first].strip()!r} could be one number or two; give"
        " --decimal comma or --decimal point"
    )

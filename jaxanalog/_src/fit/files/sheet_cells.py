"""The one reader of lab files: bytes in, rows of cells out."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from jaxanalog._src.base import checks, text_files
from jaxanalog._src.fit.files.read_options import ReadOptions

MAX_BYTES = 200 * 2**20
"""The size of the largest file that is read, before and after unpacking."""
SAMPLE = 400
"""The number of rows from which a file's delimiter and its numeric columns are told."""
T = TypeVar("T")
Rows = list[tuple[int, list[str]]]
"""Rows that are not empty: each one's number in the file, from 1, and its cells."""
_DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_GZIP = b"\x1f\x8b"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ERROR_TYPE = re.compile(rb"""(<(?:\w+:)?c\s[^>]*?\bt=["'])e(["'])""")


class Grid(NamedTuple):
    """A file's cells, before any is taken for a title, a name or a number.

    Attributes:
        path: The file.
        rows: The rows that are not empty.
        form: The file's format in words, such as "text with tabs".
        delimiter: The character between a text file's cells, or None for a workbook.
    """

    path: Path
    rows: Rows
    form: str
    delimiter: str | None


def read_grid(path: Path, options: ReadOptions) -> Grid:
    """Return the cells of a text file or of a workbook's sheet, either perhaps packed with gzip."""
    raw = _unpacked(path)
    if raw.startswith(_WORKBOOKS):
        return _read_workbook(path, raw, options)
    if options.sheet:
        raise ValueError(f"--sheet is {options.sheet!r}, but {path} is no workbook; leave it out")
    return _read_text(path, raw, options)


def _read_text(path: Path, raw: bytes, options: ReadOptions) -> Grid:
    """Return the cells of CSV, TSV or text columns."""
    text, _ = text_files.decode(raw)
    if "\0" in text:
        raise ValueError(
            f"{path} is neither text nor a workbook, or is UTF-16 or UTF-32 without a byte-order"
            " mark; save it as CSV in UTF-8, or as xlsx"
        )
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
    form = f"text with {_DELIMITER_NAMES.get(delimiter, repr(delimiter))}"
    return Grid(path, rows, form, delimiter)


def _unpacked(path: Path) -> bytes:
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
    """Return the rows that are not empty, without the spaces around their cells."""
    stripped = ((number, list(map(str.strip, cells))) for number, cells in rows)
    return [row for row in stripped if any(row[1])]


def _words(line: str) -> list[str]:
    """Split a line at spaces. Quotes hold words together, and a unit stays with its name."""
    if not any(sign in line for sign in '"(['):
        return line.split()
    words = re.findall(r'"([^"]*)"|(\S+(?: [(\[][^)\]]*[)\]])?)', line)
    return [quoted or plain for quoted, plain in words]


def sample(items: list[T]) -> list[T]:
    """Return at most `SAMPLE` evenly spaced items of a list, in order."""
    return items[:: 1 + len(items) // SAMPLE]


def _delimiter(path: Path, lines: list[str], options: ReadOptions) -> str:
    """Return the character between cells: the first that most lines with digits have."""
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


def _read_workbook(path: Path, raw: bytes, options: ReadOptions) -> Grid:
    """Return the cells of the sheet that `options` names, or of the only one with content."""
    import python_calamine as calamine

    if options.delimiter:
        raise ValueError(f"--delimiter is given, but {path} is a workbook; leave it out")
    is_xlsx = False
    try:
        if zipfile.is_zipfile(io.BytesIO(raw)):
            archive = zipfile.ZipFile(io.BytesIO(raw))
            _check_size(path, sum(member.file_size for member in archive.filelist))
            if is_xlsx := "xl/workbook.xml" in archive.namelist():
                raw = _with_errors_as_text(archive)
        book = calamine.load_workbook(io.BytesIO(raw))
        sheets = {n: book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names}
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read as a workbook ({error}); save it again") from None
    used = [name for name, sheet in sheets.items() if sheet.height] or list(sheets)[:1]
    if not options.sheet and len(used) != 1:
        raise ValueError(f"{path} has the sheets {', '.join(map(repr, used))}; choose with --sheet")
    name = checks.choice("--sheet", options.sheet or used[0], options=list(sheets))
    mark = "," if options.decimal == "comma" else "."
    rows = sheets[name].to_python(skip_empty_area=False)
    if not is_xlsx:
        _check_no_gap(path, rows)
    texts = [[_text(cell, mark) for cell in row] for row in rows]
    numbered = list(enumerate(texts, 1))[options.skip_rows :]
    return Grid(path, _filled(numbered), f"sheet {name!r}", None)


def _with_errors_as_text(archive: zipfile.ZipFile) -> bytes:
    """Return an xlsx file whose error cells are text.

    Calamine reads an error as an empty cell, and a row of errors would pass for an empty row.
    """
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as copy:
        for member in archive.namelist():
            copy.writestr(member, _ERROR_TYPE.sub(rb"\1str\2", archive.read(member)))
    return packed.getvalue()


def _check_no_gap(path: Path, rows: Sequence[Sequence[object]]) -> None:
    """Refuse an empty row in a lone column of numbers, since it may hold a formula's error."""
    filled = [[cell for cell in row if cell != ""] for row in rows]
    lone = [n for n, row in enumerate(filled) if len(row) == 1 and isinstance(row[0], int | float)]
    if lone and (gap := next((n for n in range(lone[0], lone[-1]) if not filled[n]), None)):
        raise ValueError(
            f"{path}, row {gap + 1}: it may be empty or hold a formula's error, which counts as a"
            " pulse; save the sheet as xlsx or CSV"
        )


def _text(cell: object, mark: str) -> str:
    """Return a workbook's cell as text, with `mark` as the decimal mark."""
    if not isinstance(cell, float):
        return str(cell)
    # Seventeen digits keep the value, and cannot be taken for a group of thousands.
    return f"{cell:.0f}" if cell.is_integer() else f"{cell:.16e}".replace(".", mark)

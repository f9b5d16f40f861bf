"""A workbook's sheet as rows of text."""

import io
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from jaxanalog._src.base import checks
from jaxanalog._src.fit.files.read_options import Reading

SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ERROR_TYPE = re.compile(rb"""(<(?:\w+:)?c\s[^>]*?\bt=["'])e(["'])""")


def read(
    path: Path, raw: bytes, options: Reading, check_size: Callable[[int], None]
) -> tuple[list[list[str]], str]:
    """Return all rows of the chosen sheet, and its name. `check_size` gets the unpacked bytes."""
    import python_calamine as calamine

    if options.delimiter:
        raise ValueError(f"--delimiter is given, but {path} is a workbook; leave it out")
    is_xlsx = False
    try:
        if zipfile.is_zipfile(io.BytesIO(raw)):
            archive = zipfile.ZipFile(io.BytesIO(raw))
            check_size(sum(member.file_size for member in archive.filelist))
            if is_xlsx := "xl/workbook.xml" in archive.namelist():
                raw = _with_errors_as_text(archive)
        book = calamine.load_workbook(io.BytesIO(raw))
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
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
    return [[_text(cell, mark) for cell in row] for row in rows], name


def _with_errors_as_text(archive: zipfile.ZipFile) -> bytes:
    """Return an xlsx file whose error cells are text.

    Calamine reads an error as an empty cell, and a row of those would pass for an empty row.
    """
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as copy:
        for member in archive.namelist():
            copy.writestr(member, _ERROR_TYPE.sub(rb"\1str\2", archive.read(member)))
    return packed.getvalue()


def _check_no_gap(path: Path, rows: list[list]) -> None:
    """Refuse an empty row in a lone column of numbers, since it may hold a formula's error."""
    filled = [[cell for cell in row if cell != ""] for row in rows]
    lone = [n for n, row in enumerate(filled) if len(row) == 1 and isinstance(row[0], int | float)]
    if lone and (gap := next((n for n in range(lone[0], lone[-1]) if not filled[n]), None)):
        raise ValueError(
            f"{path}, row {gap + 1}: it may be empty or hold a formula's error, which counts as a"
            " pulse; save the sheet as xlsx or CSV"
        )


def _text(cell: object, mark: str) -> str:
    if not isinstance(cell, float):
        return str(cell)
    # Seventeen digits keep the value, and cannot be taken for a group of thousands.
    return f"{cell:.0f}" if cell.is_integer() else f"{cell:.16e}".replace(".", mark)

"""The top of a file: its titles, its header, its row of units, and where its data begins."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from jaxanalog._src.fit.files import headers, sheet_cells
from jaxanalog._src.fit.files.number_formats import FAILED, MISSING, is_number

_REACH = 4
"""A header is looked for in so many rows above the numbers."""


def is_comment(cells: list[str]) -> bool:
    """Return whether a row is a comment or a rule. A spreadsheet's errors start like one."""
    if cells[0].startswith("---") and not "".join(cells).strip("-"):
        return True
    return cells[0].startswith("#") and cells[0].lower() not in MISSING


def is_numeric(cells: Sequence[str]) -> bool:
    """Return whether most of some filled cells are numbers."""
    known = (cell for cell in cells if cell.lower() not in MISSING)
    filled = list(itertools.islice(known, sheet_cells.SAMPLE))
    return 2 * sum(map(is_number, filled)) > len(filled)


def first_of_data(path: Path, rows: sheet_cells.Rows) -> int:
    """Return the position of the first row of data, which may have text in it by mistake."""
    later = sheet_cells.sample(rows[len(rows) // 4 :])
    columns = itertools.zip_longest(*(cells for _, cells in later), fillvalue="")
    numeric = [column for column, cells in enumerate(columns) if is_numeric(cells)]
    first = _end_of_settings(rows, numeric)
    for position, (_, cells) in enumerate(rows[first:], first):
        own = [cells[i] for i in numeric if i < len(cells) and cells[i]]
        if own and all(map(_is_reading, own)) and not is_comment(cells):
            above = [cells for _, cells in rows[:position]]
            has_header = bool(above) and sum(map(bool, above[-1])) > 2
            if len(own) > 2 and _counts_up(own) and not has_header:
                return position + 1
            return position - _spoilt(above)
    raise ValueError(f"{path} has no rows of numbers; check the file, or give --delimiter")


def _is_reading(cell: str) -> bool:
    return is_number(cell) or cell.lower() in MISSING or cell.lower() in FAILED


def _end_of_settings(rows: sheet_cells.Rows, numeric: list[int]) -> int:
    """Return the position of a header that follows settings, such as "Compliance, 0.01", or 0.

    A setting's row starts with its name, with which no row of data starts.
    """
    for position, (_, cells) in enumerate(rows[: sheet_cells.SAMPLE]):
        if is_number(cells[0]):
            break
        own = [cells[i] for i in numeric if i < len(cells)]
        if len(own) == len(numeric) and not any(map(_is_reading, own)) and _is_known(own):
            names = [c[0] for _, c in rows[:position] if any(map(is_number, c))]
            later = {c[0] for _, c in rows[position + 1 :]}
            if names and all(names) and later and later.isdisjoint(names):
                return position
    return 0


def _spoilt(above: list[list[str]]) -> int:
    """Return how many of the last rows lie under a header, and so are data with text in it."""
    for count, (row, header) in enumerate(itertools.pairwise(above[::-1]), 1):
        numbers = list(filter(is_number, row))
        if len(row) != len(header) or is_comment(row) or _is_units(row):
            break
        is_header = _counts_up(numbers) if numbers else _is_known(row) or not all(row)
        if is_header and not any(map(_is_spoilt_reading, row, header)):
            break
        is_text = all(header[1:]) and not any(map(is_number, header))
        if is_text and (_names_a_unit(header) or (numbers and count == 1)):
            return count
    return 0


def _is_spoilt_reading(cell: str, name: str) -> bool:
    """Return whether a cell has a fraction in its text, under a name with a unit."""
    return bool(re.search(r"\d[.,]\d", headers.folded(cell))) and _names_a_unit([name])


def _is_known(cells: list[str]) -> bool:
    return any(any(one[:4]) and one.role != "other" for one in map(headers.parse, cells))


def _names_a_unit(cells: list[str]) -> bool:
    return any(headers.kinds_of(headers.parse(cell).unit) for cell in cells)


def _is_units(cells: list[str]) -> bool:
    fits = [bool(headers.kinds_of(headers.unit_of(cell))) for cell in cells]
    rest = (cell for cell, is_unit in zip(cells, fits, strict=True) if cell and not is_unit)
    return any(fits) and all(headers.unit_of(cell) in ("#", "no", "nr") for cell in rest)


def _counts_up(cells: list[str]) -> bool:
    runs = ([str(first + n) for n in range(len(cells))] for first in (0, 1))
    return len(cells) > 1 and cells in runs


def names_and_titles(
    path: Path, above: sheet_cells.Rows, filled: list[int], is_spaced: bool
) -> tuple[list[str], list[str]]:
    """Return the names of the columns, of which `filled` hold data, and the text that is left."""
    rows = [_uncommented(cells, is_spaced) for _, cells in above]
    near = list(range(len(rows)))[: -_REACH - 1 : -1]

    def is_wide(i: int) -> bool:
        is_spread = any(rows[i][1:]) and len(rows[i]) > filled[-1] and not is_spaced
        return is_spread or 2 * sum(map(bool, rows[i])) > len(filled) - (len(filled) > 2)

    units = next((i for i in near if i and _is_units(rows[i]) and is_wide(i - 1)), None)
    if units is not None and _is_known(rows[units]) and not _is_known(rows[units - 1]):
        units = (
            units if len(rows[units - 1]) == len(rows[units]) > 1 and all(rows[units - 1]) else None
        )
    plain = [i for i in near if not is_comment(above[i][1])][:1]
    known = [i for i in plain if is_wide(i) and _is_known(rows[i]) and len(rows[i]) == len(filled)]
    if (
        near
        and is_wide(near[0])
        and _is_known(rows[near[0]])
        and len(rows[near[0]]) == len(filled) > 1
    ):
        known = near[:1]
    found = [units - 1] if units else known or [i for i in near[:1] if is_wide(i)]
    if not found:
        return [], _titles(rows, [])
    names, number = rows[(place := found[0])], above[found[0]][0]
    if units:
        names = _joined(names, [f"({c.strip('()[]')})" * _is_units([c]) for c in rows[units]])
        found.append(units)
    if place and any(headers.parse(cell).device for cell in rows[place - 1][1:]):
        # A device's name spans the columns under it.
        spans = itertools.accumulate(rows[place - 1] + [""] * len(names), _later_if_any)
        names = _joined(list(spans)[: len(names)], names)
        found.append(place - 1)
    if is_spaced and len(names) != len(filled):
        if len(filled) > 1:
            raise ValueError(
                f"{path}, row {number}: it has {len(names)} words for {len(filled)} columns; put"
                f" names with spaces in quotes, or give --skip-rows {number}"
            )
        names = [" ".join(names)]
    if (numbers := list(filter(is_number, names))) and not _counts_up(numbers):
        word = next((name for name in names if name and not is_number(name)), above[place][1][0])
        raise ValueError(
            f"{path}, row {number}: it has {word!r} among numbers; correct it, or if the row is no"
            f" data give --skip-rows {number}"
        )
    return names, _titles(rows, found)


def _uncommented(cells: list[str], is_spaced: bool) -> list[str]:
    if not is_comment(cells) or (cells[0] == "#" and not is_spaced):
        return cells
    first = cells[0].lstrip("# ")
    return [first, *cells[1:]] if first or not is_spaced else cells[1:] or [""]


def _later_if_any(first: str, second: str) -> str:
    return second or first


def _joined(first: list[str], second: list[str]) -> list[str]:
    return [" ".join(pair).strip() for pair in itertools.zip_longest(first, second, fillvalue="")]


def _titles(rows: list[list[str]], used: list[int]) -> list[str]:
    return [" ".join(filter(None, cells)) for i, cells in enumerate(rows) if i not in used]

"""A file as named columns: its titles, its header, and how its numbers are spelled."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.fit.files import b1500, headers, number_formats, sheet_cells, sheet_top
from jaxanalog._src.fit.files.number_formats import is_number
from jaxanalog._src.fit.files.read_options import Reading

_OVERFLOW = 9e36
"""Instruments write 9.9e37, or more, for a reading beyond their range."""


@dataclasses.dataclass(frozen=True)
class Sheet:
    """A file's table. `notes` says how it was read, and grows as its columns are interpreted."""

    path: Path
    options: Reading
    names: list[str]
    cells: list[Sequence[str]]
    rows: Sequence[int]
    titles: list[str]
    notes: list[str]
    _parsed: dict[int, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    def label(self, column: int) -> str:
        """Return a column as a message names it."""
        return f"column {self.names[column]!r}" if self.names[column] else f"column {column + 1}"

    def listed(self, columns: Sequence[int]) -> str:
        """Return some columns as a message names them."""
        if len(columns) <= 4:
            return ", ".join(map(self.label, columns))
        return f"{len(columns)} columns, from {self.label(columns[0])} to {self.label(columns[-1])}"

    def refuse(self, position: int, problem: str) -> NoReturn:
        """Raise an error about one of the rows of data."""
        raise ValueError(f"{self.path}, row {self.rows[position]}: {problem}")

    def find_all(self, option: str, wanted: str | int) -> list[int]:
        """Return the columns of a name, of a number from 1, or of a range such as "3-55"."""
        ends = re.fullmatch(r"(\d+)-(\d+)", str(wanted))
        if not ends or wanted in self.names:
            return [self.find(option, wanted)]
        first, last = map(int, ends.groups())
        if not 1 <= first <= last <= len(self.names):
            raise ValueError(
                f"{self.path}: {option} is {wanted!r}; give a rising range within"
                f" 1-{len(self.names)}"
            )
        return [column for column in range(first - 1, last) if any(self.cells[column])]

    def find(self, option: str, wanted: str | int) -> int:
        """Return the column of a name, or of a number from 1."""
        names = [headers.folded(name) for name in self.names]
        for known in (names, [name.split("(")[0].split("[")[0].strip() for name in names]):
            if known.count(headers.folded(str(wanted))) == 1:
                return known.index(headers.folded(str(wanted)))
        if isinstance(wanted, int) and 1 <= wanted <= len(names):
            return wanted - 1
        remedy = checks.suggest(wanted, filter(None, self.names)) if any(self.names) else ""
        raise ValueError(
            f"{self.path}: {option} is {wanted!r}, which names no single column;"
            f" {remedy or f'use a number from 1 to {len(names)}'}"
        )

    def is_numeric(self, column: int) -> bool:
        """Return whether most of a column's filled cells are numbers."""
        return sheet_top.is_numeric(self.cells[column])

    def numbers(self, column: int) -> np.ndarray:
        """Return a column's values, with NaN for blank cells."""
        if (is_failed := np.isinf(values := self.readings(column))).any():
            cell = self.cells[column][row := int(is_failed.argmax())]
            self.refuse(row, f"{self.label(column)} has {cell!r}; correct it, or leave it blank")
        return values

    def readings(self, column: int) -> np.ndarray:
        """Return a column's values, with NaN for blank cells and infinity for failed readings."""
        if column not in self._parsed:
            self._parsed[column] = self._parse(column)
        return self._parsed[column]

    def _parse(self, column: int) -> np.ndarray:
        is_failed = np.array([cell.lower() in number_formats.FAILED for cell in self.cells[column]])
        cells = self.cells[column]
        cells = ["" if one else cell for one, cell in zip(is_failed.tolist(), cells, strict=True)]
        values, wrong = number_formats.parse_all(cells, self.options.decimal or "point")
        if wrong is not None:
            cell = self.cells[column][wrong]
            remedy = "correct it, leave it blank, or choose other columns with --columns"
            remedy = (
                "use one decimal mark, and name it with --decimal" if is_number(cell) else remedy
            )
            self.refuse(wrong, f"{self.label(column)} has {checks.describe(cell)}; {remedy}")
        return np.where(is_failed | (np.abs(values) > _OVERFLOW), np.inf, values)


def read(path: Path, options: Reading) -> Sheet:
    """Return a file's table."""
    rows, form = sheet_cells.read(path, options)
    if b1500.is_export(rows):
        rows, form, start = b1500.table(path, rows), f"a B1500 export, as {form}", 1
    else:
        start = sheet_top.first_of_data(path, rows)
    above, data = rows[:start], [row for row in rows[start:] if not sheet_top.is_comment(row[1])]
    if not data:
        raise ValueError(f"{path} has no rows of numbers; check the file, or give --delimiter")
    if form.endswith("spaces"):
        _check_even(path, data)
    cells = list(itertools.zip_longest(*(cells for _, cells in data), fillvalue=""))
    filled = [column for column, own in enumerate(cells) if any(own)]
    names, titles = sheet_top.names_and_titles(path, above, filled, form.endswith("spaces"))
    if names and form.endswith("commas") and filled[-1] >= len(names):
        number = next(number for number, own in data if any(own[len(names) :]))
        raise ValueError(
            f"{path}, row {number}: it has more cells than its header, as decimal commas would"
            f" give; save it with semicolons, name each column, or give --skip-rows {above[-1][0]}"
        )
    names += [""] * (len(cells) - len(names))
    numbers = [number for number, _ in data]
    sheet = Sheet(path, options, names[: len(cells)], list(cells), numbers, titles, [])

    decimal = options.decimal or _decimal_mark(sheet)
    passed = numbers[-1] - numbers[0] + 1 - len(data)
    sheet.notes.append(
        f"{path}: {form}, decimal {decimal}s, {'a' if any(names) else 'no'} header, and"
        f" {len(data):,} rows of data from row {numbers[0]}"
        + f", between which {passed} blank or comment rows lie"
        * bool(passed)
    )
    sheet.notes.extend(f"title: {title}" for title in titles)
    return dataclasses.replace(sheet, options=options.replace(decimal=decimal))


def _check_even(path: Path, data: sheet_cells.Rows) -> None:
    for number, cells in data:
        if len(cells) != len(data[0][1]):
            raise ValueError(
                f"{path}, row {number}: it has {len(cells)} cells and row {data[0][0]} has"
                f" {len(data[0][1])}, so spaces leave its columns open; fill the gaps with nan, or"
                " give --delimiter"
            )


def _decimal_mark(sheet: Sheet) -> str:
    marks = {}
    for column in filter(sheet.is_numeric, range(len(sheet.cells))):
        if any(mark in "".join(sheet.cells[column]) for mark in ",."):
            marks[column] = number_formats.decimal_mark(sheet.cells[column])
    known = [mark for mark, doubt in marks.values() if doubt is None]
    if "comma" in known:
        return "comma"
    for column, (_, doubt) in marks.items():
        if doubt is not None and not known:
            cell = sheet.cells[column][doubt]
            sheet.refuse(
                doubt,
                f"{cell!r} could be about 1 or about 1000; give --decimal comma or --decimal point",
            )
    return "point"

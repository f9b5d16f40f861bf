"""A sheet's columns: what their names and values show, and which have been put to use."""

import re
from collections.abc import Collection, Hashable, Iterable

import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.fit.files import headers, sheets
from jaxanalog._src.fit.files.headers import CURRENT, PLAIN, QUANTITIES
from jaxanalog._src.fit.files.read_options import PulseOptions
from jaxanalog._src.fit.files.sheets import Sheet

_OF_RESISTANCE = re.compile(r"resistance|ω|\b[km]?ohms?\b")


class Columns:
    """A sheet's columns, each of which can be taken for one purpose.

    Attributes:
        sheet: The sheet.
        headers: What each column's name says.
        chosen: The columns of readings that `--columns` names.
        free: The other filled columns that have not been taken yet.
    """

    def __init__(self, sheet: Sheet) -> None:
        self.sheet, self.headers = sheet, [headers.parse(name) for name in sheet.names]
        named = (sheet.find_all("--columns", name) for name in sheet.options.columns or ())
        self.chosen = list(dict.fromkeys(column for some in named for column in some))
        filled = (column for column, cells in enumerate(sheet.cells) if any(cells))
        self.free = [column for column in filled if column not in self.chosen]

    def take(self, what: str, option: str, given: str | int | None, *found: int) -> int | None:
        """Take the column that the user gave, or else the only one that was found, if any.

        Args:
            what: The column's purpose, as the report calls it.
            option: The option that names such a column.
            given: That option's value.
            found: The columns that could serve. Several are refused.
        """
        if given is not None:
            found = (self.sheet.find(option, given),)
        if len(found) > 1:
            raise ValueError(
                f"{self.sheet.path}: {self.sheet.listed(found)} could each hold the {what}; choose"
                f" with {option}"
            )
        if not found:
            return None
        self.sheet.notes.append(f"{what}: {self.sheet.label(found[0])}")
        self.drop(found)
        return found[0]

    def drop(self, columns: Collection[int]) -> None:
        """Make some columns no longer free."""
        self.free = [column for column in self.free if column not in columns]

    def having(self, *roles: str | None) -> list[int]:
        """Return the free columns whose headers have one of these roles."""
        return [column for column in self.free if self.headers[column].role in roles]

    def read_voltages(self) -> list[int]:
        """Return the columns that are named as the read voltage, or hold one voltage throughout."""
        voltages = self.having(headers.VOLTAGE)
        named = [column for column in voltages if self.headers[column].is_read]
        has_currents = self.having(CURRENT) or self.chosen
        return named or [c for c in voltages if has_currents and self.is_steady(c)]

    def is_steady(self, column: int) -> bool:
        """Return whether a column's numbers stay within a tenth of one value."""
        if not self.sheet.is_numeric(column):
            return False
        values = self._finite(column)
        return bool(np.nanmax(values) - np.nanmin(values) <= 0.1 * np.nanmin(np.abs(values)))

    def holds_signs(self, column: int) -> bool:
        """Return whether a column holds words for directions, or two numbers of opposite signs."""
        cells = {headers.folded(cell) for cell in set(self.sheet.cells[column])}
        cells -= {"0", *sheets.MISSING, *sheets.FAILED}
        if len(cells) == 2:
            first, second = (sheets.parse_number(cell, self.sheet.decimal) for cell in cells)
            if first is not None and second is not None and first * second < 0:
                return True
        return bool(cells) and cells <= {*headers.DIRECTIONS, "1", "+1", "-1"}

    def counts_rows(self, column: int) -> bool:
        """Return whether a column holds whole numbers that mostly rise by one amount."""
        values, wrong = sheets.parse_numbers(self.sheet.cells[column], self.sheet.decimal)
        steps = np.diff(values := values[~np.isnan(values)])
        if wrong is not None or not len(steps) or (values % 1).any():
            return False
        return bool(np.median(steps) > 0 and np.mean(steps == np.median(steps)) > 0.9)

    def counters(self) -> list[int]:
        """Return the free columns without a role that count rows, unless only one is free."""
        return list(filter(self.counts_rows, self.having(None))) if len(self.free) > 1 else []

    def _finite(self, column: int) -> np.ndarray:
        """Return a column's values, with NaN for blank cells and for failed readings."""
        return np.where(np.isinf(values := self.sheet.readings(column)), np.nan, values)

    def _rises_evenly(self, column: int) -> bool:
        steps = np.diff(self._finite(column))
        return len(steps) > 2 and bool(np.ptp(steps) < 1e-4 * steps[0])

    def check_unit_under_titles(self, column: int) -> None:
        """Refuse readings without a unit under a title that speaks of resistance.

        Such readings would be taken to grow with the conductance.
        """
        sheet = self.sheet
        if not sheet.options.unit and self.headers[column].role in (None, PLAIN):
            for title in sheet.titles:
                if _OF_RESISTANCE.search(headers.folded(title)):
                    problem = f"{sheet.label(column)} has no unit, under {checks.describe(title)}"
                    sheet.refuse(0, f"{problem}; give --unit, as ohm, uS or none")

    def series(self, role: str | None) -> list[int]:
        """Return the free columns of readings with a role, which must all be named alike."""
        sheet = self.sheet
        for column in self.having(role) if role in QUANTITIES else ():
            sheet.readings(column)  # This refuses text in a column that is named for readings.
        found = list(filter(sheet.is_numeric, self.having(role)))
        found = [column for column in found if self.headers[column].is_read] or found
        found = self._without_echoes(self._without_settings(found))
        if len({self.headers[column].stem for column in found}) > 1:
            raise ValueError(
                f"{sheet.path}: {sheet.listed(found)} are not named alike, so not all may be"
                " readings; name those that are with --columns"
            )
        are_unnamed = role is None and len(found) > 1
        if are_unnamed and list(map(self._rises_evenly, found[:2])) == [True, False]:
            problem = f"{sheet.label(found[0])} rises evenly, as a time does"
            sheet.refuse(0, f"{problem}; name the readings with --columns")
        return found

    def _without_settings(self, found: list[int]) -> list[int]:
        """Return `found` without nameless columns that hold a setting, such as the read voltage."""
        sheet, options = self.sheet, self.sheet.options
        steady = [column for column in found if not sheet.names[column] and self.is_steady(column)]
        if not steady or len(found) == 1:
            return found
        sizes = {column: np.nanmedian(np.abs(self._finite(column))) for column in found}
        moving = [
            column for column in found if np.nanstd(self._finite(column)) > 1e-12 * sizes[column]
        ]
        if not moving:
            return found
        settings, allows_stuck = [], isinstance(options, PulseOptions) and options.allow_stuck
        for column in steady:
            if not (others := [sizes[other] for other in moving if other != column]):
                continue
            volts = abs(options.read_voltage or 0)
            is_voltage = abs(sizes[column] - volts) < 0.05 * volts
            is_apart = sizes[column] > 1e3 * np.median(others)
            # A stuck device can read the same each time, but only as much as others can.
            could_be_stuck = allows_stuck and any(
                np.nanmin(values) * 0.9 <= sizes[column] <= np.nanmax(values) * 1.1
                for values in (np.abs(self._finite(other)) for other in moving)
            )
            if is_voltage or is_apart or not (column in moving or could_be_stuck):
                settings.append(column)
                sheet.notes.append(
                    f"{sheet.label(column)} is constant, at {sizes[column]:.4g}, and is left out"
                )
        self.drop(settings)
        return [column for column in found if column not in settings]

    def _without_echoes(self, found: list[int]) -> list[int]:
        """Of two currents, drop the second if it is the first as seen at the other terminal."""
        if len(found) == 2 and self.headers[found[0]].role == CURRENT:
            first, second = map(self._finite, found)
            if (np.abs(first + second) < 0.02 * np.abs(first)).mean() > 0.9:
                return found[:1]
        return found

    def note_unused(self) -> None:
        """Note the columns that nothing has taken."""
        if self.free:
            self.sheet.notes.append(f"not used: {self.sheet.listed(self.free)}")


def filled_down(sheet: Sheet, column: int | None) -> list[str]:
    """Return a column of labels, or "" for each row if `column` is None.

    A blank cell takes the label above it, as under a merged cell.
    """
    labels = [""]
    for cell in sheet.cells[column] if column is not None else [""] * len(sheet.rows):
        labels.append(cell or labels[-1])
    return labels[1:]


def grouped(labels: Iterable[Hashable]) -> list[np.ndarray]:
    """Return the positions of each distinct label, in the order in which labels first come."""
    positions: dict[Hashable, list[int]] = {}
    for position, label in enumerate(labels):
        positions.setdefault(label, []).append(position)
    return list(map(np.array, positions.values()))

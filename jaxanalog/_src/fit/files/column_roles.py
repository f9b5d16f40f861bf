"""Which of a sheet's columns holds what."""

import re

import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.fit.files import headers
from jaxanalog._src.fit.files.headers import CONDUCTANCE, CURRENT, PLAIN, QUANTITIES, RESISTANCE
from jaxanalog._src.fit.files.sheets import Sheet

_OF_RESISTANCE = re.compile(r"resistance|ω|\b[km]?ohms?\b")


class Columns:
    """Hands out each column of a sheet once."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet, self.headers = sheet, [headers.parse(name) for name in sheet.names]
        named = (sheet.find_all("--columns", name) for name in sheet.options.columns or ())
        self._named = list(dict.fromkeys(column for some in named for column in some))
        filled = (column for column, cells in enumerate(sheet.cells) if any(cells))
        self.free = [column for column in filled if column not in self._named]

    def take(self, what: str, option: str, given: str | int | None, *found: int) -> int | None:
        """Return the column that an option names, or else the only one that was found, if any."""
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
        self.free = [column for column in self.free if column != found[0]]
        return found[0]

    def having(self, *roles: str | None) -> list[int]:
        """Return the free columns whose headers have one of these roles."""
        return [column for column in self.free if self.headers[column].role in roles]

    def read_voltages(self) -> list[int]:
        """Return the columns that are named as the read voltage, or hold one voltage throughout."""
        voltages = self.having(headers.VOLTAGE)
        named = [column for column in voltages if self.headers[column].is_read]
        has_currents = self.having(CURRENT) or self._named
        return named or [c for c in voltages if has_currents and self.is_steady(c)]

    def is_steady(self, column: int) -> bool:
        """Return whether a column's numbers stay within a tenth of one value."""
        if not self.sheet.is_numeric(column):
            return False
        volts = self._finite(column)
        return bool(np.nanmax(volts) - np.nanmin(volts) <= 0.1 * np.nanmin(np.abs(volts)))

    def _finite(self, column: int) -> np.ndarray:
        return np.where(np.isinf(values := self.sheet.readings(column)), np.nan, values)

    def _is_even(self, column: int) -> bool:
        steps = np.diff(self._finite(column))
        return len(steps) > 2 and bool(np.ptp(steps) < 1e-4 * steps[0])

    def readings(self) -> list[int]:
        """Return the columns of readings."""
        sheet = self.sheet
        found = self._named or self._series()
        self.free = [column for column in self.free if column not in found]
        if not sheet.options.unit and self.headers[found[0]].role in (None, PLAIN):
            for title in sheet.titles:
                if _OF_RESISTANCE.search(headers.folded(title)):
                    problem = f"{sheet.label(found[0])} has no unit, under {checks.describe(title)}"
                    sheet.refuse(0, f"{problem}; give --unit, as ohm, uS or none")
        return found

    def _series(self) -> list[int]:
        """Return the columns of the best kind, which must all be named alike."""
        sheet = self.sheet
        for role in (CONDUCTANCE, RESISTANCE, CURRENT, PLAIN, None):
            for column in self.having(role) if role in QUANTITIES else ():
                sheet.readings(column)  # Text in one that is named for readings is an error.
            found = list(filter(sheet.is_numeric, self.having(role)))
            found = [column for column in found if self.headers[column].is_read] or found
            found = self._without_echoes(self._without_settings(found))
            if len({self.headers[column].stem for column in found}) > 1:
                raise ValueError(
                    f"{sheet.path}: {sheet.listed(found)} are not named alike, so not all may be"
                    " readings; name those that are with --columns"
                )
            if (
                role is None
                and len(found) > 1
                and [self._is_even(c) for c in found[:2]] == [True, False]
            ):
                problem = f"{sheet.label(found[0])} rises evenly, as a time does"
                sheet.refuse(0, f"{problem}; name the readings with --columns")
            if found:
                return found
        for column in self.having(PLAIN, None)[-1:]:
            sheet.numbers(column)
        raise ValueError(f"{sheet.path} has no column of readings; name one with --columns")

    def _without_settings(self, found: list[int]) -> list[int]:
        """Leave out nameless columns that hold a setting, such as the read voltage."""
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
        settings = []
        for column in steady:
            if not (others := [sizes[other] for other in moving if other != column]):
                continue
            volts = abs(options.read_voltage or 0)
            is_voltage = abs(sizes[column] - volts) < 0.05 * volts
            is_apart = sizes[column] > 1e3 * np.median(others)
            # A stuck device can read the same each time, but only as much as others can.
            could_be_stuck = getattr(options, "allow_stuck", False) and any(
                np.nanmin(own) * 0.9 <= sizes[column] <= np.nanmax(own) * 1.1
                for own in (np.abs(self._finite(other)) for other in moving)
            )
            if is_voltage or is_apart or not (column in moving or could_be_stuck):
                settings.append(column)
                sheet.notes.append(
                    f"{sheet.label(column)} is constant, at {sizes[column]:.4g}, and is left out"
                )
        self.free = [column for column in self.free if column not in settings]
        return [column for column in found if column not in settings]

    def _without_echoes(self, found: list[int]) -> list[int]:
        """Of two currents, leave out the second if it is the first one at the other terminal."""
        if len(found) == 2 and self.headers[found[0]].role == CURRENT:
            first, second = map(self._finite, found)
            if (np.abs(first + second) < 0.02 * np.abs(first)).mean() > 0.9:
                return found[:1]
        return found

    def finish(self) -> None:
        """Say what was not used."""
        if self.free:
            self.sheet.notes.append(f"not used: {self.sheet.listed(self.free)}")


def groups(*keys: list) -> list[np.ndarray]:
    """Return the positions of the rows that share their keys, in the order of their first rows."""
    found: dict[tuple, list[int]] = {}
    for position, key in enumerate(zip(*keys, strict=True)):
        found.setdefault(key, []).append(position)
    return [np.array(positions) for positions in found.values()]


def filled_down(sheet: Sheet, column: int | None) -> list[str]:
    """Return a column of labels. A blank cell has the one above, as under a merged cell."""
    labels = [""]
    for cell in sheet.cells[column] if column is not None else [""] * len(sheet.rows):
        labels.append(cell or labels[-1])
    return labels[1:]

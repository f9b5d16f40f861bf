"""Columns of conductances, resistances or currents, as conductances in microsiemens."""

import re
import unicodedata

import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.fit import trends
from jaxanalog._src.fit.files import headers
from jaxanalog._src.fit.files.column_roles import Columns
from jaxanalog._src.fit.files.headers import (
    CONDUCTANCE,
    CURRENT,
    PLAIN,
    QUANTITIES,
    RESISTANCE,
    UNITS,
)

MICROSIEMENS = "µS"
_SCALED = re.compile(r"\b(log\d*|ln)\b|\b1e[-+]?\d|10\^")
_IN_TITLE = re.compile(r"(?:read[\s_]*voltage|v[\s_]*read)\W*?(-?\d*[.,]?\d+)\s*(m?v)\b")
_M_OHM = re.compile(r"m[\s.]*(ω|ohm)", re.IGNORECASE)
_PREFIXES = {1e-12: "p", 1e-9: "n", 1e-6: "µ", 1e-3: "m", 1.0: "", 1e3: "k", 1e6: "M", 1e9: "G"}
_SYMBOLS = {CONDUCTANCE: "S", RESISTANCE: "ohm", CURRENT: "A"}


class Converter:
    """Converts one sheet's readings to microsiemens, and counts those that cannot be right.

    Args:
        columns: The sheet's columns.
        is_read: Which rows hold readings; by default all.
        volts: The voltage of each row, if reads have rows of their own.
    """

    def __init__(
        self, columns: Columns, is_read: np.ndarray | None = None, volts: np.ndarray | None = None
    ) -> None:
        self._columns, self._sheet, self._row_volts = columns, columns.sheet, volts
        self._is_read = np.ones(len(self._sheet.rows), bool) if is_read is None else is_read
        self._volts: np.ndarray | float | None = None
        self._count = 0
        self._bad: list[tuple[int, int]] = []  # The row and the column of each bad reading.

    def describe(self, found: list[int]) -> None:
        """Note the quantity and the unit that the columns of readings are taken to have."""
        kinds = dict.fromkeys(self._unit(column)[2] for column in found)
        self._sheet.notes.append(f"readings, as {' and '.join(kinds)}: {self._sheet.listed(found)}")

    def conductances(self, column: int) -> tuple[np.ndarray, str | None]:
        """Return a column's readings and their unit, which is µS, or None if it is not known.

        Resistances are inverted, and currents divided by the read voltage. Bad readings are NaN.
        """
        sheet, (kind, size, _) = self._sheet, self._unit(column)
        values = np.where(self._is_read, sheet.readings(column), np.nan) * (size or 1)
        is_bad = np.isinf(values) | ((values <= 0) & (kind == RESISTANCE))
        self._count += int((~np.isnan(values)).sum())
        self._bad += [(int(row), column) for row in np.flatnonzero(is_bad)]
        values[is_bad] = np.nan
        if kind == RESISTANCE:
            values = 1 / values
        if kind == CURRENT:
            values = values / self._read_voltage(column)
            if (values < 0).sum() > (values > 0).sum():  # A sign convention, or a column of |I|.
                values = -values
                sheet.notes.append(
                    f"{sheet.label(column)} opposes the read voltage; its sign is dropped"
                )
        return (1e6 * values, MICROSIEMENS) if size and kind != PLAIN else (values, None)

    def check(self) -> None:
        """Note the bad readings, or refuse many. Refuse a `--read-voltage` that was not used."""
        sheet = self._sheet
        if sheet.options.read_voltage and self._volts is None:
            raise ValueError(
                f"{sheet.path}: --read-voltage is given, but no column says that it holds"
                " currents; add --unit A, or leave it out"
            )
        if not self._bad:
            return
        row, column = min(self._bad)
        cell, count = sheet.cells[column][row], len(self._bad)
        is_failed = np.isinf(sheet.readings(column)[row])
        what = f"{cell!r}, an overflow or a failure" if is_failed else f"a resistance of {cell}"
        if count > trends.most_outliers(self._count):
            remedy = "leave them blank" if is_failed else "give the right --unit"
            problem = f"{sheet.label(column)} has {what}, and {count:,} readings are as bad"
            sheet.refuse(row, f"{problem}; correct them, or {remedy}")
        sheet.notes.append(
            f"bad readings left out: {count:,}, from row {sheet.rows[row]}, which has {what}"
        )

    def _unit(self, column: int) -> tuple[str, float | None, str]:
        """Return a column's quantity, its unit's size in SI units if known, and both in words."""
        sheet, header = self._sheet, self._columns.headers[column]
        role, unit = header.role, header.unit
        if given := sheet.options.unit:
            role, unit = None, headers.unit_of(given)
        elif _SCALED.search(headers.folded(sheet.names[column])):
            problem = f"{sheet.label(column)} has a factor or a logarithm in its name"
            sheet.refuse(0, f"{problem}; give plain values, and their --unit")
        allowed = [role] if role in QUANTITIES else QUANTITIES
        if not unit or unit in UNITS[PLAIN]:
            is_named = role in (CONDUCTANCE, RESISTANCE) or (role == CURRENT and not unit)
            kind = str(role) if is_named else PLAIN
            return kind, None, f"{kind}s" + " without a unit" * is_named
        if kinds := [kind for kind in headers.kinds_of(unit) if kind in allowed]:
            kind, size = kinds[0], UNITS[kinds[0]][unit]
            if _M_OHM.match(unit):
                size = self._milli_or_mega(column, given or sheet.names[column])
            return kind, size, f"{kind}s in {_PREFIXES[size]}{_SYMBOLS[kind]}"
        culprit = "--unit" if given else f"{sheet.path}: the unit of {sheet.label(column)}"
        raise ValueError(
            f"{culprit} is {checks.describe(given or unit)}, which is no unit of"
            f" {' or '.join(map(str, allowed))}; give --unit, as uS, kohm, A or none"
        )

    def _milli_or_mega(self, column: int, text: str) -> float:
        """Return the ohms in the unit that `text` spells as mOhm or MOhm.

        No memory has under one ohm, so the values can settle "mohm" and "MOHM", which may have lost
        their case.
        """
        sheet, values = self._sheet, self._sheet.readings(column)
        match = _M_OHM.search(unicodedata.normalize("NFKC", text))
        unit = match[0] if match else "mohm"
        could_be_milli = (values >= 1000).sum() > (values < 1000).sum()
        if unit[0] == "M" and (unit != "MOHM" or not could_be_milli):
            return 1e6
        if unit.islower() and not could_be_milli:
            return 1e6
        if unit[0] == "m" and not unit.islower() and (could_be_milli or sheet.options.unit):
            return 1e-3
        doubt = "may be milliohms or megaohms" if could_be_milli else "makes it under one ohm"
        problem = f"{sheet.label(column)} is in {unit!r}, which {doubt}"
        sheet.refuse(0, f"{problem}; give --unit mOhm or --unit MOhm")

    def _read_voltage(self, currents: int) -> np.ndarray | float:
        """Return the read voltage, which is looked up once for all columns of currents."""
        if self._volts is None:
            self._volts = self._find_voltage(currents)
        return self._volts

    def _find_voltage(self, currents: int) -> np.ndarray | float:
        """Return the volts of each row or of all: from a column, the option or a title."""
        columns, sheet, volts = self._columns, self._sheet, self._sheet.options.read_voltage
        named = [c for c in columns.having(headers.VOLTAGE) if columns.headers[c].is_read]
        steady = [c for c in columns.having(headers.VOLTAGE) if columns.is_steady(c)]
        if self._row_volts is not None and not named:
            return self._voltage_of_reads(self._row_volts)
        if not volts and (found := named or steady):
            column = columns.take("read voltage", "--read-voltage", None, *found)
            assert column is not None
            size = UNITS[headers.VOLTAGE].get(columns.headers[column].unit or "v")
            values = sheet.numbers(column) * (size or 0)
            is_wrong = np.isnan(values) & self._is_read & ~np.isnan(sheet.readings(currents))
            if is_wrong.any() or not np.nan_to_num(values).any():
                problem = f"{sheet.label(column)} gives no read voltage; give --read-voltage"
                sheet.refuse(int(is_wrong.argmax()), problem)
            return self._without_rests(values)
        if not volts and (said := _IN_TITLE.search(headers.folded(" ".join(sheet.titles)))):
            volts = float(said[1].replace(",", ".")) * UNITS[headers.VOLTAGE][said[2]]
        if not volts:
            sheet.refuse(
                0, f"{sheet.label(currents)} holds currents; give --read-voltage, in volts"
            )
        sheet.notes.append(f"read voltage: {volts:g} V")
        if len(named) == 1 and sheet.is_numeric(named[0]) and sheet.numbers(named[0]).any():
            return self._without_rests(np.where(sheet.numbers(named[0]) == 0, 0, volts))
        return volts

    def _without_rests(self, volts: np.ndarray) -> np.ndarray:
        """Return read voltages with NaN for 0, at which a current tells nothing."""
        if count := int(((volts == 0) & self._is_read).sum()):
            self._sheet.notes.append(f"rows at 0 V, which are no reads: {count:,}")
        return np.where(volts == 0, np.nan, volts)

    def _voltage_of_reads(self, volts: np.ndarray) -> np.ndarray:
        """Return the volts of reads that have rows of their own, checked against the option."""
        sheet, given = self._sheet, self._sheet.options.read_voltage
        volts = np.where(self._is_read, volts, np.nan)
        if given and (is_other := np.abs(np.abs(volts / given) - 1) > 0.1).any():
            row = int(is_other.argmax())
            problem = f"it is read at {volts[row]:g} V, but --read-voltage is {given:g}"
            sheet.refuse(row, f"{problem}; correct that, or leave it out")
        sheet.notes.append(f"read voltage: each read's own, {np.nanmedian(np.abs(volts)):g} V")
        return volts

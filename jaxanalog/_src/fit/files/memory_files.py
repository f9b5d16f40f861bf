"""Files of programmed conductances, against their targets or against time."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.fit.files import headers, sheets
from jaxanalog._src.fit.files.column_roles import Columns, filled_down
from jaxanalog._src.fit.files.headers import TIME, UNITS
from jaxanalog._src.fit.files.read_options import MemoryReading
from jaxanalog._src.fit.files.units import Converter
from jaxanalog._src.fit.programmed.memory_data import MemoryData


def read_memory(*paths: str | os.PathLike, **options: Any) -> MemoryData:
    """Read conductances against their targets, against time, or both.

    A file has a row for each reading, or a column for each device. Units must be known. The
    options of `read_pulses` that concern units, devices and the file's format apply too.

    Keyword Args:
        target_column: That of the conductances that were aimed at.
        time_column: That of the time since programming, or since the first reading.
        time_unit: Its unit, such as "s", "min", "h" or "d", in place of the header's.
    """
    reading, notes = MemoryReading(**options), []
    parts: list[tuple] = []
    if not paths:
        raise ValueError("no file is given; name at least one")
    for number, path in enumerate(map(Path, paths)):
        columns = Columns(sheets.read(path, reading))
        parts += _readings(columns, reading, number)
        columns.finish()
        notes += columns.sheet.notes
    g, targets, seconds, devices = (np.concatenate(part) for part in zip(*parts, strict=True))
    if reading.time_unit and np.isnan(seconds).all():
        raise ValueError("--time-unit is given, but no column holds times; add --time-column")
    return MemoryData(g, targets, seconds, devices.tolist(), tuple(notes))


def _readings(columns: Columns, options: MemoryReading, file: int) -> Iterator[tuple]:
    sheet, count = columns.sheet, len(columns.sheet.rows)
    target = columns.take(
        "targets", "--target-column", options.target_column, *columns.having("target")
    )
    time = columns.take("times", "--time-column", options.time_column, *columns.having(TIME))
    device = columns.take(
        "device", "--device-column", options.device_column, *columns.having("device")
    )
    if target is None and time is None:
        raise ValueError(
            f"{sheet.path} has no column of targets or of times; name one with --target-column or"
            " --time-column"
        )
    found, unknown = columns.readings(), np.full(count, np.nan)
    for column in found if time is None else ():
        if re.search(r"\d\s*(s|min|h|d)\b", headers.folded(sheet.names[column])):
            problem = f"{sheet.label(column)} has a time in its name"
            sheet.refuse(0, f"{problem}; give each reading a row, with a column of times")
    (converter := Converter(columns)).describe(found)
    targets = unknown if target is None else _in_microsiemens(sheet, converter, target)
    seconds = unknown if time is None else _in_seconds(columns, time, options.time_unit)
    owners = np.unique(filled_down(sheet, device), return_inverse=True)[1]
    if time is None:
        owners = np.arange(count)
    elif target is not None:  # A device that is programmed again starts anew.
        owners = np.unique(np.c_[owners, targets], axis=0, return_inverse=True)[1].ravel()
    blanks = 0
    for place, column in enumerate(found):
        g = _in_microsiemens(sheet, converter, column)
        rows, blanks = np.flatnonzero(~np.isnan(g)), blanks + np.isnan(sheet.readings(column)).sum()
        for other, values in [(target, targets), (time, seconds)]:
            if other is not None and len(wrong := rows[~(values[rows] >= 0)]):
                problem = f"{sheet.label(other)} has {sheet.cells[other][wrong[0]]!r}"
                sheet.refuse(wrong[0], f"{problem}; give each reading a number >= 0 there")
        if time is not None:
            _check_times(sheet, rows, owners[rows], seconds[rows])
        yield g[rows], targets[rows], seconds[rows], owners[rows] + (file << 48 | place << 32)
    converter.check()
    if blanks:
        sheet.notes.append(f"blank cells among the readings: {blanks}")


def _check_times(
    sheet: sheets.Sheet, rows: np.ndarray, owners: np.ndarray, seconds: np.ndarray
) -> None:
    order = np.lexsort((seconds, owners))
    is_repeat = (np.diff(owners[order]) == 0) & (np.diff(seconds[order]) == 0)
    if is_repeat.any():
        sheet.refuse(
            rows[order[1:][is_repeat].min()],
            "its time has come before, so it may be another device's; name their column with"
            " --device-column",
        )


def _in_microsiemens(sheet: sheets.Sheet, converter: Converter, column: int) -> np.ndarray:
    values, unit = converter.conductances(column)
    if unit is None:
        problem = f"{sheet.label(column)} has no unit, and a memory needs one"
        sheet.refuse(0, f"{problem}; put it in the header, or give --unit, as uS")
    return values


def _in_seconds(columns: Columns, column: int, given: str | None) -> np.ndarray:
    sheet, header = columns.sheet, columns.headers[column]
    named = headers.folded(sheet.names[column])
    unit = headers.unit_of(given) if given else header.unit or named
    if unit not in UNITS[TIME]:
        if given:
            raise ValueError(f"--time-unit is {checks.describe(given)}; use s, ms, min, h or d")
        sheet.refuse(
            0, f"{sheet.label(column)} has no known unit; give --time-unit, as s, min or h"
        )
    return sheet.numbers(column) * UNITS[TIME][unit]

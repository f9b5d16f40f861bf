"""Files of readings against pulses, in the layouts that labs use."""

import collections
import itertools
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxanalog._src.fit import outliers
from jaxanalog._src.fit.files import drive_columns, headers, pulse_directions, sheets
from jaxanalog._src.fit.files.column_roles import Columns, filled_down, groups
from jaxanalog._src.fit.files.read_options import PulseReading
from jaxanalog._src.fit.files.units import Converter
from jaxanalog._src.fit.pulsed.pulse_data import LEAST_READINGS, PulseData

_SETTLE = "give --directions, --pattern or --direction-column"


class _Trace(NamedTuple):
    readings: np.ndarray
    ways: np.ndarray
    device: Hashable
    unit: str | None
    place: str


def read_pulses(*paths: str | os.PathLike, **options: Any) -> PulseData:
    """Read conductance against pulse number from CSV, TSV, text columns or workbooks.

    Headers give each column's part and unit, and the result's `notes` say how they were taken.
    What is ambiguous raises an error that names an option: its `--skip-rows` is `skip_rows` here.
    Columns go by name, or by number from 1. A file may be compressed with gzip.

    Keyword Args:
        columns: Those of the readings. A range of numbers is written as "3-55".
        unit: Their unit, such as "uS", "kohm", "A" or "none", in place of the headers'.
        read_voltage: The volts at which currents were read.
        direction_column: That of each pulse's direction or signed voltage.
        labels: Its two texts for up and for down, if they are not common ones.
        directions: "up" or "down" for each trace in turn, repeated as needed.
        pattern: Signed pulse counts that every trace repeats, such as `[100, -100]`.
        pulse_column: That of the pulse numbers. Gaps in them are pulses without a reading.
        device_column: That which says whose device a row is.
        device_per: Whether each "column" or each "file" is a device, or "all" are of one.
        allow_stuck: Count a device whose traces are flat as stuck, in place of refusing it.
        decimal: "point" or "comma".
        delimiter: One character, "tab" or "space".
        skip_rows: The rows to pass over at the top of each file.
        sheet: The name of a workbook's sheet.
    """
    reading, notes, traces = PulseReading(**options), [], []
    if not paths:
        raise ValueError("no file is given; name at least one")
    told = itertools.cycle(reading.directions or [""])
    units: dict[str | None, Path] = {}
    for number, path in enumerate(map(Path, paths)):
        columns = Columns(sheets.read(path, reading))
        for trace in _traces(columns, reading, told):
            traces.append(trace._replace(device=number) if reading.device_per == "file" else trace)
            units[trace.unit] = path
        columns.finish()
        notes += columns.sheet.notes
    if len(units) > 1:
        raise ValueError(f"{units[None]} has readings without a unit, unlike others; give --unit")
    if len(reading.directions or ()) > len(traces):
        raise ValueError(f"--directions names more than the {len(traces)} traces; name fewer")
    _check(traces, reading)
    readings, ways, devices, *_ = zip(*traces, strict=True)
    return PulseData(readings, ways, devices, next(iter(units)), tuple(notes))


def _owners(columns: Columns, options: PulseReading) -> list[Hashable] | None:
    """Return each row's device, if any column names it."""
    sheet = columns.sheet
    # Labels that change with every row number the pulses.
    for column in columns.having("device", "ramp", "row"):
        if drive_columns.counts_rows(sheet, column) and len(set(sheet.cells[column])) == len(
            sheet.rows
        ):
            columns.headers[column] = columns.headers[column]._replace(role=None)
    found = [
        columns.take("device", "--device-column", options.device_column, *columns.having("device"))
    ]
    if found == [None] and columns.having("row") and columns.having("column"):
        found = [
            columns.take(f"device's {k}", "--device-column", None, *columns.having(k))
            for k in ("row", "column")
        ]
    return (
        None if found == [None] else list(zip(*(filled_down(sheet, c) for c in found), strict=True))
    )


def _traces(columns: Columns, options: PulseReading, told: Iterator[str]) -> list[_Trace]:
    sheet, count = columns.sheet, len(columns.sheet.rows)
    if columns.having("target"):
        raise ValueError(
            f"{sheet.path} has {sheet.listed(columns.having('target'))}, as a memory's file does;"
            " add --memory, or choose with --columns"
        )
    owners = _owners(columns, options)
    ramp = columns.take("ramp", "--columns", None, *columns.having("ramp")[:1])
    direction = drive_columns.direction_column(columns, options)
    counters, found = drive_columns.counters(columns, options), columns.readings()
    values, units, ways, is_read = _converted(columns, options, found, direction)
    # Nameless columns that share a column of pulses each have the whole measurement.
    are_devices = ways is not None and len(found) > 1 and not any(sheet.names[c] for c in found)
    if are_devices and options.device_per is None:
        sheet.notes.append("each column is a device; if they are of one, give --device-per all")
    is_whole = owners is None and ramp is None
    parts = (
        [np.arange(count)] if is_whole else groups(owners or [""] * count, filled_down(sheet, ramp))
    )

    traces, tally = [], collections.Counter[str]()
    for (place, column), rows in itertools.product(enumerate(found), parts):
        header, known = columns.headers[column], np.flatnonzero(~np.isnan(values[place][rows]))
        if not len(known) and len(parts) > 1:
            continue
        if len(known):  # A pattern counts from the first row, though it may lack its reading.
            rows = rows[0 if options.pattern else known[0] : known[-1] + 1]
        if len(known) < (LEAST_READINGS if is_whole else 2):
            sheet.refuse(
                rows[0],
                f"{sheet.label(column)} has {len(known)} readings from here, which is too few to"
                f" fit; give at least {LEAST_READINGS}, or choose with --columns",
            )
        counter = max((c for c in counters if c < column), default=min(counters, default=None))
        pulses = (
            np.ones(len(rows), int)
            if counter is None
            else drive_columns.pulses_before(sheet, counters[counter], rows)
        )
        if ways is not None:  # A read has a row, and maybe a number, of its own. A turn is a pulse.
            is_turn = (ways[rows] != 0) & (np.diff(ways[rows], prepend=0) != 0)
            pulses = np.maximum(pulses, is_turn)
        row_of = np.repeat(rows, slots := np.maximum(pulses, 1))
        readings = np.full(len(row_of), np.nan)
        readings[slots.cumsum() - 1] = values[place][rows]
        is_pulse = np.repeat(pulses > 0, slots)
        tally.update(
            gaps=len(readings) - len(rows),
            blanks=int((np.isnan(sheet.readings(column)[rows]) & is_read[rows]).sum()),
            rereads=int((pulses == 0).sum()),
        )

        own = np.zeros(len(readings), np.int8)
        if ways is not None:
            own = ways[row_of] * is_pulse
        else:
            is_from_zero = counter is not None and counters[counter][rows[0]] == 0
            way = headers.WAYS.get(next(told)) or header.way
            try:
                own[is_pulse], source = _found_ways(readings[is_pulse], options, way, is_from_zero)
            except pulse_directions.UnclearError as error:
                row = row_of[is_pulse][error.position]
                sheet.refuse(row, f"{sheet.label(column)} {error}; check it, or {_SETTLE}")
            moves = np.flatnonzero(own[1:]) + 1
            turns = moves[np.diff(own[moves], prepend=0) != 0]
            tally.update(f"{source}:{way}" for way in own[turns])
            if source == "the readings" and len(turns) > 1 and not tally["turns"]:
                shown = ", ".join(str(sheet.rows[row]) for row in row_of[turns[1:7]])
                sheet.notes.append(
                    f"{sheet.label(column)} turns at the rows {shown}" + ", ..." * (len(turns) > 7)
                )
                tally["turns"] = 1
        usual = place if are_devices else header.device
        label = {"column": place, "all": None, None: usual}.get(options.device_per)
        device = (owners[rows[0]] if owners and options.device_per is None else "", label)
        where = f"{sheet.path}, row {sheet.rows[rows[0]]}: {sheet.label(column)}"
        traces.append(_Trace(readings, own, device, units[place], where))
    sheet.notes.extend(_counted(tally))
    return traces


def _converted(
    columns: Columns, options: PulseReading, found: list[int], direction: int | None
) -> tuple[list[np.ndarray], list[str | None], np.ndarray | None, np.ndarray]:
    """Return the columns' conductances and units, each row's direction, and which rows are read."""
    sheet = columns.sheet
    drive = (
        None
        if direction is None
        else drive_columns.drive(columns, direction, options.labels, found[0])
    )
    is_read = drive.is_read if drive else np.ones(len(sheet.rows), bool)
    converter = Converter(columns, is_read, drive.volts if drive else None)
    converter.describe(found)
    values, units = map(list, zip(*map(converter.conductances, found), strict=True))
    converter.check()
    if direction is None or drive is None:
        return values, units, None, is_read
    return values, units, drive_columns.oriented(sheet, direction, drive, values), is_read


def _found_ways(
    readings: np.ndarray, options: PulseReading, way: int | None, is_from_zero: bool
) -> tuple[np.ndarray | int, str]:
    """Return a trace's directions where no column has them, and their source in words."""
    if options.pattern:
        cycle = np.repeat(np.sign(options.pattern), np.abs(options.pattern))
        return np.roll(np.resize(cycle, len(readings)), int(is_from_zero)), "--pattern"
    if way:
        return way, "--directions" if options.directions else "the headers"
    # A flat trace is a stuck device's, or is refused.
    is_flat = pulse_directions.is_flat(readings[~np.isnan(outliers.without_spikes(readings))])
    return 0 if is_flat else pulse_directions.infer(readings), "the readings"


def _counted(tally: collections.Counter[str]) -> Iterator[str]:
    for source in dict.fromkeys(key.partition(":")[0] for key in tally if ":" in key):
        yield f"ramps, by {source}: {tally[f'{source}:1']} up and {tally[f'{source}:-1']} down"
    if tally["gaps"] or tally["blanks"]:
        gaps, blanks = tally["gaps"], tally["blanks"]
        yield f"pulses without a reading: {gaps} by their numbers, {blanks} blank cells"
    if tally["rereads"]:
        yield f"readings without a pulse, by their numbers: {tally['rereads']}"


def _check(traces: list[_Trace], options: PulseReading) -> None:
    """Refuse traces that cannot be what they were taken for."""
    traces = [t._replace(readings=outliers.without_spikes(t.readings, t.ways)) for t in traces]
    devices = [[traces[i] for i in own] for own in groups([trace.device for trace in traces])]
    are_flat = [pulse_directions.are_flat((t.readings, t.ways) for t in own) for own in devices]
    for own, is_flat in zip(devices, are_flat, strict=True):
        if is_flat and (all(are_flat) or not options.allow_stuck):
            remedy = "measure with stronger pulses" if all(are_flat) else "give --allow-stuck"
            raise ValueError(
                f"{own[0].place} is flat, or lost in its noise; choose other readings with"
                f" --columns, or {remedy}"
            )
        widest = max(own, key=lambda trace: np.nanmax(trace.readings) - np.nanmin(trace.readings))
        low, high = np.nanmin(widest.readings), np.nanmax(widest.readings)
        for trace in () if is_flat else own:
            known = trace.readings[~np.isnan(trace.readings)]
            if not trace.ways.any():
                raise ValueError(
                    f"{trace.place} is flat, which leaves its direction open; {_SETTLE}"
                )
            least = max(np.ptp(known) / 2, 6 * pulse_directions.scatter(known))
            if (
                len(known) >= LEAST_READINGS
                and pulse_directions.net(trace.readings, trace.ways) < -least
            ):
                raise ValueError(
                    f"{trace.place} moves against its pulses from here; if it holds resistances"
                    f" give --unit ohm, and otherwise {_SETTLE}"
                )
            gap = max(known.min() - high, low - known.max())
            is_apart = gap > 0.1 * (high - low) or _cycles_elsewhere(trace, widest)
            if is_apart and not options.device_per:
                raise ValueError(
                    f"{trace.place} lies apart from the device's other readings; choose with"
                    " --columns, or give --device-per column, file or all"
                )


def _cycles_elsewhere(trace: _Trace, other: _Trace) -> bool:
    """Return whether two traces both cycle twice or more by the same pulses, to other bounds."""
    ways = trace.ways[trace.ways != 0]
    if np.count_nonzero(np.diff(ways)) < 3 or len(trace.ways) != len(other.ways):
        return False
    own, others = (np.nanquantile(one.readings, [0.1, 0.9]) for one in (trace, other))
    is_alike = np.mean(trace.ways == other.ways) > 0.9
    return bool(is_alike and np.abs(own - others).max() > np.ptp(others) / 3)

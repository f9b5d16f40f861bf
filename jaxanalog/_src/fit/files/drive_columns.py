"""The columns that say which pulses a device got: their directions and their numbers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxanalog._src.fit import outliers
from jaxanalog._src.fit.files import headers, number_formats, pulse_directions
from jaxanalog._src.fit.files.column_roles import Columns, filled_down
from jaxanalog._src.fit.files.read_options import PulseReading
from jaxanalog._src.fit.files.sheets import Sheet

MAX_PULSES = 20_000_000
_READ = 0.25
"""A voltage under this share of the largest one reads, and is no pulse."""
_REST = 0.002
"""A voltage under this share of the largest one is 0, as an instrument measures it."""


class Drive(NamedTuple):
    """What a column of directions or of signed voltages says about each row.

    Attributes:
        ways: The direction of its pulse. For signed numbers this is their sign.
        is_read: Whether its reading shows the state, unlike one under a pulse or at rest.
        volts: Its voltage, if reads have rows of their own and the header gives the unit.
        is_signed: Whether the column holds signed numbers.
        has_zeros: Whether some of those are 0 where that could be the code of a direction.
    """

    ways: np.ndarray
    is_read: np.ndarray
    volts: np.ndarray | None
    is_signed: bool
    has_zeros: bool


def direction_column(columns: Columns, options: PulseReading) -> int | None:
    """Return the column of the pulses' directions, if there is one."""
    if options.directions or options.pattern:
        return None
    sheet = columns.sheet

    def is_signed(column: int) -> bool:
        cells = {headers.folded(cell) for cell in set(sheet.cells[column])}
        cells -= {"0", *number_formats.MISSING, *number_formats.FAILED}
        values = [
            number_formats.parse(cell, sheet.options.decimal or "point") for cell in list(cells)[:4]
        ]
        has_two_signs = len(cells) == 2 and None not in values and np.prod(values) < 0  # type: ignore[arg-type]
        return bool(cells and (has_two_signs or cells <= {*headers.WAYS, "1", "+1", "-1"}))

    voltages = [c for c in columns.having(headers.VOLTAGE) if c not in columns.read_voltages()]
    unnamed = [c for c in columns.having(None, "pulse") if len(columns.free) > 1 and is_signed(c)]
    found = columns.having("direction") or unnamed or voltages
    column = columns.take("directions", "--direction-column", options.direction_column, *found)
    if column is None and options.labels:
        raise ValueError(f"{sheet.path}: --labels needs a column; name it with --direction-column")
    return column


def drive(columns: Columns, column: int, labels: Sequence[str] | None, readings: int) -> Drive:
    """Return what a column of directions says. `readings` is a column that was read beside it."""
    sheet = columns.sheet
    is_signed = sheet.is_numeric(column) and not labels
    words = dict(headers.WAYS)
    words |= zip(map(headers.folded, labels or ()), (1, -1), strict=False)
    cells = sheet.cells[column] if sheet.is_numeric(column) else filled_down(sheet, column)
    values: dict[str, float] = {}
    for cell in dict.fromkeys(cells):
        number = number_formats.parse(cell, sheet.options.decimal or "point")
        value = words.get(headers.folded(cell), number)
        if value is None or (np.isnan(value) and cell != cells[0]):
            problem = f"{sheet.label(column)} has {cell!r}, which is no direction"
            sheet.refuse(cells.index(cell), f"{problem}; correct it, or give --labels UP DOWN")
        values[cell] = np.nan_to_num(value)
    volts = np.array([values[cell] for cell in cells])
    ways = np.sign(volts).astype(np.int8)
    if is_signed:
        sizes = np.abs(volts) / (np.abs(volts).max() or 1)
        ways[sizes < _READ] = 0
        _check_amplitudes(sheet, column, volts, ways)
        is_read = (ways == 0) & (sizes > max(_REST, 0.1 * sizes[ways == 0].max(initial=0)))
    else:
        reads = {cell for cell in values if headers.folded(cell) == "read"}
        is_read = np.array([cell in reads for cell in cells])
    if not _are_apart(is_read, ways != 0, sheet.readings(readings)):
        return Drive(ways, np.ones(len(ways), bool), None, is_signed, (volts[1:] == 0).any())
    rests = int(((ways == 0) & ~is_read).sum())
    sheet.notes.append(
        f"reads: {is_read.sum():,} rows; the others count as pulses alone"
        + f", but for {rests:,} at rest" * bool(rests)
    )
    size = headers.UNITS[headers.VOLTAGE].get(columns.headers[column].unit or "")
    return Drive(ways, is_read, volts * size if size and is_signed else None, is_signed, False)


def _are_apart(is_read: np.ndarray, is_pulse: np.ndarray, readings: np.ndarray) -> bool:
    """Return whether reads have rows of their own, so that the other rows do not show the state.

    They have if one follows most pulses, or if what was measured under pulses is unlike them.
    """
    active = is_read[is_read | is_pulse]
    if 2 * (follows := (active[1:] & ~active[:-1]).sum()) > is_pulse.sum():
        return True
    reads, writes = (np.abs(readings[rows & np.isfinite(readings)]) for rows in (is_read, is_pulse))
    if follows < 2 or not len(reads):
        return False
    return not len(writes) or not reads.min() / 2 <= np.median(writes) <= 2 * reads.max()


def oriented(sheet: Sheet, column: int, drive: Drive, readings: list[np.ndarray]) -> np.ndarray:
    """Return the direction of each row's pulse, in which 1 raises the conductance."""
    ways = drive.ways
    if not drive.is_signed:
        return ways
    readings = list(map(outliers.without_spikes, readings))
    if len(set(ways) - {0}) < 2 and (drive.has_zeros or _turns_back(readings[0])):
        sheet.refuse(
            1,
            f"{sheet.label(column)} has one sign only, so it leaves the directions open; give"
            " --labels UP DOWN, or --pattern",
        )
    # Which polarity raises the conductance depends on the device and on its wiring.
    polarity = 1 if sum(pulse_directions.net(own, ways) for own in readings) >= 0 else -1
    sheet.notes.append(f"{'positive' if polarity > 0 else 'negative'} pulses raise the conductance")
    return polarity * ways


def _check_amplitudes(sheet: Sheet, column: int, volts: np.ndarray, ways: np.ndarray) -> None:
    for way in (1, -1) if len(set(ways) - {0}) == 2 else ():
        typical = np.median(volts[ways == way])
        if (is_other := (ways == way) & (np.abs(volts / typical - 1) > 0.1)).any():
            row = int(is_other.argmax())
            sheet.refuse(
                row,
                f"{sheet.label(column)} has {sheet.cells[column][row]} among pulses of {typical:g},"
                " and a device has one pulse for each direction; keep those, or give --pattern",
            )


def _turns_back(readings: np.ndarray) -> bool:
    try:
        return len(set(pulse_directions.infer(readings))) > 1
    except pulse_directions.UnclearError:
        return False


def counts_rows(sheet: Sheet, column: int) -> bool:
    """Return whether a column holds whole numbers that mostly rise by one amount."""
    values, wrong = number_formats.parse_all(sheet.cells[column], sheet.options.decimal or "point")
    steps = np.diff(values := values[~np.isnan(values)])
    if wrong is not None or not len(steps) or (values % 1).any():
        return False
    return bool(np.median(steps) > 0 and np.mean(steps == np.median(steps)) > 0.9)


def counters(columns: Columns, options: PulseReading) -> dict[int, np.ndarray]:
    """Return the columns of pulse numbers. Each serves the readings to its right."""
    sheet, found = columns.sheet, columns.having("pulse")
    if len(columns.free) > 1:
        unnamed = [column for column in columns.having(None) if counts_rows(sheet, column)]
        # A nameless one beside a named one is a table's own index.
        found += [column for column in unnamed if sheet.names[column] or not found]
        columns.free = [
            column for column in columns.free if column in found or column not in unnamed
        ]
    given = options.pulse_column
    if given is not None or any(b - a == 1 for a, b in itertools.pairwise(sorted(found))):
        found = [columns.take("pulse numbers", "--pulse-column", given, *found)]  # type: ignore[list-item]
    else:
        found = [c for c in found if columns.take("pulse numbers", "--pulse-column", None, c) == c]
    return {column: sheet.numbers(column) for column in found}


def pulses_before(sheet: Sheet, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the pulses before each row. Numbers may start again with a ramp, or count back."""
    numbers = numbers[rows]
    steps = np.diff(numbers, prepend=numbers[0] - 1)
    is_reversed = (steps[1:] < 0).mean() > 0.9 or not steps[1:].any()
    if is_reversed or (is_wrong := ~(numbers % 1 == 0)).any():
        problem = "do not rise" if is_reversed else "are not all whole"
        sheet.refuse(
            rows[0 if is_reversed else is_wrong.argmax()],
            f"the pulse numbers {problem}; correct them, or name others with --pulse-column",
        )
    is_restart = (steps < 0) & (np.roll(steps, 1) >= 0) & (np.roll(steps, -1) >= 0)
    is_restart |= numbers * (numbers - steps) < 0  # Down pulses may count from -1.
    pulses = np.where(is_restart, np.maximum(np.abs(numbers), 1), np.abs(steps))
    if pulses.sum() > MAX_PULSES:
        sheet.refuse(
            rows[pulses.argmax()],
            f"the pulse numbers span over {MAX_PULSES:,} pulses; name others with --pulse-column",
        )
    return pulses.astype(int)

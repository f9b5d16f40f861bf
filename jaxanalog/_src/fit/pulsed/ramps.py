"""Pulse data in the one form that is fitted, whatever its unit, its layout and its order."""

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple, Self

import numpy as np

from jaxanalog._src.fit.files import headers, pulse_directions
from jaxanalog._src.fit.pulsed.pulse_data import LEAST_READINGS, PulseData

MAX_PULSES, MAX_RAMPS = 200_000, 2_000
"""The most that are fitted. Of more, an even sample is."""
_SHORTEST, _LONGEST = 3, 4096
_GRID = 2**24
"""Readings are rounded to so many levels, which removes the last bits that a unit leaves."""


class _Piece(NamedTuple):
    readings: np.ndarray
    ways: np.ndarray
    first: int


@dataclasses.dataclass(frozen=True)
class Ramps:
    """Stretches of traces, each with a start of its own, and sorted by device.

    Attributes:
        readings: `[ramps, pulses]`, scaled to lie from -1 to 1, with NaN for none.
        ways: The pulse before each, but for the first.
        owner: Each ramp's device.
        first: Where each begins, if the traces are laid end to end.
        centre: The reading that became 0.
        half: The change that became 1.
        moving: The number of devices that pulses moved.
        flat: That of the others, which are left out.
        left_out: The number of ramps that are left out for their size.
        lowest: The lowest reading that a bound can be: 0 for conductances, and else -inf.
    """

    readings: np.ndarray
    ways: np.ndarray
    owner: np.ndarray
    first: np.ndarray
    centre: float
    half: float
    moving: int
    flat: int
    left_out: int
    lowest: float

    @classmethod
    def of(cls, data: PulseData, strays: Collection[Hashable] = ()) -> Self:
        """Return the ramps of some traces, without those of the devices in `strays`."""
        devices: dict[Hashable, list[_Piece]] = {}
        firsts = np.cumsum([0, *map(len, data.readings)])
        for name, *trace in zip(
            data.devices or (), data.readings, data.directions, firsts, strict=False
        ):
            if name not in strays:
                devices.setdefault(name, []).append(_Piece(*trace))
        if (count := sum(np.isfinite(trace).sum() for trace in data.readings)) < LEAST_READINGS:
            raise ValueError(f"readings has {count} values; give at least {LEAST_READINGS}")
        moving = [
            traces
            for traces in devices.values()
            if not pulse_directions.are_flat((t.readings, t.ways) for t in traces)
            and any(t.ways[1:].any() for t in traces)
        ]
        if not moving:
            raise ValueError(
                "readings are flat, or lost in their noise; give pulses that move them"
            )
        values = np.concatenate([trace.readings for traces in moving for trace in traces])
        low, high = np.nanmin(values), np.nanmax(values)
        centre, half = float(high + low) / 2, float(high - low) / 2

        def scaled(piece: _Piece) -> _Piece:
            return piece._replace(
                readings=np.round((piece.readings - centre) / half * _GRID) / _GRID
            )

        split = [sorted((scaled(p) for t in own for p in _split(t)), key=_key) for own in moving]
        kept = _sample(sorted(filter(None, split), key=lambda own: list(map(_key, own))))
        pieces = list(itertools.chain(*kept))
        for name, way in [("up", 1), ("down", -1)]:
            own = [(p.readings, p.ways) for p in pieces if (p.ways[1:] == way).any()]
            if own and pulse_directions.are_flat(own):
                raise ValueError(
                    f"readings do not move under the {name} pulses, so their step is open; if the"
                    " first pulse makes the whole change, include the reading before it"
                )
        shape = (len(pieces), max(len(piece.ways) for piece in pieces))
        readings, ways = np.full(shape, np.nan), np.zeros(shape, np.int8)
        for row, piece in enumerate(pieces):
            readings[row, : len(piece.ways)] = piece.readings
            ways[row, 1 : len(piece.ways)] = piece.ways[1:]
        owner = np.repeat(np.arange(len(kept)), list(map(len, kept)))
        first = np.array([piece.first for piece in pieces])
        flat, left_out = len(devices) - len(moving), sum(map(len, split)) - len(pieces)
        lowest = _lowest([t.readings for own in moving for t in own], data.unit)
        return cls(readings, ways, owner, first, centre, half, len(moving), flat, left_out, lowest)

    @property
    def devices(self) -> int:
        """The number of devices."""
        return int(self.owner[-1]) + 1

    @property
    def first_of_device(self) -> np.ndarray:
        """The number of each device's first ramp."""
        return np.searchsorted(self.owner, np.arange(self.devices))

    @property
    def is_read(self) -> np.ndarray:
        """Where there is a reading."""
        return ~np.isnan(self.readings)

    @property
    def is_up(self) -> np.ndarray:
        """Which ramps have more pulses up than down."""
        return self.ways.sum(1) > 0

    @property
    def directions(self) -> list[str]:
        """The directions that any pulse has."""
        return [name for name, way in [("up", 1), ("down", -1)] if (self.ways == way).any()]

    def folds(self, count: int) -> np.ndarray:
        """Return the fold that holds out each reading, or -1 for those that fix a ramp's start.

        A fold takes whole ramps where a device has enough in that direction, and else stretches.
        """
        lengths = self.readings.shape[1] - self.is_read[:, ::-1].argmax(1)
        share = np.arange(self.readings.shape[1]) / lengths[:, None]
        folds = (3 * count * share).astype(int) % count
        group = 2 * self.owner + self.is_up
        for rows in (np.flatnonzero(group == number) for number in np.unique(group)):
            if len(rows) >= count:
                folds[rows] = np.arange(len(rows))[:, None] % count
        return np.where(self.is_read & (share >= 0.03), folds, -1)


def _lowest(traces: list[np.ndarray], unit: str | None) -> float:
    """Return 0 if the unit or the sign says that readings are conductances, and else -inf."""
    traces = [trace[~np.isnan(trace)] for trace in traces]
    if headers.CONDUCTANCE not in headers.kinds_of(headers.unit_of(unit or "")):
        return 0.0 if min(map(np.min, traces)) > 0 else -np.inf
    span = np.ptp(np.concatenate(traces))
    for trace in traces:
        if trace.min() < -(5 * pulse_directions.scatter(trace) + 0.02 * span) or trace.max() <= 0:
            raise ValueError(
                f"readings go down to {trace.min():.4g} {unit}, and no conductance is below 0;"
                " check their column and offset, or if they are differences give --unit none"
            )
    return 0.0


def _key(piece: _Piece) -> bytes:
    return np.nan_to_num(piece.readings + 2).tobytes() + piece.ways[1:].tobytes()


def _split(trace: _Piece) -> Iterator[_Piece]:
    """Cut a trace where one run of pulses turns into another, and where it is too long.

    A piece starts at the last reading of the one before, so that its first pulse is fitted too.
    """
    pulses = np.flatnonzero(trace.ways[1:]) + 1
    turns = np.flatnonzero(np.diff(trace.ways[pulses])) + 1
    is_long = np.diff([0, *turns, len(pulses)]) >= _SHORTEST
    cuts = [0, *pulses[turns[is_long[:-1] & is_long[1:]]], len(trace.ways)]
    known = np.flatnonzero(~np.isnan(trace.readings))
    for start, end in itertools.pairwise(cuts):
        for part in np.array_split(np.arange(start, end), -(-(end - start) // _LONGEST)):
            first, stop = np.searchsorted(known, [part[0], part[-1] + 1])
            if len(read := known[max(first - 1, 0) : stop]) > 1:
                own = slice(read[0], read[-1] + 1)
                yield _Piece(trace.readings[own], trace.ways[own], trace.first + read[0])


def _sample(devices: list[list[_Piece]]) -> list[list[_Piece]]:
    """Keep as many devices as the limits allow, each with ramps in both its directions."""
    if not devices:
        raise ValueError("readings has no ramp with two values; read the device more often")
    room = min(MAX_RAMPS, MAX_PULSES // max(len(p.ways) for own in devices for p in own))
    if sum(map(len, devices)) <= room:
        return devices

    def evenly(items: list, count: int) -> list:
        return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, count).astype(int))]

    devices = evenly(devices, room // 2)
    return [
        [
            piece
            for is_up in (True, False)
            if (alike := [p for p in own if (p.ways[1:].sum() > 0) == is_up])
            for piece in evenly(alike, room // 2 // len(devices))
        ]
        for own in devices
    ]

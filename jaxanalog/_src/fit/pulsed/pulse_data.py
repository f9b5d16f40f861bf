"""Readings against pulses."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.fit.files import pulse_directions

LEAST_READINGS = 10


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PulseData:
    """Traces of readings, with the pulse before each. `read_pulses` makes one from files.

    Attributes:
        readings: One array, or several of any lengths. Each reading grows with the conductance.
            NaN stands for a pulse after which there was none.
        directions: For each trace 1 (up) or -1 (down), or an array with the pulse before each
            reading, or 0 where there was none. With None they are inferred from the readings.
        devices: A label for each trace's device. With None all are of one.
        unit: That of the readings, for reports and plots.
        notes: How they were read.

    >>> PulseData([np.arange(20.0), np.arange(30.0)[::-1]])
    PulseData(50 readings in 2 traces of 1 device; 19 pulses up and 29 down)
    """

    readings: Any
    directions: Any = None
    devices: Sequence[Hashable] | None = None
    unit: str | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        is_one = len(self.readings) == 0 or np.ndim(self.readings[0]) == 0
        traces = [self.readings] if is_one else self.readings
        readings = tuple(_trace(f"readings[{i}]", trace) for i, trace in enumerate(traces))
        given = [self.directions] if is_one else self.directions
        given = [None] * len(readings) if self.directions is None else given
        devices = (0,) * len(readings) if self.devices is None else tuple(self.devices)
        for name, values in [("directions", given), ("devices", devices)]:
            if np.isscalar(values) or len(values) != len(readings):
                raise ValueError(
                    f"{name} is {checks.describe(values)}; give one for each of the"
                    f" {len(readings)} traces"
                )
        ways = tuple(_ways(i, *pair) for i, pair in enumerate(zip(readings, given, strict=True)))
        for name, value in [("readings", readings), ("directions", ways), ("devices", devices)]:
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        up, down = (sum((ways[1:] == way).sum() for ways in self.directions) for way in (1, -1))
        count = sum(np.isfinite(trace).sum() for trace in self.readings)
        traces, devices = len(self.readings), len(set(self.devices or ()))
        return (
            f"PulseData({count:,} readings in {traces:,} trace{'s' * (traces != 1)} of {devices:,}"
            f" device{'s' * (devices != 1)}; {up:,} pulses up and {down:,} down)"
        )


def _trace(name: str, values: Any) -> np.ndarray:
    try:
        trace = np.array(values, float)
    except (TypeError, ValueError):
        trace = np.empty((0, 0))
    if trace.ndim != 1 or np.isinf(trace).any():
        raise ValueError(f"{name} is {checks.describe(values)}; give a row of finite numbers")
    if (count := np.isfinite(trace).sum()) < 2:
        raise ValueError(f"{name} has {count} readings; give at least 2, or leave it out")
    return trace


def _ways(number: int, trace: np.ndarray, given: Any) -> np.ndarray:
    if given is None:
        try:
            return pulse_directions.infer(trace)
        except pulse_directions.UnclearError as error:
            raise ValueError(
                f"readings[{number}] {error}, from reading {error.position}; give directions"
            ) from None
    if np.shape(given) not in ((), trace.shape) or not np.isin(given, (-1, 0, 1)).all():
        raise ValueError(
            f"directions[{number}] is {checks.describe(given)}; give 1 or -1, or {len(trace)}"
            " values of 1, -1 or 0"
        )
    return np.broadcast_to(given, trace.shape).astype(np.int8)

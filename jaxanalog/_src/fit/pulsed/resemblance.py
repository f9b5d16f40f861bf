"""Whether the replay of a device resembles the readings.

A difference counts if the readings lie beyond every repeat of the replay, and if it is large enough
to matter: no family is exact, and many readings would show that of any.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from jaxanalog._src.fit.files import pulse_directions
from jaxanalog._src.fit.pulsed.device_replay import Replay
from jaxanalog._src.fit.pulsed.ramps import Ramps

_MISS, _MISS_OF_ONE = 0.1, 0.25
"""The shares of the range by which the pulses of one direction, and one ramp, may be missed."""
_ROUGHNESS, _OF_STEP = 1.6, 0.25
"""The factor by which the noise may differ, unless that is under this share of a step."""
_SPREAD, _LEAST_DEVICES = 2.0, 5
"""The factor by which drawn devices may differ more than so many measured ones."""
_SLACK = 1.5
"""The factor by which measured devices may differ more than drawn ones, whose spread is normal."""


class Difference(NamedTuple):
    """How a replay departs from the readings: in its "path", its "noise" or its "variation"."""

    kind: str
    words: str


def difference(
    ramps: Ramps, curves: np.ndarray, replay: Replay, read: np.ndarray, spacing: int
) -> Difference | None:
    """Return the first way in which a replay is unlike the readings, if there is one.

    Args:
        ramps: The readings.
        curves: The mean response of each measured device.
        replay: That of the fitted device.
        read: The standard deviation that each read adds to the replay.
        spacing: The readings over which read noise lingers.
    """
    normals = np.random.default_rng(1).standard_normal(replay.noisy.shape, np.float32)
    # Read noise must not excuse a miss, so only as much counts as the readings show at close range.
    close = (
        np.mean([pulse_directions.scatter(row[~np.isnan(row)]) ** 2 for row in ramps.readings])
        ** 0.5
    )
    reads = read * normals
    close_reads = reads * min(close / (_rms(read, ramps.is_read) or 1), 1)
    own = ramps.readings - curves, replay.noisy - replay.calm + close_reads
    mean = replay.noisy.mean(0)
    slack = _SLACK if ramps.devices > 1 else 1
    drawn = ramps.readings - mean, slack * (replay.noisy - mean) + close_reads
    for kind, found in [
        ("path", _misses(ramps, *own)),
        ("path", _misses_of_one(ramps, *own)),
        ("variation" if ramps.devices > 1 else "path", _misses(ramps, *drawn)),
        ("noise", _noises(ramps, curves, replay, reads, spacing)),
        ("variation", _variations(ramps, replay.noisy + reads)),
    ]:
        if words := next(found, None):
            return Difference(kind, words)
    return None


def _rms(
    values: np.ndarray, where: np.ndarray, axis: int | tuple[int, ...] = (-2, -1)
) -> np.ndarray:
    return np.sqrt((np.where(where, values, 0) ** 2).sum(axis) / np.maximum(where.sum(axis), 1))


def _range(ramps: Ramps) -> float:
    """Return the range that most readings span. All of them span 2."""
    return max(np.ptp(np.nanquantile(ramps.readings, [0.01, 0.99])), 0.25)


def _misses(ramps: Ramps, measured: np.ndarray, simulated: np.ndarray) -> Iterator[str]:
    """Compare how far the readings, and the repeats, lie from a mean response."""
    for name, way in [("up", 1), ("down", -1)]:
        where = ramps.is_read & (ramps.ways == way)
        miss, most = (_rms(a, where).max() / _range(ramps) for a in (measured, simulated))
        if miss > np.hypot(most, _MISS):
            yield f"misses the readings after {name} pulses by {miss:.0%} of their range"


def _misses_of_one(ramps: Ramps, measured: np.ndarray, simulated: np.ndarray) -> Iterator[str]:
    """Compare the same for the worst ramp, which many good ones would hide."""
    miss, most = (_rms(a, ramps.is_read, -1).max() / _range(ramps) for a in (measured, simulated))
    if miss > np.hypot(most, _MISS_OF_ONE):
        yield f"misses one of the ramps by {miss:.0%} of the readings' range"


def _noises(
    ramps: Ramps, curves: np.ndarray, replay: Replay, reads: np.ndarray, spacing: int
) -> Iterator[str]:
    """Compare the bends of the residuals over some pulses, in which a smooth miss cancels."""
    ramp, pulse = np.nonzero(ramps.is_read)
    measured, own = (
        (ramps.readings - curves)[ramp, pulse],
        (replay.noisy - replay.calm)[:, ramp, pulse],
    )
    read = own + reads[:, ramp, pulse]
    for name, way in [("up", 1), ("down", -1)]:
        step = _rms(np.diff(curves), ramps.ways[:, 1:] == way)
        count = np.cumsum(ramps.ways == way, 1)[ramp, pulse]
        for lag in (spacing, 4 * spacing, 16 * spacing):
            first = np.arange(max(len(ramp) - 2 * lag, 0))
            pulses = count[first + 2 * lag] - count[first]
            is_own = 2 * pulses >= pulse[first + 2 * lag] - pulse[first]
            is_own &= ramp[first] == ramp[first + 2 * lag]
            if is_own.sum() < 4 * lag:
                continue
            data, alone, whole = (_bend(a, first[is_own], lag) for a in (measured, own, read))
            least = (_OF_STEP * step) ** 2 * pulses[is_own].mean()
            # The device alone must not be rougher, whatever the instrument adds at each level.
            typical = np.median(alone)
            if data < alone.min() and _ROUGHNESS * data < typical and typical**2 - data**2 > least:
                yield f"scatters {_times(typical, float(data))} as much under {name} pulses"
            typical = np.median(whole)
            least = max(least, (_MISS * _range(ramps) / 2) ** 2)
            if data > whole.max() and data > _ROUGHNESS * typical and data**2 - typical**2 > least:
                yield f"scatters only {typical / data:.0%} as much under {name} pulses"


def _times(larger: float, smaller: float) -> str:
    return f"{larger / smaller:.2g} times" if larger < 99 * smaller else "over 99 times"


def _bend(values: np.ndarray, first: np.ndarray, lag: int) -> np.ndarray:
    bends = values[..., first] - 2 * values[..., first + lag] + values[..., first + 2 * lag]
    return np.sqrt((bends**2).mean(-1))


def _variations(ramps: Ramps, repeats: np.ndarray) -> Iterator[str]:
    """Compare how far the typical device's mean reading lies from the median of all."""
    middle = np.median(repeats, 0)
    for name, way in [("up", 1), ("down", -1)]:
        where = ramps.is_read & (ramps.ways == way)
        counts = np.add.reduceat(where.sum(1), ramps.first_of_device)
        if (counts > 0).sum() < _LEAST_DEVICES:
            continue
        sums = np.where(where, np.r_[ramps.readings[None], repeats] - middle, 0).sum(-1)
        means = np.add.reduceat(sums, ramps.first_of_device, 1)[:, counts > 0] / counts[counts > 0]
        measured, *drawn = scipy.stats.median_abs_deviation(means, 1, scale="normal")
        typical = np.median(drawn)
        if measured < min(drawn) and typical > max(_SPREAD * measured, _MISS * _range(ramps) / 2):
            yield f"varies {_times(typical, measured)} as much between devices under {name} pulses"

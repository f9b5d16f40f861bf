"""The check of a fitted device: the simulator repeats the measurement, and the two are compared.

A difference counts if the readings lie beyond every repeat of the replay, and if it is large enough
to matter: no family is exact, and enough readings would show that of any.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.fit import trends
from jaxanalog._src.fit.curves import Curves
from jaxanalog._src.fit.families import HIGH, LOW
from jaxanalog._src.fit.ramps import DIRECTIONS, Ramps
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.devices.sampling import nominal, sample

_Aspect = Literal["path", "noise", "variation"]
_Carry = tuple[dict[str, Array], Array]
"""The devices' state with noise, and their weights without."""
_REPEATS = 32
_MISS, _MISS_OF_ONE = 0.1, 0.25
"""The shares of the range by which the pulses of one direction, and one ramp, may be missed."""
_ROUGHNESS, _OF_STEP = 1.6, 0.25
"""The factor by which the noise may differ, and the share of a step that never matters."""
_SPREAD, _LEAST_DEVICES = 2.0, 5
"""The factor by which drawn devices may vary more than measured ones; the fewest to compare."""
_SLACK = 1.5
"""The factor by which measured devices may differ more than drawn ones, whose spread is normal."""


class Replay(NamedTuple):
    """Repeats of a measurement, each on newly drawn devices, as `[repeats, ramps, pulses]`.

    Attributes:
        noisy: What a perfect read gives after each pulse, in the unit of `Ramps`.
        noiseless: What it would give if each pulse took its mean step.
    """

    noisy: np.ndarray
    noiseless: np.ndarray


def replay(device: Device, ramps: Ramps, starts: np.ndarray, frame: tuple[float, float]) -> Replay:
    """Give a device the pulses of some ramps, from the readings `starts`.

    `frame` is the reading at a weight of 0, and the change of reading for a weight of 1.
    """
    centre, half = frame
    moving = device.replace(stuck_fraction=None)  # The ramps leave stuck devices out.
    weights = _pulsed(moving, ramps, (starts - centre) / half, _REPEATS)
    return Replay(*(centre + half * w for w in weights))


def mean_response(device: Device, curves: Curves) -> np.ndarray:
    """Return a device's mean response, with the bounds and the gains of each measured device."""
    table = curves.best[curves.columns]
    starts = np.interp(table[:, -1], [-1, 1], [device.w_min, device.w_max])
    gains = np.exp(table[:, :LOW]) / np.exp(table[:, :LOW]).mean(0)
    w = _pulsed(nominal(device), curves.ramps, starts, 1, gains)[1][0]
    low, high = table[:, LOW, None], table[:, HIGH, None]
    return np.asarray(low + (high - low) * (w - device.w_min) / (device.w_max - device.w_min))


def _pulsed(
    device: Device, ramps: Ramps, starts: np.ndarray, repeats: int, gains: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return the weights with noise and without. `gains[ramps, 2]` multiply both steps."""

    @jax.jit  # A local function, so that the program for this one device is freed afterwards.
    def run(
        key: Array, starts: Array, gains: Array, directions: Array, normals: Array
    ) -> list[Array]:
        drawn = sample(device, key, (repeats, ramps.devices))
        parameters = {name: values[:, ramps.owner] for name, values in drawn.items()}
        parameters |= {
            k: parameters[k] * gains[None, :, i] for i, k in enumerate(["step_up", "step_down"])
        }
        w = physics.confine(starts[None], parameters)

        def pulse(carry: _Carry, drive: tuple[Array, Array, Array]) -> tuple[_Carry, list[Array]]:
            (state, noiseless), (number, direction, normal) = carry, drive
            direction = jnp.broadcast_to(direction, w.shape)
            after = state | physics.pulse(device, parameters, state, direction > 0, normal)
            after = physics.written(prng.fork(prng.seeds(key), number), device, after)
            state = {name: jnp.where(direction == 0, state[name], after[name]) for name in state}
            up, down = physics.mean_steps(device, noiseless, parameters)
            step = jnp.where(direction > 0, up, down)
            noiseless = jnp.where(
                direction == 0, noiseless, physics.confine(noiseless + step, parameters)
            )
            return (state, noiseless), [physics.apparent(state), noiseless]

        start = physics.initial(device, w) | {"w": w}
        return lax.scan(pulse, (start, w), (jnp.arange(len(directions)), directions, normals))[1]

    directions = ramps.directions.T
    normals = np.random.default_rng(0).standard_normal(
        (len(directions), repeats, len(starts)), np.float32
    )
    gains = np.ones((len(starts), 2)) if gains is None else gains
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        found = run(jax.random.key(0), np.float32(starts), np.float32(gains), directions, normals)
    return [np.moveaxis(np.asarray(w, float), 0, -1) for w in found]


class Difference(NamedTuple):
    """How a replay departs from the readings: in its "path", its "noise" or its "variation"."""

    kind: _Aspect
    words: str  # The difference as a message gives it.


def difference(
    ramps: Ramps, curves: np.ndarray, replay: Replay, read: np.ndarray, spacing: int
) -> Difference | None:
    """Return the first way in which a replay is unlike the readings, if there is one.

    Args:
        ramps: The readings.
        curves: The mean response of each measured device.
        replay: The fitted device's replay.
        read: The standard deviation that each read adds to the replay.
        spacing: The number of readings over which read noise lingers.
    """
    normals = np.random.default_rng(1).standard_normal(replay.noisy.shape, np.float32)
    # Read noise must not excuse a miss, so only as much counts as the readings show at close range.
    close = np.mean([trends.scatter(row[~np.isnan(row)]) ** 2 for row in ramps.readings]) ** 0.5
    reads = read * normals
    close_reads = reads * min(close / (_rms(read, ramps.is_read) or 1), 1)
    from_curves = ramps.readings - curves, replay.noisy - replay.noiseless + close_reads
    mean = replay.noisy.mean(0)
    slack = _SLACK if ramps.devices > 1 else 1
    from_mean = ramps.readings - mean, slack * (replay.noisy - mean) + close_reads
    comparisons: list[tuple[_Aspect, Iterator[str]]] = [
        ("path", _misses(ramps, *from_curves)),
        ("path", _misses_of_one(ramps, *from_curves)),
        ("variation" if ramps.devices > 1 else "path", _misses(ramps, *from_mean)),
        ("noise", _noises(ramps, curves, replay, reads, spacing)),
        ("variation", _variations(ramps, replay.noisy + reads)),
    ]
    for kind, found in comparisons:
        if words := next(found, None):
            return Difference(kind, words)
    return None


def _rms(
    values: np.ndarray, where: np.ndarray, axis: int | tuple[int, ...] = (-2, -1)
) -> np.ndarray:
    """Return the root mean square of the values at `where`."""
    return np.asarray(
        np.sqrt((np.where(where, values, 0) ** 2).sum(axis) / np.maximum(where.sum(axis), 1))
    )


def _range(ramps: Ramps) -> float:
    """Return the range that 98 % of the readings span. All readings together span 2."""
    return float(max(np.ptp(np.nanquantile(ramps.readings, [0.01, 0.99])), 0.25))


def _misses(ramps: Ramps, measured: np.ndarray, simulated: np.ndarray) -> Iterator[str]:
    """Yield each direction whose readings lie further from a mean response than the repeats."""
    for name, direction in DIRECTIONS.items():
        where = ramps.is_read & (ramps.directions == direction)
        miss, most = (_rms(a, where).max() / _range(ramps) for a in (measured, simulated))
        if miss > np.hypot(most, _MISS):
            yield f"misses the readings after {name} pulses by {miss:.0%} of their range"


def _misses_of_one(ramps: Ramps, measured: np.ndarray, simulated: np.ndarray) -> Iterator[str]:
    """Yield the miss of the worst ramp if it is too large. Many good ramps would hide it."""
    miss, most = (_rms(a, ramps.is_read, -1).max() / _range(ramps) for a in (measured, simulated))
    if miss > np.hypot(most, _MISS_OF_ONE):
        yield f"misses one of the ramps by {miss:.0%} of the readings' range"


def _noises(
    ramps: Ramps, curves: np.ndarray, replay: Replay, reads: np.ndarray, spacing: int
) -> Iterator[str]:
    """Yield each way in which the replay is rougher or smoother than the readings.

    Roughness is the size of the residuals' second differences, in which a smooth miss cancels.
    """
    ramp, pulse = np.nonzero(ramps.is_read)
    measured, of_device = (
        (ramps.readings - curves)[ramp, pulse],
        (replay.noisy - replay.noiseless)[:, ramp, pulse],
    )
    with_reads = of_device + reads[:, ramp, pulse]
    for name, direction in DIRECTIONS.items():
        step = _rms(np.diff(curves), ramps.directions[:, 1:] == direction)
        count = np.cumsum(ramps.directions == direction, 1)[ramp, pulse]
        for lag in (spacing, 4 * spacing, 16 * spacing):
            first = np.arange(max(len(ramp) - 2 * lag, 0))
            pulses = count[first + 2 * lag] - count[first]
            is_counted = 2 * pulses >= pulse[first + 2 * lag] - pulse[first]
            is_counted &= ramp[first] == ramp[first + 2 * lag]
            if is_counted.sum() < 4 * lag:
                continue
            data, alone, whole = (
                _bend(a, first[is_counted], lag) for a in (measured, of_device, with_reads)
            )
            least = (_OF_STEP * step) ** 2 * pulses[is_counted].mean()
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
    """Return the root mean square of the second differences over `lag`, from each of `first`."""
    bends = values[..., first] - 2 * values[..., first + lag] + values[..., first + 2 * lag]
    return np.asarray(np.sqrt((bends**2).mean(-1)))


def _variations(ramps: Ramps, repeats: np.ndarray) -> Iterator[str]:
    """Yield each direction in which drawn devices vary much more than the measured ones.

    The measure is the median absolute deviation of the devices' mean readings.
    """
    middle = np.median(repeats, 0)
    for name, direction in DIRECTIONS.items():
        where = ramps.is_read & (ramps.directions == direction)
        counts = np.add.reduceat(where.sum(1), ramps.first_of_device)
        if (counts > 0).sum() < _LEAST_DEVICES:
            continue
        sums = np.where(where, np.r_[ramps.readings[None], repeats] - middle, 0).sum(-1)
        means = np.add.reduceat(sums, ramps.first_of_device, 1)[:, counts > 0] / counts[counts > 0]
        measured, *drawn = scipy.stats.median_abs_deviation(means, 1, scale="normal")
        typical = np.median(drawn)
        if measured < min(drawn) and typical > max(_SPREAD * measured, _MISS * _range(ramps) / 2):
            yield f"varies {_times(typical, measured)} as much between devices under {name} pulses"

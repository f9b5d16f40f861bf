"""The measurement once more, on a fitted device, by the simulator's own sampling and pulses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.fit.pulsed.curves import Curves
from jaxanalog._src.fit.pulsed.families import HIGH, LOW
from jaxanalog._src.fit.pulsed.ramps import Ramps
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.hardware.devices.device import Device, Own
from jaxanalog._src.hardware.devices.sampling import nominal, sample

_REPEATS = 32


class Replay(NamedTuple):
    """Repeats of a measurement, each on newly drawn devices, as `[repeats, ramps, pulses]`.

    Attributes:
        noisy: What a perfect read gives after each pulse, in the unit of `Ramps`.
        calm: The same if each pulse takes its mean step.
    """

    noisy: np.ndarray
    calm: np.ndarray


def replay(device: Device, ramps: Ramps, starts: np.ndarray, frame: tuple[float, float]) -> Replay:
    """Give a device the pulses of some ramps, from the readings at which they start.

    `frame` is the reading that is a weight of 0, and the change that is a weight of 1.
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
    return low + (high - low) * (w - device.w_min) / (device.w_max - device.w_min)


def _pulsed(
    device: Device, ramps: Ramps, starts: np.ndarray, repeats: int, gains: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return the weights with noise and without. `gains[ramps, 2]` multiply both steps."""

    @jax.jit  # A program for one device is of no use later, and goes with this function.
    def run(key: Array, starts: Array, gains: Array, ways: Array, normals: Array) -> list[Array]:
        drawn = sample(device, key, (repeats, ramps.devices))
        own = {name: values[:, ramps.owner] for name, values in drawn.items()}
        own |= {k: own[k] * gains[None, :, i] for i, k in enumerate(["step_up", "step_down"])}
        w = physics.confine(starts[None], own)

        def pulse(carry: tuple[Own, Array], drive: tuple) -> tuple[tuple[Own, Array], list[Array]]:
            (state, calm), (number, way, normal) = carry, drive
            way = jnp.broadcast_to(way, w.shape)
            after = state | physics.pulse(device, own, state, way > 0, normal)
            after = physics.written(prng.fork(prng.seeds(key), number), device, after)
            state = {name: jnp.where(way == 0, state[name], after[name]) for name in state}
            step = jnp.where(way > 0, *physics.mean_steps(device, calm, own))
            calm = jnp.where(way == 0, calm, physics.confine(calm + step, own))
            return (state, calm), [physics.apparent(state), calm]

        start = physics.initial(device, w) | {"w": w}
        return lax.scan(pulse, (start, w), (jnp.arange(len(ways)), ways, normals))[1]

    ways = ramps.ways.T
    normals = np.random.default_rng(0).standard_normal(
        (len(ways), repeats, len(starts)), np.float32
    )
    gains = np.ones((len(starts), 2)) if gains is None else gains
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        found = run(jax.random.key(0), np.float32(starts), np.float32(gains), ways, normals)
    return [np.moveaxis(np.asarray(w, float), 0, -1) for w in found]

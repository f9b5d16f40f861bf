"""The fast engine: one step for many pulses, and exact replay where that step is unsafe.

Each device's mean and variance are carried through the block, and one normal draw ends it.
A device is unsafe if it might touch a bound on the way, or if its step changes so much within a
word that a second-order expansion fails. `docs/architecture.md` gives the equations.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import WORD, count_bits, is_float, pack_flags
from jaxanalog._src.base.jax import loops
from jaxanalog._src.hardware.devices.device import Device, Own
from jaxanalog._src.hardware.devices.physics import bounds, confine, mean_steps, step_noise
from jaxanalog._src.write.pulses.block import Block

_MARGIN = 3.0
"""Standard deviations of cycle noise that must fit between a device's path and its bounds."""
_MAX_BEND = 0.1
"""The largest relative change of the step within one word."""
_MAX_FEEDBACK = 0.01
"""The largest relative variance that cycle noise may add to the step, by way of the weight."""
_MAX_CURVE = 0.02
"""The largest share by which the steps may leave their tangents, within a device's reach."""
_SPARSE = 0.1
"""Below this share of devices with a pulse, replaying them costs less than a step on all."""


class _Estimate(NamedTuple):
    mean: Array
    variance: Array
    unsafe: Array


def shortcut(
    seed: Array, device: Device, own: Own, w: Array, block: Block, touched: Array
) -> tuple[Array, Array]:
    """Apply a block where that is safe and pays. Return the weights, and the devices left out.

    `touched`, like the second result, has a bit for each device.
    """

    def step_all(w: Array) -> tuple[Array, Array]:
        u, d = (count.astype(w.dtype) for count in block.totals())
        if device.shortcut == "constant":
            new, variance, unsafe = _count(device, own, w, u, d)
        else:
            new, variance, unsafe = _expand(device, own, w, block, u, d)
        if device.cycle_noise:
            new += jnp.sqrt(variance) * prng.normal_like(seed, w)
        # After one pulse, clipping is all that a bound does.
        unsafe = (unsafe & (u + d > 1)) | (jnp.isnan(new) & ~jnp.isnan(w))
        return jnp.where(unsafe, w, confine(new, own)), pack_flags(unsafe.ravel())

    is_dense = count_bits(touched).sum() >= int(_SPARSE * w.size)
    return lax.cond(is_dense, step_all, lambda w: (w, touched), w)


def _steps(device: Device, own: Own, w: Array) -> tuple[Array, Array, Array, Array]:
    """Return the mean steps up and down, and their standard deviations."""
    up, down = mean_steps(device, w, own)
    return up, down, step_noise(device, w, own, up, True), step_noise(device, w, own, down, False)


def _may_touch_bound(highest: Array, lowest: Array, variance: Array, own: Own) -> Array:
    low, high = bounds(own)
    room = jnp.minimum(high - highest, lowest - low)
    return (room < 0) | (room * room < _MARGIN**2 * variance)


def _reach(w: Array, rise: Array, fall: Array) -> tuple[Array, Array]:
    """Return the highest and the lowest weight on any path. An inverted device swaps the signs."""
    highest = w + jnp.maximum(rise, 0) + jnp.maximum(fall, 0)
    return highest, w + jnp.minimum(rise, 0) + jnp.minimum(fall, 0)


def _count(device: Device, own: Own, w: Array, u: Array, d: Array) -> _Estimate:
    """Add up constant steps, which is exact between the bounds."""
    up, down, up_noise, down_noise = _steps(device, own, w)
    variance = u * up_noise**2 + d * down_noise**2
    unsafe = _may_touch_bound(*_reach(w, u * up, d * down), variance, own)
    return _Estimate(w + (u * up + d * down), variance, unsafe)


def _expand(
    device: Device, given: Own, w: Array, block: Block, ups: Array, downs: Array
) -> _Estimate:
    """Take one second-order step for each word, with its pulses in their true order.

    `ups` and `downs` are the whole block's pulses. The mean and the variance travel as one complex
    array, since on a CPU each array that comes out of a trip is worked out on its own. An unsafe
    device gets an infinite variance.
    """

    def step(word: Array, state: Array) -> Array:
        mean, variance = state.real, state.imag
        # Or XLA would store each function of the parameters as an array, before the loop.
        own = {
            name: jnp.where(jnp.isnan(mean), mean, a) if is_float(a) else a
            for name, a in given.items()
        }
        steps = functools.partial(_steps, device, own)
        masks = block.masks(word)
        u, d = (count_bits(mask).astype(w.dtype) for mask in masks)
        (up, down, _, _), slopes = jax.jvp(steps, (mean,), (jnp.ones_like(mean),))
        up_slope, down_slope, up_noise_slope, down_noise_slope = slopes
        # The share of the word's pulses that precedes a pulse, on average.
        half = 0.5 - 0.5 / jnp.maximum(u + d, 1)
        drift, slope = u * up + d * down, u * up_slope + d * down_slope
        risky = 2 * half * (u * jnp.abs(up_slope) + d * jnp.abs(down_slope)) > _MAX_BEND
        if device.cycle_noise:
            _, _, up_noise, down_noise = steps(mean + half * drift)
            added = (u * up_noise**2 + d * down_noise**2) * (1 + half * slope) ** 2
            variance = variance * (1 + slope + half * slope**2) ** 2 + added
            risky |= ups * up_noise_slope**2 + downs * down_noise_slope**2 > _MAX_FEEDBACK
        highest, lowest = _reach(mean, u * up, d * down)
        risky |= _may_touch_bound(highest, lowest, variance, own)
        if device.shortcut == "smooth":
            spread = _MARGIN * jnp.sqrt(variance)
            for end in (highest + spread, lowest - spread):
                far_up, far_down = mean_steps(device, end, own)
                miss = u * jnp.abs(far_up - up - up_slope * (end - mean))
                miss += d * jnp.abs(far_down - down - down_slope * (end - mean))
                risky |= miss > _MAX_CURVE * (highest - lowest)
        # Each pulse changes the step of every later one.
        up_first = _ordered_pairs(*masks).astype(w.dtype)
        bend = up * (u * (u - 1) / 2 * up_slope + up_first * down_slope)
        bend += down * (d * (d - 1) / 2 * down_slope + (u * d - up_first) * up_slope)
        risky &= (u + d > 0) & (ups + downs > 1)
        return lax.complex(mean + (drift + bend), jnp.where(risky, jnp.inf, variance))

    end = loops.fori_loop(0, len(block.x_fires), step, lax.complex(w, jnp.zeros_like(w)))
    return _Estimate(end.real, end.imag, ~jnp.isfinite(end.imag))


def _ordered_pairs(first: Array, second: Array) -> Array:
    """Count the pairs of a bit of `first` below a bit of `second`."""
    pairs = [
        count_bits(first << WORD - 8 * byte) * count_bits(second & np.uint32(0xFF << 8 * byte))
        for byte in (1, 2, 3)
    ]
    for gap in (1, 2, 3, 4):  # Within a byte, the pairs so far apart and those 8 - gap apart.
        low = np.uint32(((1 << gap) - 1) * 0x01010101)
        near, far = first << gap & second & ~low, first & second >> 8 - gap & low
        pairs.append(count_bits(near | far if gap < 4 else near))
    return functools.reduce(jnp.add, pairs)

"""The fast engine: one step for many pulses, and exact replay where that step is unsafe.

Each device's mean `m` and variance `v` are carried through a block, and one normal draw ends it:
`clip(m + sqrt(v) z)`. For a constant step that is a sum. Otherwise each word takes one step:

    h = max(u + d - 1, 0) / max(2 (u + d), 1)
    A = u au + d ad
    v <- v (1 + A + h A^2)^2 + (u gu^2 + d gd^2) (1 + h A)^2
    m <- m + u fu + d fd + fu (u (u - 1) / 2 au + P ad) + fd (d (d - 1) / 2 ad + (u d - P) au)

`u` and `d` count the word's up and down pulses, and `P` the pairs with the up pulse first. `fu` and
`fd` are the signed steps at `m`, `au` and `ad` their slopes, and `gu` and `gd` their cycle noise at
`m + h (u fu + d fd)`. A device is unsafe if it might touch a bound on the way, or if it passes one
of the limits below, beyond which this second-order expansion fails.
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
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays
from jaxanalog._src.hardware.devices.physics import bounds, confine, mean_steps, step_noise
from jaxanalog._src.write.pulses.trains import Block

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
    """Each device's weight after a block, and whether it must be replayed instead."""

    mean: Array
    variance: Array
    unsafe: Array


def shortcut(
    seed: Array, device: Device, fixed: DeviceArrays, w: Array, block: Block, touched: Array
) -> tuple[Array, Array]:
    """Apply a block where that is safe and pays. Return the weights, and the devices left out.

    `touched` has a bit for each device, set if it gets a pulse. The second result has a bit for
    each device too, set if its pulses must still be replayed.
    """

    def step_all(w: Array) -> tuple[Array, Array]:
        u, d = (count.astype(w.dtype) for count in block.totals())
        if device.shortcut == "constant":
            new, variance, unsafe = _sum_steps(device, fixed, w, u, d)
        else:
            new, variance, unsafe = _second_order_steps(device, fixed, w, block, u, d)
        if device.cycle_noise:
            new += jnp.sqrt(variance) * prng.normal_like(seed, w)
        # After one pulse, clipping is all that a bound does.
        unsafe = (unsafe & (u + d > 1)) | (jnp.isnan(new) & ~jnp.isnan(w))
        return jnp.where(unsafe, w, confine(new, fixed)), pack_flags(unsafe.ravel())

    is_dense = count_bits(touched).sum() >= int(_SPARSE * w.size)
    w, to_replay = lax.cond(is_dense, step_all, lambda w: (w, touched), w)
    return w, to_replay


def _steps(device: Device, fixed: DeviceArrays, w: Array) -> tuple[Array, Array, Array, Array]:
    """Return the mean steps up and down, and their standard deviations."""
    up, down = mean_steps(device, w, fixed)
    return (
        up,
        down,
        step_noise(device, w, fixed, up, True),
        step_noise(device, w, fixed, down, False),
    )


def _may_touch_bound(highest: Array, lowest: Array, variance: Array, fixed: DeviceArrays) -> Array:
    """Return which devices could reach a bound from the extremes of their path, with noise."""
    low, high = bounds(fixed)
    distance = jnp.minimum(high - highest, lowest - low)
    return (distance < 0) | (distance * distance < _MARGIN**2 * variance)


def _reach(w: Array, rise: Array, fall: Array) -> tuple[Array, Array]:
    """Return the highest and the lowest weight on any path. An inverted device swaps the signs."""
    highest = w + jnp.maximum(rise, 0) + jnp.maximum(fall, 0)
    return highest, w + jnp.minimum(rise, 0) + jnp.minimum(fall, 0)


def _sum_steps(device: Device, fixed: DeviceArrays, w: Array, u: Array, d: Array) -> _Estimate:
    """Add up constant steps, which is exact between the bounds."""
    up, down, up_noise, down_noise = _steps(device, fixed, w)
    variance = u * up_noise**2 + d * down_noise**2
    unsafe = _may_touch_bound(*_reach(w, u * up, d * down), variance, fixed)
    return _Estimate(w + (u * up + d * down), variance, unsafe)


def _second_order_steps(
    device: Device, parameters: DeviceArrays, w: Array, block: Block, ups: Array, downs: Array
) -> _Estimate:
    """Take one second-order step for each word, with its pulses in their true order.

    `ups` and `downs` are the whole block's pulses. The mean and the variance travel as one complex
    array, since on a CPU each array that comes out of a trip is worked out on its own. An unsafe
    device gets an infinite variance.
    """

    def step(word: Array, state: Array) -> Array:
        mean, variance = state.real, state.imag
        # Making the parameters depend on the loop's state stops XLA from storing each function of
        # them as an array, before the loop.
        fixed = {
            name: jnp.where(jnp.isnan(mean), mean, a) if is_float(a) else a
            for name, a in parameters.items()
        }
        steps = functools.partial(_steps, device, fixed)
        masks = block.masks(word)
        u, d = (count_bits(mask).astype(w.dtype) for mask in masks)
        (up, down, _, _), slopes = jax.jvp(steps, (mean,), (jnp.ones_like(mean),))
        up_slope, down_slope, up_noise_slope, down_noise_slope = slopes
        # The share of the word's pulses that precedes a pulse, on average.
        half = 0.5 - 0.5 / jnp.maximum(u + d, 1)
        change, slope = u * up + d * down, u * up_slope + d * down_slope
        unsafe = 2 * half * (u * jnp.abs(up_slope) + d * jnp.abs(down_slope)) > _MAX_BEND
        if device.cycle_noise:
            _, _, up_noise, down_noise = steps(mean + half * change)
            added = (u * up_noise**2 + d * down_noise**2) * (1 + half * slope) ** 2
            variance = variance * (1 + slope + half * slope**2) ** 2 + added
            unsafe |= ups * up_noise_slope**2 + downs * down_noise_slope**2 > _MAX_FEEDBACK
        highest, lowest = _reach(mean, u * up, d * down)
        unsafe |= _may_touch_bound(highest, lowest, variance, fixed)
        if device.shortcut == "smooth":
            spread = _MARGIN * jnp.sqrt(variance)
            for end in (highest + spread, lowest - spread):
                far_up, far_down = mean_steps(device, end, fixed)
                miss = u * jnp.abs(far_up - up - up_slope * (end - mean))
                miss += d * jnp.abs(far_down - down - down_slope * (end - mean))
                unsafe |= miss > _MAX_CURVE * (highest - lowest)
        # Each pulse changes the step of every later one.
        up_first = _ordered_pairs(*masks).astype(w.dtype)
        bend = up * (u * (u - 1) / 2 * up_slope + up_first * down_slope)
        bend += down * (d * (d - 1) / 2 * down_slope + (u * d - up_first) * up_slope)
        unsafe &= (u + d > 0) & (ups + downs > 1)
        return lax.complex(mean + (change + bend), jnp.where(unsafe, jnp.inf, variance))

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

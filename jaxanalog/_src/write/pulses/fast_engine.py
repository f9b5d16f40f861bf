"""The fast engine's shortcut: one step for all the pulses that a device gets in a few words.

The step gives the mean `m` and the variance `v` of the weight, and one normal draw ends it:
`clip(m + sqrt(v) z)`. For a constant step they are sums. Otherwise they are of second order:

    h = max(u + d - 1, 0) / max(2 (u + d), 1)
    A = u au + d ad
    v = (u gu^2 + d gd^2) (1 + h A)^2
    m = w + u fu + d fd + fu (u (u - 1) / 2 au + P ad) + fd (d (d - 1) / 2 ad + (u d - P) au)

`u` and `d` count the up and down pulses, and `P` the pairs with the up pulse first. `fu` and
`fd` are the signed steps at `w`, `au` and `ad` their slopes, and `gu` and `gd` their cycle noise at
`w + h (u fu + d fd)`. A device is unsafe if it might touch a bound on the way, or if it passes one
of the limits below, beyond which this expansion fails. Its pulses are left to exact replay.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.base.arrays import WORD, count_bits
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays
from jaxanalog._src.hardware.devices.physics import bounds, confine, mean_steps, step_noise
from jaxanalog._src.write.pulses.words import Word

MOST_WORDS = 7
"""The most words in one step. Their counts fit in a byte."""
_MARGIN = 3.0
"""Standard deviations of cycle noise that must fit between a device's path and its bounds."""
_MAX_BEND = 0.1
"""The largest relative change of the step within one step."""
_MAX_FEEDBACK = 0.01
"""The largest relative variance that cycle noise may add to the step, by way of the weight."""
_MAX_CURVE = 0.02
"""The largest share by which the steps may leave their tangents, within a device's reach."""


class _Estimate(NamedTuple):
    """Each device's weight after a step, and whether it must be replayed instead."""

    mean: Array
    variance: Array
    unsafe: Array


def tallied(tally: Array, word: Word, is_ordered: bool) -> Array:
    """Add a word to each device's tally: a byte for `u`, one for `d`, and if asked two for `P`.

    One array holds all three, since on a CPU each result of a loop is worked out on its own.
    """
    u, d = word.counts
    up_first = (tally & 0xFF) * d + _ordered_pairs(*word.by_direction) if is_ordered else 0
    return tally + (u + (d << 8) + (up_first << 16))


def counts_in(tally: Array) -> tuple[Array, Array]:
    """Return the up pulses and the down pulses in a tally."""
    return tally & 0xFF, tally >> 8 & 0xFF


def shortcut(device: Device, fixed: DeviceArrays, w: Array, tally: Array, normal: Array) -> Array:
    """Return the weights after the tallied pulses, or NaN where they must be replayed."""
    u, d = (count.astype(w.dtype) for count in counts_in(tally))
    if device.shortcut == "constant":
        new, variance, unsafe = _sum_steps(device, fixed, w, u, d)
    else:
        up_first = (tally >> 16).astype(w.dtype)
        new, variance, unsafe = _second_order_step(device, fixed, w, u, d, up_first)
    if device.cycle_noise:
        new += jnp.sqrt(variance) * normal
    # After one pulse, clipping is all that a bound does.
    new = jnp.where(unsafe & (u + d > 1), jnp.nan, confine(new, fixed))
    return jnp.where(u + d > 0, new, w)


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


def _second_order_step(
    device: Device, fixed: DeviceArrays, w: Array, u: Array, d: Array, up_first: Array
) -> _Estimate:
    """Take one step of second order, with the pulses in their true order."""
    steps = functools.partial(_steps, device, fixed)
    (up, down, _, _), slopes = jax.jvp(steps, (w,), (jnp.ones_like(w),))
    up_slope, down_slope, up_noise_slope, down_noise_slope = slopes
    # The share of the pulses that precedes a pulse, on average.
    half = 0.5 - 0.5 / jnp.maximum(u + d, 1)
    change, slope, variance = u * up + d * down, u * up_slope + d * down_slope, jnp.zeros_like(w)
    unsafe = 2 * half * (u * jnp.abs(up_slope) + d * jnp.abs(down_slope)) > _MAX_BEND
    if device.cycle_noise:
        _, _, up_noise, down_noise = steps(w + half * change)
        variance = (u * up_noise**2 + d * down_noise**2) * (1 + half * slope) ** 2
        unsafe |= u * up_noise_slope**2 + d * down_noise_slope**2 > _MAX_FEEDBACK
    highest, lowest = _reach(w, u * up, d * down)
    unsafe |= _may_touch_bound(highest, lowest, variance, fixed)
    if device.shortcut == "smooth":
        spread = _MARGIN * jnp.sqrt(variance)
        for end in (highest + spread, lowest - spread):
            far_up, far_down = mean_steps(device, end, fixed)
            miss = u * jnp.abs(far_up - up - up_slope * (end - w))
            miss += d * jnp.abs(far_down - down - down_slope * (end - w))
            unsafe |= miss > _MAX_CURVE * (highest - lowest)
    # Each pulse changes the step of every later one.
    bend = up * (u * (u - 1) / 2 * up_slope + up_first * down_slope)
    bend += down * (d * (d - 1) / 2 * down_slope + (u * d - up_first) * up_slope)
    return _Estimate(w + (change + bend), variance, unsafe)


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

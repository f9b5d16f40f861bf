"""Planning trains: their lengths, their lines' firing probabilities, and their coincidences.

Where all of a device's pulses go one way, only their number matters, and it is counted here. That
holds for a line's write and for one row. `trains` draws the slots of a whole stochastic batch.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import abs_max
from jaxanalog._src.base.jax import loops
from jaxanalog._src.base.quantization import level
from jaxanalog._src.read.line_reads import INPUTS, across
from jaxanalog._src.write.pulses.drives import Batch, LineWrite
from jaxanalog._src.write.pulses.pulse_config import MAX_LENGTH, Pulses

_SHORT = 64
"""Up to so many slots, an accelerator draws a whole train, and does not ask where it ends."""


class Plan(NamedTuple):
    """The plan of each train.

    Attributes:
        length: The number of slots.
        x_gain: The firing probability of an input line whose value is 1.
        d_gain: The firing probability of an output line whose error is 1.
    """

    length: Array
    x_gain: Array
    d_gain: Array


def plan(x_max: Array, d_max: Array, rate: Array, pulses: Pulses) -> Plan:
    """Plan trains with `rate |x_i d_j|` expected coincidences, from their rows' largest values."""
    rate = jnp.float32(rate)
    needed = rate * x_max * (pulses.error_weight * d_max)  # At the train's busiest device.
    granted = jnp.minimum(needed, pulses.max_length)
    length = jnp.ceil(granted) if pulses.length_management else jnp.float32(pulses.max_length)
    share: Array | float = 1.0
    if pulses.grow_length:  # The trains then carry the rate, rounded up to whole slots.
        grown = jnp.minimum(jnp.ceil(rate), MAX_LENGTH)
        share = jnp.where(rate > length, jnp.maximum(grown / rate, 1), 1)
        length, rate = jnp.maximum(length, grown), rate * share
    if pulses.update_management:
        # The largest input fires with probability `top`. When a train is too short for its row,
        # the errors saturate and the inputs do not.
        top = jnp.sqrt(share * granted / length)
        x_gain, d_gain = top / x_max, rate * x_max / (length * top)
    else:
        x_gain = d_gain = jnp.broadcast_to(jnp.sqrt(rate / length), needed.shape)
    length, x_gain, d_gain = (jnp.where(needed > 0, a, 0) for a in (length, x_gain, d_gain))
    return Plan(length.astype(jnp.int32), x_gain, d_gain)


def firing_chances(
    seed: Array, values: Array, gain: Array, resolution: float | None, pulses: Pulses
) -> Array:
    """Return the lines' firing probabilities, rounded to a resolution, with their signs."""
    chance = jnp.where(values == 0, 0, jnp.abs(values) * gain)
    if resolution:
        draw = prng.uniform_like(seed, chance) if pulses.rounding == "stochastic" else None
        chance = level(chance / resolution, draw) * resolution
    return jnp.sign(values) * jnp.minimum(chance, 1)


def _deterministic_count(x_chance: Array, d_chance: Array, length: Array, pulses: Pulses) -> Array:
    """Return the signed number of coincidences under a deterministic scheme."""
    slots = length.astype(jnp.float32)
    if pulses.scheme == "implicit":
        return jnp.round(d_chance * slots * x_chance).astype(jnp.int32)
    product = jnp.round(x_chance * slots) * jnp.round(d_chance * slots)
    # Whole numbers decide the ties, which a division by way of a reciprocal could miss.
    nearest = jnp.round(product / jnp.maximum(slots, 1))
    excess = 2 * (product - nearest * slots)
    is_odd_tie = (jnp.abs(excess) == slots) & (nearest % 2 == 1)
    return (nearest + jnp.where(is_odd_tie, jnp.sign(excess), 0)).astype(jnp.int32)


def line_counts(write: LineWrite, step: float) -> Array:
    """Return each device's signed number of pulses from a line's write, for a nominal `step`."""
    pulses, values = write.pulses, jnp.float32(write.values)
    peak = jnp.expand_dims(abs_max(values, across(write.axis)), across(write.axis))
    one = jnp.ones_like(peak)
    x, x_max, d, d_max = (
        (one, one, values, peak) if write.axis == INPUTS else (values, peak, one, one)
    )
    length, x_gain, d_gain = plan(x_max, d_max, jnp.float32(write.rate / step), pulses)
    p = firing_chances(prng.fork(write.seed, 0), x, x_gain, pulses.input_resolution, pulses)
    q = firing_chances(prng.fork(write.seed, 1), d, d_gain, pulses.error_resolution, pulses)
    if pulses.scheme != "stochastic":
        return _deterministic_count(p, q, length, pulses)

    line, device = (p, q) if write.axis == INPUTS else (q, p)

    def fired(side: int, chance: Array, slots: Array) -> Array:
        """Return in how many of its slots each element fires."""

        def pair(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            first, count = carry
            draws = prng.uniform_pair(write.seed, places, first + side, prng.QUICK)
            for i, draw in enumerate(draws):
                count += (draw < jnp.abs(chance)) & (first + i < slots)
            return first + 2, count

        places, start = prng.counters(chance.shape), (jnp.int32(0), jnp.zeros_like(chance, "int32"))
        if pulses._longest <= 2:
            return pair(start)[1]
        end = slots.max()
        if pulses._longest <= _SHORT:
            end = jnp.where(loops.on_cpu(), end, pulses.max_length)
        return loops.while_loop(lambda carry: carry[0] < end, pair, start)[1]

    # A device can take a step only in the slots in which its line fires.
    count = fired(1, device, fired(0, line, length))
    return jnp.where(values < 0, -count, count)


def row_counts(batch: Batch, step: float) -> Array:
    """Return each device's signed number of pulses from one row, under a deterministic scheme."""
    pulses = batch.pulses
    length, x_gain, d_gain = plan(batch.x_max, batch.d_max, batch.rate / step, pulses)
    x_seed, d_seed = (prng.fork(batch.seed, side) for side in (0, 1))
    p = firing_chances(x_seed, batch.x[..., 0, :], x_gain, pulses.input_resolution, pulses)
    q = firing_chances(d_seed, batch.d[..., 0, :], d_gain, pulses.error_resolution, pulses)
    count = _deterministic_count(p[..., None], q[..., None, :], length[..., None], pulses)
    return -count.transpose(0, 3, 1, 2, 4)

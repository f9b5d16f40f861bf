"""The length of each train, and the probabilities with which its lines fire."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import prng
from jaxanalog._src.base.quantization import level
from jaxanalog._src.write.pulses.pulse_config import MAX_LENGTH, Pulses


class Plan(NamedTuple):
    """For each train: its slots, and the firing probability for an input or an error of 1."""

    length: Array
    x_gain: Array
    d_gain: Array


def plan(x_max: Array, d_max: Array, rate: Array, pulses: Pulses) -> Plan:
    """Plan trains with `rate |x_i d_j|` expected coincidences, from each one's largest values."""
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


def chances(seed: Array, values: Array, gain: Array, step: float | None, pulses: Pulses) -> Array:
    """Return the lines' firing probabilities, rounded to a step, with their values' signs."""
    chance = jnp.where(values == 0, 0, jnp.abs(values) * gain)
    if step:
        draw = prng.uniform_like(seed, chance) if pulses.rounding == "stochastic" else None
        chance = level(chance / step, draw) * step
    return jnp.sign(values) * jnp.minimum(chance, 1)


def fixed_count(x_chance: Array, d_chance: Array, length: Array, pulses: Pulses) -> Array:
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

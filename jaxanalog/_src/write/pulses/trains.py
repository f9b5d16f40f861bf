"""From a batch of inputs and errors to the slots in which each line fires.

On each tile the rows' trains lie end to end, so a slot has one number for the whole batch,
and the cost follows the slots really used. Arrays start with the tile axes
`[input tiles, groups, output tiles]`, of which the inputs and the errors each share one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import WORD, owners, pack_bits
from jaxanalog._src.write.pulses.drives import Batch
from jaxanalog._src.write.pulses.pulse_config import MAX_LENGTH
from jaxanalog._src.write.pulses.train_plan import chances, plan


class Slots(NamedTuple):
    """Some words' worth of every tile's slots: the row of each, and whether the tile has it.

    Each field is `[*tiles, words, 32]`.
    """

    row: Array
    exists: Array


class Lines(NamedTuple):
    """The input lines or the output lines of every tile.

    In a slot of row `r`, line `i` fires with probability `min(|values[r, i]| gain[r], 1)`.
    """

    seed: Array
    values: Array
    gain: Array

    def fires(self, slots: Slots, count: Array) -> Array:
        """Draw each line's slots, `[*tiles, words, lines]`. Each count gives new draws."""
        gain = jnp.where(slots.exists, pick(self.gain[..., None], slots.row)[..., 0], 0)
        # One run of the generator serves slots b and b + 16 of a word.
        pairs = prng.counters((*gain.shape[:-1], WORD // 2, self.values.shape[-1]))
        low, high = (
            jnp.uint32(draw < jnp.abs(pick(self.values, row)) * factor[..., None])
            for draw, row, factor in zip(
                prng.uniform_pair(self.seed, pairs, count),
                jnp.split(slots.row, 2, axis=-1),
                jnp.split(gain, 2, axis=-1),
                strict=True,
            )
        )
        return pack_bits(low | high << WORD // 2, axis=4)

    def negative(self, slots: Slots) -> Array:
        """Return the slots in which each line's value is negative, `[*tiles, words, lines]`."""
        return pack_bits(pick(self.values, slots.row) < 0, axis=4)


def pick(table: Array, index: Array) -> Array:
    """Look up `index[*tiles, words, slots]` in each tile's `table[*tiles, entries, lines]`."""
    found = jnp.take_along_axis(table, lax.collapse(index, 3)[..., None], axis=3, mode="clip")
    return found.reshape(*index.shape, table.shape[-1])


class Trains(NamedTuple):
    """The pulse trains of one batch. `ends[..., r]` counts the slots of rows 0 to `r`."""

    inputs: Lines
    outputs: Lines
    ends: Array

    def slots(self, part: Array, words: int) -> Slots:
        """Return one of the consecutive parts of `words` words into which the slots are cut."""
        size = words * WORD
        ends = lax.collapse(self.ends, 0, -1)
        row = jax.vmap(lambda ends: owners(ends, part * size, size))(ends)
        row = row.reshape(*self.ends.shape[:-1], words, WORD)
        return Slots(row, row < self.ends.shape[-1])

    def parts(self, words: int) -> Array:
        """Return the number of such parts that the busiest tile needs."""
        return -(-self.ends[..., -1].max() // (words * WORD))


def make_trains(batch: Batch, step: float) -> Trains:
    """Plan the trains of a batch, for devices of a nominal step."""
    pulses = batch.pulses
    longest = MAX_LENGTH if pulses.grow_length else pulses.max_length
    if batch.rows * longest > np.iinfo(np.int32).max // 2:
        raise ValueError(
            f"trains can have {longest} slots and the batch has {batch.rows} rows, which is over"
            " 2**30 pulse slots; use shorter trains or a smaller batch"
        )
    length, x_gain, d_gain = plan(batch.x_max, batch.d_max, batch.rate / step, pulses)

    def lines(side: int, values: Array, gain: Array, resolution: float | None) -> Lines:
        values = jnp.float32(values)
        if resolution:
            seed = prng.stream(batch.seed, 2 + side)
            values = chances(seed, values, gain[..., None], resolution, pulses)
            gain = jnp.ones_like(gain)
        return Lines(prng.stream(batch.seed, side), values, gain)

    return Trains(
        lines(0, batch.x, x_gain, pulses.input_resolution),
        lines(1, batch.d, d_gain, pulses.error_resolution),
        jnp.cumsum(length, axis=-1, dtype=jnp.int32),
    )

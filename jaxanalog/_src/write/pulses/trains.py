"""The stochastic trains of a batch, and two ways to draw the same `Block` of them.

On each tile the rows' trains lie end to end, so a slot has one number for the whole batch, and the
cost follows the slots that are used. `*tiles` stands for the axes `[input tiles, groups, output
tiles]`, of which the inputs and the errors each share one.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import WORD, divided, owners, pack_bits
from jaxanalog._src.base.jax.native_loops import entry, first_where, repeat, with_entry
from jaxanalog._src.write.pulses.drives import Batch
from jaxanalog._src.write.pulses.train_plan import firing_chances, plan
from jaxanalog._src.write.pulses.words import Block, Fires

_HALF = WORD // 2


class Lines(NamedTuple):
    """The input lines or the output lines of every tile.

    In a slot of row `r`, line `i` fires with probability `min(|values[r, i]| gain[r], 1)`.

    Attributes:
        seed: The source of the lines' draws.
        values: The inputs or the errors, `[*tiles, rows, lines]`.
        gain: The firing probability for a value of 1, `[*tiles, rows]`.
    """

    seed: Array
    values: Array
    gain: Array

    @property
    def size(self) -> int:
        """The number of lines on a tile."""
        return self.values.shape[4]

    def _fires(self, line: Array, pair: Array, chances: tuple[Array, Array]) -> Array:
        """Return two bits for each line: whether it fires in slots `2 pair` and `2 pair + 1`."""
        draws = prng.uniform_pair(self.seed, line, pair, prng.QUICK)
        even, odd = (jnp.uint32(u < jnp.abs(p)) for u, p in zip(draws, chances, strict=True))
        return jnp.bitwise_or(even, odd << 1)

    def in_words(self, first: Array, rows: Array) -> Fires:
        """Draw the words from `first` on, for slots whose rows are `rows[*tiles, slots]`."""
        values, gain = (
            jnp.take_along_axis(a, rows[..., None], axis=3, mode="fill", fill_value=0)
            for a in (self.values, self.gain[..., None])
        )
        tiles, words = math.prod(rows.shape[:3]), rows.shape[3] // WORD
        chances = (values * gain).reshape(tiles, words, WORD, self.size).swapaxes(0, 1)
        pair = jnp.uint32(first * (WORD // 2)) + prng.counters((words, 1, WORD // 2, 1))
        line = prng.counters((1, tiles, 1, self.size))
        bits = self._fires(line, pair, (chances[:, :, 0::2], chances[:, :, 1::2]))
        slots = (bits << 2 * pair % WORD).sum(2, dtype=jnp.uint32)
        return Fires(slots, pack_bits(chances < 0, axis=2))

    def in_word(self, tile: Array, number: Array, rows: Array, slots: Array) -> Fires:
        """Draw the first so many slots of one tile's word, whose rows are `rows[32]`."""
        table, count, rest, stride = jnp.int32(0), self.gain.shape[3], tile, 1
        for axis in (2, 1, 0):
            rest, index = divided(rest, self.gain.shape[axis])
            table += index * stride * (self.values.shape[axis] > 1)
            stride *= self.values.shape[axis]
        line = jnp.uint32(tile * self.size) + lax.iota(jnp.uint32, self.size)

        def chances(slot: Array) -> Array:
            row = entry(rows, slot)
            gain = jnp.where(slot < slots, entry(self.gain.ravel(), tile * count + row), 0)
            values, index = lax.collapse(self.values, 0, 4), jnp.uint32(table * count + row)
            return jnp.multiply(lax.dynamic_index_in_dim(values, index, keepdims=False), gain)

        def pair(i: Array, bits: Array) -> Array:
            """Note the fires in the lower half and the signs in the upper, in one pass."""
            even, odd = chances(2 * i), chances(2 * i + 1)
            new = self._fires(line, WORD // 2 * number + i, (even, odd))
            new |= (jnp.uint32(even < 0) | jnp.uint32(odd < 0) << 1) << _HALF
            return jnp.bitwise_or(bits, new << jnp.uint32(2 * i & _HALF - 1))

        def half(i: Array, fires: Fires) -> Fires:
            end, none = jnp.minimum(slots + 1, _HALF * (i + 1)) >> 1, jnp.zeros_like(line)
            bits, shift = lax.fori_loop(i * (_HALF // 2), end, pair, none), jnp.uint32(_HALF * i)
            low, high = bits & 2**_HALF - 1, bits >> _HALF
            return Fires(fires.slots | low << shift, fires.negative | high << shift)

        return repeat(1 + (slots > _HALF), half, Fires(jnp.zeros_like(line), jnp.zeros_like(line)))


class Trains(NamedTuple):
    """The pulse trains of one batch. `ends[*tiles, r]` counts the slots of rows 0 to `r`."""

    inputs: Lines
    outputs: Lines
    ends: Array

    @property
    def slots(self) -> Array:
        """The number of slots on each tile, `[tiles]`."""
        return self.ends[..., -1].ravel()

    def block(self, first: Array, words: int) -> Block:
        """Draw so many words of all tiles at once, from the word `first` on."""
        ends = lax.collapse(self.ends, 0, 3)
        rows = jax.vmap(lambda ends: owners(ends, first * WORD, words * WORD))(ends)
        rows = rows.reshape(*self.ends.shape[:3], -1)
        return Block(self.inputs.in_words(first, rows), self.outputs.in_words(first, rows))

    def word_of_tile(self, tile: Array, number: Array, row: Array) -> tuple[Fires, Fires, Array]:
        """Draw one word of one tile slot by slot, which suits a native loop on a CPU.

        No row before `row` has slots in the word. Return the inputs' trains, the outputs', and the
        row to start from for the next word.
        """
        count, ends = self.ends.shape[3], self.ends.ravel()

        def find(slot: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            def has_slot(row: Array) -> Array:
                return entry(ends, tile * count + row) > WORD * number + slot

            row = first_where(has_slot, carry[1], count)
            return with_entry(carry[0], slot, row), row

        slots = jnp.minimum(entry(ends, (tile + 1) * count - 1) - WORD * number, WORD)
        rows, row = repeat(slots, find, (jnp.full(WORD, row), row))
        x, d = (lines.in_word(tile, number, rows, slots) for lines in (self.inputs, self.outputs))
        return x, d, row


def most_words(batch: Batch) -> int:
    """Return the words that a batch fills if all its trains are as long as they can be."""
    longest = batch.pulses._longest
    if batch.rows * longest > np.iinfo(np.int32).max // 2:
        raise ValueError(
            f"trains can have {longest} slots and the batch has {batch.rows} rows, which is over"
            " 2**30 pulse slots; use shorter trains or a smaller batch"
        )
    return -(-batch.rows * longest // WORD)


def make_trains(batch: Batch, step: float) -> Trains:
    """Plan the trains of a batch, for devices of a nominal `step`."""
    pulses = batch.pulses
    length, x_gain, d_gain = plan(batch.x_max, batch.d_max, batch.rate / step, pulses)

    def lines(side: int, values: Array, gain: Array, resolution: float | None) -> Lines:
        values = jnp.float32(values)
        if resolution:
            seed = prng.stream(batch.seed, 2 + side)
            values = firing_chances(seed, values, gain[..., None], resolution, pulses)
            gain = jnp.ones_like(gain)
        return Lines(prng.stream(batch.seed, side), values, gain)

    return Trains(
        lines(0, batch.x, x_gain, pulses.input_resolution),
        lines(1, batch.d, d_gain, pulses.error_resolution),
        jnp.cumsum(length, axis=-1, dtype=jnp.int32),
    )

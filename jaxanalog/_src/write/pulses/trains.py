"""The stochastic trains of a batch, drawn a block of slots at a time.

On each tile the rows' trains lie end to end, so a slot has one number for the whole batch, and the
cost follows the slots that are used. A word is a `uint32` with a bit for each of 32 slots, and a
block is up to 8 words. `*tiles` stands for the axes `[input tiles, groups, output tiles]`, of which
the inputs and the errors each share one.

`walk` is the entry: it plans the `Trains`, draws each `Block` of them, and hands it to the engine.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import WORD, SetBits, count_bits, owners, pack_bits
from jaxanalog._src.base.jax import loops
from jaxanalog._src.hardware.devices.device import DeviceArrays
from jaxanalog._src.write.pulses.drives import Batch, Gate, route
from jaxanalog._src.write.pulses.pulse_config import MAX_LENGTH
from jaxanalog._src.write.pulses.train_plan import firing_chances, plan

_MAX_BLOCK_WORDS = 8
_MAX_WINDOW_WORDS = 256


class Slots(NamedTuple):
    """Some consecutive words of every tile's slots.

    Attributes:
        row: The row whose train each slot belongs to, `[*tiles, words, 32]`.
        exists: Whether the tile's trains reach that far, `[*tiles, words, 32]`.
    """

    row: Array
    exists: Array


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

    def fires(self, slots: Slots, count: Array) -> Array:
        """Draw the slots in which each line fires, `[*tiles, words, lines]`, anew for a count."""
        gain = jnp.where(slots.exists, _look_up(self.gain[..., None], slots.row)[..., 0], 0)
        # One run of the generator serves slots b and b + 16 of a word.
        pairs = prng.counters((*gain.shape[:-1], WORD // 2, self.values.shape[-1]))
        low, high = (
            jnp.uint32(draw < jnp.abs(_look_up(self.values, row)) * factor[..., None])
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
        return pack_bits(_look_up(self.values, slots.row) < 0, axis=4)


def _look_up(table: Array, index: Array) -> Array:
    """Look up `index[*tiles, words, slots]` in each tile's `table[*tiles, entries, lines]`."""
    found = jnp.take_along_axis(table, lax.collapse(index, 3)[..., None], axis=3, mode="clip")
    return found.reshape(*index.shape, table.shape[-1])


class Trains(NamedTuple):
    """The pulse trains of one batch. `ends[*tiles, r]` counts the slots of rows 0 to `r`."""

    inputs: Lines
    outputs: Lines
    ends: Array

    def slots(self, part: Array, words: int) -> Slots:
        """Cut the slots into parts of so many words, and return the part with this number."""
        size = words * WORD
        ends = lax.collapse(self.ends, 0, -1)
        row = jax.vmap(lambda ends: owners(ends, part * size, size))(ends)
        row = row.reshape(*self.ends.shape[:-1], words, WORD)
        return Slots(row, row < self.ends.shape[-1])

    def parts(self, words: int) -> Array:
        """Return how many parts of so many words the busiest tile's slots fill."""
        return -(-self.ends[..., -1].max() // (words * WORD))


def make_trains(batch: Batch, step: float) -> Trains:
    """Plan the trains of a batch, for devices of a nominal `step`."""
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
            values = firing_chances(seed, values, gain[..., None], resolution, pulses)
            gain = jnp.ones_like(gain)
        return Lines(prng.stream(batch.seed, side), values, gain)

    return Trains(
        lines(0, batch.x, x_gain, pulses.input_resolution),
        lines(1, batch.d, d_gain, pulses.error_resolution),
        jnp.cumsum(length, axis=-1, dtype=jnp.int32),
    )


class Queue(NamedTuple):
    """Each device's pulses in their order, without the empty slots between them.

    Attributes:
        counts: The number of pulses in each word, `[words, *devices]`.
        ups: A bit for each of a word's pulses, set if it goes up, `[words, *devices]`.
    """

    counts: Array
    ups: Array

    @property
    def length(self) -> Array:
        """Each device's number of pulses."""
        total: Array = functools.reduce(jnp.add, self.counts)
        return total

    def directions(self, first: Array) -> Array:
        """Return a word whose bit `i` says whether pulse `first + i` goes up."""
        word, offset = jnp.zeros_like(self.ups[0]), -first
        for count, ups in zip(self.counts, self.ups, strict=True):
            # A shift by a negative number, or by a word or more, gives zero.
            word |= ups << jnp.uint32(offset) | ups >> jnp.uint32(-offset)
            offset += count
        return word


class Block(NamedTuple):
    """The lines' trains over a few words of slots. Bit `b` of word `k` is slot `32 k + b`.

    Each array is `[words, ...]`, and a word broadcasts against the weights. A bit says whether an
    input line (`x`) or an output line (`d`) fires in that slot, or whether its value is negative.
    """

    x_fires: Array
    x_negative: Array
    d_fires: Array
    d_negative: Array
    gate: Gate | None = None

    @classmethod
    def of(cls, trains: Trains, slots: Slots, x_fires: Array, d_fires: Array) -> "Block":
        """Arrange drawn slots for weights in the shape of `Layout.to_tiles`."""
        chex.assert_rank([x_fires, d_fires], 5)  # `[*tiles, words, lines]`.
        x = (x_fires, trains.inputs.negative(slots))
        d = (d_fires, trains.outputs.negative(slots))
        x_fires, x_negative = (words.transpose(3, 0, 4, 1, 2)[..., None] for words in x)
        d_fires, d_negative = (words.transpose(3, 0, 1, 2, 4)[:, :, None] for words in d)
        return cls(x_fires, x_negative, d_fires, d_negative)

    def masks(self, word: Array | int | slice = slice(None)) -> tuple[Array, Array]:
        """Return the slots in which each device steps up, and those in which it steps down."""
        both = self.x_fires[word] & self.d_fires[word]
        descent_is_up = self.x_negative[word] ^ self.d_negative[word]
        return route(self.gate, both & descent_is_up, both & ~descent_is_up)

    def totals(self) -> tuple[Array, Array]:
        """Return each device's number of up pulses, and of down pulses."""
        ups, downs = zip(*map(self.masks, range(len(self.x_fires))), strict=True)
        up, down = (functools.reduce(jnp.add, map(count_bits, words)) for words in (ups, downs))
        return up, down

    def touched(self) -> Array:
        """Return which devices get any pulse."""
        if self.gate is not None:
            return jnp.add(*self.totals()) > 0
        words = map(jnp.bitwise_and, self.x_fires, self.d_fires)
        return functools.reduce(jnp.bitwise_or, words) != 0

    def map(self, change: Callable[[Array], Array]) -> "Block":
        """Apply a function to each array of words."""
        x_fires, x_negative, d_fires, d_negative = map(change, self[:4])
        return Block(x_fires, x_negative, d_fires, d_negative, self.gate)

    def at(self, position: Array) -> "Block":
        """Return the block as the devices at these flat positions see it."""
        shape = jnp.broadcast_shapes(self.x_fires.shape[1:], self.d_fires.shape[1:])
        position = position.astype(jnp.uint32)  # Unsigned division is cheaper.

        def take(words: Array) -> Array:
            line = jnp.zeros_like(position)
            for axis, size in enumerate(words.shape[1:]):
                if size > 1:
                    line = line * size + position // math.prod(shape[axis + 1 :]) % size
            return jnp.take(words.reshape(len(words), -1), line, axis=1, mode="clip")

        return self.map(take)

    def queue(self) -> Queue:
        """Return each device's pulses, without the slots between them."""
        ups, downs = self.masks()
        return Queue(count_bits(ups | downs), _compress(ups, ups | downs))


def _compress(bits: Array, kept: Array) -> Array:
    """Move the bits at the set places of `kept` to the bottom of each word. No others may be set.

    Each moves down by the number of gaps below it, one binary digit of that number at a time
    (Warren, "Hacker's Delight", 2nd edition, section 7-4).
    """
    gaps = ~kept
    for digit in range(5):
        is_odd = gaps
        for shift in (1, 2, 4, 8, 16):
            is_odd ^= is_odd << shift
        bits = bits & ~is_odd | (bits & is_odd) >> (1 << digit)
        gaps &= ~is_odd
    return bits


_Apply = Callable[[DeviceArrays, Block, Array], DeviceArrays]


def walk(apply: _Apply, state: DeviceArrays, batch: Batch, step: float) -> DeviceArrays:
    """Return the state after `apply(state, block, number)` on each block in turn."""
    trains, words = make_trains(batch, step), -(-batch.rows * batch.slots // WORD)
    # Calls that share trains must number their slots alike, so they cannot skip any.
    if words <= _MAX_BLOCK_WORDS or batch.is_part:
        return _walk_all(apply, state, trains, min(words, _MAX_BLOCK_WORDS))
    return _walk_active(apply, state, trains, min(words, _MAX_WINDOW_WORDS))


def _walk_all(apply: _Apply, state: DeviceArrays, trains: Trains, words: int) -> DeviceArrays:
    """Apply every slot, in blocks of so many words."""

    def block(count: Array, state: DeviceArrays) -> DeviceArrays:
        slots = trains.slots(count, words)
        fires = (lines.fires(slots, count) for lines in (trains.inputs, trains.outputs))
        return apply(state, Block.of(trains, slots, *fires), count)

    return loops.fori_loop(0, trains.parts(words), block, state)


def _walk_active(apply: _Apply, state: DeviceArrays, trains: Trains, words: int) -> DeviceArrays:
    """Apply only the slots in which the side with fewer lines fires: few of a convolution's.

    That side is drawn for a whole window of so many words. The other side is drawn only for the
    slots in which the first fires, and those are packed into blocks.
    """
    order = 1 if trains.inputs.values.shape[-1] < trains.outputs.values.shape[-1] else -1
    narrow, wide = (trains.inputs, trains.outputs)[::order]
    size = _MAX_BLOCK_WORDS * WORD

    def window(part: Array, carry: tuple[DeviceArrays, Array]) -> tuple[DeviceArrays, Array]:
        state, done = carry
        slots = trains.slots(part, words)
        drawn = narrow.fires(slots, part)
        active = jax.vmap(SetBits.of)(jnp.bitwise_or.reduce(drawn, axis=-1).reshape(-1, words))

        def block(count: Array, state: DeviceArrays) -> DeviceArrays:
            taken = jax.vmap(lambda tile: tile.take(count * size, size))(active)
            position, exists = (a.reshape(*drawn.shape[:3], -1, WORD) for a in taken)
            kept = Slots(_look_up(lax.collapse(slots.row, 3)[..., None], position)[..., 0], exists)
            bits = _look_up(drawn, position // WORD) >> jnp.uint32(position % WORD)[..., None]
            fires = pack_bits(bits & 1, axis=4), wide.fires(kept, done + count)
            return apply(state, Block.of(trains, kept, *fires[::order]), done + count)

        blocks = -(-active.ends[:, -1].max() // size)
        return loops.fori_loop(0, blocks, block, state), done + blocks

    state, _ = loops.fori_loop(0, trains.parts(words), window, (state, jnp.int32(0)))
    return state

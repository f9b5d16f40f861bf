"""A block of slots, and the pulses that it sends to each device."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base.arrays import count_bits
from jaxanalog._src.write.pulses.drives import Gate, route
from jaxanalog._src.write.pulses.trains import Slots, Trains


class Queue(NamedTuple):
    """Devices' pulses in order: each word's number of them, and a bit for each that goes up."""

    counts: Array
    ups: Array

    @property
    def length(self) -> Array:
        """Each device's number of pulses."""
        return functools.reduce(jnp.add, self.counts)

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

    Each array is `[words, ...]`, and a word broadcasts against the weights.
    """

    x_fires: Array
    x_negative: Array
    d_fires: Array
    d_negative: Array
    gate: Gate | None = None

    @classmethod
    def of(cls, trains: Trains, slots: Slots, x_fires: Array, d_fires: Array) -> "Block":
        """Arrange drawn slots for weights in the shape of `Layout.to_tiles`."""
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

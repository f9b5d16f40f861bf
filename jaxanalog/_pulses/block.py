"""A block of slots, and the pulses that it sends to each device."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._arrays import count_bits
from jaxanalog._pulses.drives import Gate, route
from jaxanalog._pulses.trains import Slots, Trains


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

    def queue(self, chosen: Array) -> tuple[tuple[Array, Array], Array]:
        """Return the chosen devices' pulses, for `pop`, and the most that any has."""
        ups, downs = self.masks()
        due = jnp.where(chosen[None], ups | downs, 0)
        return (due, ups), count_bits(due).sum(0, dtype=jnp.int32).max()

    @staticmethod
    def pop(queue: tuple[Array, Array]) -> tuple[Array, Array, tuple[Array, Array]]:
        """Return which devices have a pulse left, whether the first is up, and what remains."""
        due, ups = queue
        lowest, none = due & -due, 2 * len(due)
        word = lax.broadcasted_iota(jnp.int32, due.shape, 0)
        is_up = (lowest & ups != 0).astype(jnp.int32)
        code = jnp.where(due != 0, 2 * word + is_up, none)
        first = code.min(0)
        rest = jnp.where(code == first[None], due ^ lowest, due)
        return first < none, first & 1 == 1, (rest, ups)

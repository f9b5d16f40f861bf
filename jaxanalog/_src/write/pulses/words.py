"""Pulses as the engines take them: words, each a `uint32` with a bit for each of 32 slots."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.base.arrays import WORD, count_bits
from jaxanalog._src.write.pulses.drives import Gate, route

ALL = np.uint32(2**WORD - 1)


class Fires(NamedTuple):
    """Some lines' stochastic trains: the slots in which each fires, and in which it is negative."""

    slots: Array
    negative: Array


class Word(NamedTuple):
    """The pulses that each of some devices still has to get in one word. The lowest bit is first.

    Attributes:
        slots: The slots in which the device gets a pulse.
        is_up: The slots in which a pulse goes up. Other bits than those of `slots` mean nothing.
    """

    slots: Array
    is_up: Array

    @classmethod
    def coinciding(cls, inputs: Fires, outputs: Fires) -> "Word":
        """Return the pulses where two lines cross. Descent goes up where their signs differ."""
        return cls(inputs.slots & outputs.slots, inputs.negative ^ outputs.negative)

    @property
    def by_direction(self) -> tuple[Array, Array]:
        """The slots with an up pulse, and those with a down pulse."""
        return self.slots & self.is_up, self.slots & ~self.is_up

    @property
    def counts(self) -> tuple[Array, Array]:
        """Each device's number of up pulses, and of down pulses."""
        ups, downs = self.by_direction
        return count_bits(ups), count_bits(downs)

    def through(self, gate: Gate | None) -> "Word":
        """Return the pulses that leave a gate."""
        if gate is None:
            return self
        ups, downs = route(gate, *self.by_direction)
        return Word(ups | downs, ups)


class Block(NamedTuple):
    """The trains of all lines over some words. Each array is `[words, tiles, lines]`."""

    inputs: Fires
    outputs: Fires


class OneWayPulses(NamedTuple):
    """Pulses that all go one way on each device: their number, negative if they go down."""

    signed: Array

    @property
    def words(self) -> Array:
        """The number of words that the busiest device needs."""
        return -(-jnp.abs(self.signed).max() // WORD)

    def word(self, number: Array) -> Word:
        """Return the pulses from the `32 * number`th on, in consecutive slots."""
        signed = self.signed
        slots = first_slots(jnp.abs(signed) - WORD * number)
        return Word(slots, jnp.where(signed > 0, ALL, np.uint32(0)))


def first_slots(count: Array) -> Array:
    """Return a word with its first `count` bits set, or none, or all."""
    return jnp.where(count >= WORD, ALL, ~(ALL << jnp.uint32(jnp.clip(count, 0, WORD - 1))))

"""Few pulses on a CPU: listing them from the lines that fire, and giving them one by one.

The work follows the number of pulses, and not of devices. Listing and giving are apart, so that the
processor can fetch the parameters of several devices at once. It all runs inside a native loop.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.arrays import WORD, divided, map_arrays
from jaxanalog._src.base.jax.native_loops import (
    entry,
    for_each_bit,
    part,
    repeat,
    with_entry,
    with_part,
)
from jaxanalog._src.hardware.devices.device import DeviceArrays
from jaxanalog._src.write.pulses.chunks import Stretch
from jaxanalog._src.write.pulses.exact_replay import recorded
from jaxanalog._src.write.pulses.words import Fires, Word

_GROUP = 256
"""The pulses whose noise is drawn and whose parameters are fetched at once."""


class Lists(NamedTuple):
    """The memory for the lists, which is used again for each word.

    Attributes:
        crossing: For each slot, with room for all output lines, those that fire: twice a line's
            number, plus 1 if its error is negative.
        pulses: In the first half each pulse's device, by its number within the tile. In the second
            twice its slot, plus 1 if it goes up. Each device's pulses are in their order.
    """

    crossing: Array
    pulses: Array

    @classmethod
    def of(cls, outputs: int) -> "Lists":
        """Return lists for tiles with so many output lines. Two input lines' pulses always fit."""
        room = 2 * WORD * outputs + _GROUP
        return cls(jnp.zeros(WORD * outputs, jnp.int32), jnp.zeros(2 * room, jnp.int32))


def sent(
    state: DeviceArrays, lists: Lists, stretch: Stretch, x: Fires, d: Fires, is_due: Array
) -> tuple[DeviceArrays, Lists]:
    """Send a stretch of one word, in which the lines fire as `x` and `d` say, if that `is_due`."""
    _, inputs, _, _, outputs = stretch.chunks.shape

    def output_line(line: Array, carry: _Pair) -> _Pair:
        def append(slot: Array, carry: _Pair) -> _Pair:
            count, new = entry(carry[1], slot), 2 * line + _bit(entry(d.negative, line), slot)
            crossing = with_entry(carry[0], slot * outputs + count, new)
            return crossing, with_entry(carry[1], slot, count + 1)

        return for_each_bit(entry(d.slots, line), append, carry)

    start = (lists.crossing, jnp.zeros(WORD, jnp.int32))
    crossing, counts = repeat(jnp.where(is_due, outputs, 0), output_line, start)

    def input_line(carry: tuple[_Pair, Array]) -> tuple[_Pair, Array]:
        listed, line = carry

        def in_slot(slot: Array, listed: _Pair) -> _Pair:
            def append(i: Array, listed: _Pair) -> _Pair:
                (pulses, count), other = listed, entry(crossing, slot * outputs + i)
                is_up = _bit(entry(x.negative, line), slot) ^ other & 1
                pulses = with_entry(pulses, count, line * outputs + (other >> 1))
                return with_entry(pulses, len(pulses) // 2 + count, 2 * slot + is_up), count + 1

            return repeat(entry(counts, slot), append, listed)

        return for_each_bit(entry(x.slots, line), in_slot, listed), line + 1

    def until_full(carry: tuple[DeviceArrays, Array, Array]) -> tuple[DeviceArrays, Array, Array]:
        state, pulses, line = carry
        (pulses, count), line = lax.while_loop(
            lambda now: (now[1] < inputs) & (now[0][1] <= WORD * outputs),
            input_line,
            ((pulses, jnp.int32(0)), line),
        )
        return _given(state, stretch, pulses, count), pulses, line

    first = (state, lists.pulses, jnp.int32(jnp.where(is_due, 0, inputs)))
    state, pulses, _ = lax.while_loop(lambda carry: carry[2] < inputs, until_full, first)
    return state, Lists(crossing, pulses)


_Pair = tuple[Array, Array]
"""One of the lists, and how far it is filled."""


def _given(state: DeviceArrays, stretch: Stretch, pulses: Array, count: Array) -> DeviceArrays:
    """Return flat arrays of state after the first so many pulses of a list."""
    target, half = stretch.target, len(pulses) // 2

    def group(number: Array, state: DeviceArrays) -> DeviceArrays:
        devices, codes = (part(pulses, start + number * _GROUP, _GROUP) for start in (0, half))
        indices, positions = stretch.chunks.locate(stretch.tile, devices)
        draws = target.noise(positions, stretch.first, codes >> 1)
        gathered = map_arrays(lambda a: a.at[indices].get(mode="clip"), target.fixed)

        def one(i: Array, state: DeviceArrays) -> DeviceArrays:
            index, is_up = entry(indices, i), jnp.uint32(part(codes, i, 1)) & 1
            word = Word(jnp.ones_like(is_up), is_up).through(target.gate)
            fixed, draw = map_arrays(lambda a: part(a, i, 1), (gathered, draws))
            own = recorded(map_arrays(lambda a: part(a, index, 1), state), word.counts)
            own = target.having(fixed).after_pulse(own, word, draw)
            return {name: with_part(a, index, own[name]) for name, a in state.items()}

        return repeat(jnp.minimum(count - number * _GROUP, _GROUP), one, state)

    return repeat(divided(count + (_GROUP - 1), _GROUP)[0], group, state)


def _bit(word: Array, slot: Array) -> Array:
    return (word >> slot.astype(jnp.uint32) & 1).astype(jnp.int32)

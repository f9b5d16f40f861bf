"""The engine for a CPU: one native loop over the tiles, and over each tile's words.

If a word has few pulses, `single_pulses` gives them, and touches no other device. Otherwise
`chunks` takes the tile through that word, and perhaps through the next few with it.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.arrays import WORD, count_bits, divided, map_arrays
from jaxanalog._src.base.jax.native_loops import entry, first_where, native, part, repeat, with_part
from jaxanalog._src.hardware.devices.device import DeviceArrays
from jaxanalog._src.write.pulses import single_pulses
from jaxanalog._src.write.pulses.chunks import Chunks, Stretch
from jaxanalog._src.write.pulses.exact_replay import Target
from jaxanalog._src.write.pulses.fast_engine import MOST_WORDS
from jaxanalog._src.write.pulses.trains import Trains
from jaxanalog._src.write.pulses.words import Fires, OneWayPulses, Word

_PULSE, _WORD, _STEP = 20.0, 1.0, 4.0
"""The rough costs of a single pulse, and for each device of a chunk of a word and of a step."""
_REACH = 1 / 128
"""The share of its range that one step may take an average device. More leaves more to replay."""


def walk(
    state: DeviceArrays, target: Target, source: Trains | OneWayPulses, is_fast: bool
) -> DeviceArrays:
    """Return the state after the pulses. `is_fast` allows the shortcut."""
    chunks = Chunks.of(state["w"].shape)
    state, fixed = map_arrays(chunks.flat, (state, target.fixed))
    if isinstance(source, Trains):
        state = native(
            functools.partial(_stochastic, chunks, is_fast), state, target.having(fixed), source
        )
    else:
        arguments = target.having(fixed), chunks.flat(source.signed), source.words
        state = native(functools.partial(_one_way, chunks), state, *arguments)
    return map_arrays(chunks.tiled, state)


def _one_way(
    chunks: Chunks, state: DeviceArrays, target: Target, signed: Array, words: Array
) -> DeviceArrays:
    """Send pulses that have been counted, and that fill so many words."""

    def on_tile(number: Array, state: DeviceArrays) -> DeviceArrays:
        first, tile = divided(number, chunks.tiles)

        def of_lines(_: Array, line: Array) -> Word:
            index, _ = chunks.locate(tile, line * chunks.shape[4])
            own = part(signed, index, chunks.size).reshape(chunks.lines, -1)
            return OneWayPulses(own).word(first)

        def of_devices(_: Array, devices: Array) -> Word:
            own = signed.at[chunks.locate(tile, devices)[0]].get(mode="clip")
            return OneWayPulses(own).word(first)

        stretch = Stretch(chunks, target, False, tile, first, 1, of_lines, of_devices)
        return stretch.sent(state, lambda line: line)

    return repeat(words * chunks.tiles, on_tile, state)


class _Drawn(NamedTuple):
    """Consecutive words of one tile, which lie end to end in flat arrays.

    Attributes:
        x: The input lines' trains.
        d: The output lines' trains.
        fired: For each input line, the slots in which it fires in any of the words.
        first: The first word's number in the batch.
        words: The number of words.
        load: An estimate of their pulses on an average device.
        row: The row in which the last word ends.
    """

    x: Fires
    d: Fires
    fired: Array
    first: Array
    words: Array
    load: Array
    row: Array

    def with_word(self, trains: Trains, tile: Array, slots: Array) -> "_Drawn":
        """Draw one more word of a tile that has so many slots."""
        number = self.first + self.words
        x, d, row = trains.word_of_tile(tile, number, self.row)
        stored = map_arrays(lambda a, b: with_part(a, self.words * len(b), b), self[:2], (x, d))
        x_share, d_share = (jnp.float32(count_bits(a).sum()) / len(a) for a in (x.slots, d.slots))
        load = self.load + x_share * d_share / jnp.float32(jnp.minimum(slots - WORD * number, WORD))
        return _Drawn(*stored, self.fired | x.slots, self.first, self.words + 1, load, row)

    def emptied(self) -> "_Drawn":
        """Return the start of the next words, in the same memory."""
        fired, words, load = map(jnp.zeros_like, (self.fired, self.words, self.load))
        return _Drawn(self.x, self.d, fired, self.first + self.words, words, load, self.row)


_Carry = tuple[DeviceArrays, _Drawn, single_pulses.Lists]


def _stochastic(
    chunks: Chunks, is_fast: bool, state: DeviceArrays, target: Target, trains: Trains
) -> DeviceArrays:
    """Draw the trains, and send their coincidences."""
    (_, inputs, _, _, outputs), device, zero = chunks.shape, target.device, jnp.int32(0)
    most_load = _REACH * (device.w_max - device.w_min) / device.nominal_step

    def on_tile(tile: Array, carry: _Carry) -> _Carry:
        slots = entry(trains.ends.ravel(), (tile + 1) * trains.ends.shape[3] - 1)
        total = divided(slots + (WORD - 1), WORD)[0]

        def next_stretch(carry: _Carry) -> _Carry:
            state, drawn, lists = carry
            most = jnp.minimum(total - drawn.first, MOST_WORDS)

            def is_dense(drawn: _Drawn) -> Array:
                return drawn.load * _PULSE > _WORD + _STEP / most.astype(jnp.float32)

            def wants_more(drawn: _Drawn) -> Array:
                words = drawn.words.astype(jnp.float32)
                fits = (drawn.words < most) & (drawn.load * (words + 1) < most_load * words)
                return (drawn.words == 0) | (is_dense(drawn) & fits)

            drawn = lax.while_loop(
                wants_more, lambda now: now.with_word(trains, tile, slots), drawn
            )

            def next_line(line: Array) -> Array:
                start = jnp.where(is_dense(drawn), line, inputs)
                return first_where(lambda i: entry(drawn.fired, i) != 0, start, inputs)

            stretch = _stretch(chunks, target, is_fast, tile, drawn)
            state = stretch.sent(state, next_line)
            state, lists = single_pulses.sent(state, lists, stretch, *drawn[:2], ~is_dense(drawn))
            return state, drawn.emptied(), lists

        start = (carry[0], carry[1]._replace(first=zero, row=zero), carry[2])
        return lax.while_loop(lambda carry: carry[1].first < total, next_stretch, start)

    x, d = (Fires(*jnp.zeros((2, MOST_WORDS * lines), jnp.uint32)) for lines in (inputs, outputs))
    drawn = _Drawn(x, d, jnp.zeros(inputs, jnp.uint32), zero, zero, jnp.float32(0), zero)
    return repeat(chunks.tiles, on_tile, (state, drawn, single_pulses.Lists.of(outputs)))[0]


def _stretch(chunks: Chunks, target: Target, is_fast: bool, tile: Array, drawn: _Drawn) -> Stretch:
    """Return the work that some drawn words make on their tile."""
    _, inputs, _, _, outputs = chunks.shape

    def of_lines(i: Array, line: Array) -> Word:
        x = map_arrays(lambda a: part(a, i * inputs + line, chunks.lines)[:, None], drawn.x)
        return Word.coinciding(
            x, map_arrays(lambda a: part(a, i * outputs, outputs)[None], drawn.d)
        )

    def of_devices(i: Array, devices: Array) -> Word:
        line, output = divided(devices, outputs)
        x = map_arrays(lambda a: a.at[i * inputs + line].get(mode="clip"), drawn.x)
        d = map_arrays(lambda a: a.at[i * outputs + output].get(mode="clip"), drawn.d)
        return Word.coinciding(x, d)

    return Stretch(chunks, target, is_fast, tile, drawn.first, drawn.words, of_lines, of_devices)

"""Many pulses on a CPU, with vector instructions, inside a native loop.

A tile is taken a chunk of lines at a time. The fast engine's shortcut serves each device for which
it is safe. The others that have pulses are listed, and replayed a few dozen side by side.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import WORD, divided, map_arrays, pack_flags
from jaxanalog._src.base.jax.native_loops import (
    entry,
    for_each_bit,
    part,
    repeat,
    with_entry,
    with_part,
)
from jaxanalog._src.hardware.devices.device import DeviceArrays
from jaxanalog._src.write.pulses import fast_engine
from jaxanalog._src.write.pulses.exact_replay import Target, recorded
from jaxanalog._src.write.pulses.words import Word

_CHUNK = 256
"""The devices of a chunk, roughly. Far fewer would not be vectorised."""
_LANES = 32
"""The devices that are replayed side by side. All wait for the one with the most pulses."""


@dataclasses.dataclass(frozen=True)
class Chunks:
    """How an array in the shape of `Layout.to_tiles` is cut into chunks of so many input lines."""

    shape: tuple[int, ...]
    lines: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Chunks":
        inputs, outputs = shape[1], shape[4]
        lines = -(-inputs // max(inputs * outputs // _CHUNK, 1)) if outputs < _CHUNK else 1
        whole_vectors = 8 // math.gcd(outputs, 8)
        if whole_vectors * outputs <= 4 * _CHUNK:
            lines = -(-lines // whole_vectors) * whole_vectors
        return cls(shape, min(lines, inputs))

    @property
    def tiles(self) -> int:
        """The number of tiles."""
        return self.shape[0] * self.shape[2] * self.shape[3]

    @property
    def size(self) -> int:
        """The devices in a chunk."""
        return self.lines * self.shape[4]

    def flat(self, a: Array) -> Array:
        """Return an array in which each chunk's devices are consecutive."""
        return (a if self.lines == 1 else a.transpose(0, 2, 3, 1, 4)).ravel()

    def tiled(self, flat: Array) -> Array:
        """Undo `flat`."""
        if self.lines == 1:
            return flat.reshape(self.shape)
        return flat.reshape([self.shape[i] for i in (0, 2, 3, 1, 4)]).transpose(0, 3, 1, 2, 4)

    def locate(self, tile: Array, device: Array) -> tuple[Array, Array]:
        """Return a device's index in the flat arrays, and its position in `numbered`."""
        _, inputs, groups, out_tiles, outputs = self.shape
        position = tile * (inputs * outputs) + device
        if self.lines > 1 or groups * out_tiles == 1:
            return position, position
        (above, beside), (line, output) = (
            divided(tile, groups * out_tiles),
            divided(device, outputs),
        )
        return (
            (above * inputs + line) * (groups * out_tiles) + beside
        ) * outputs + output, position


class Stretch(NamedTuple):
    """A few consecutive words on one tile.

    Attributes:
        chunks: How the array is cut up.
        target: The devices, with flat arrays of parameters.
        is_fast: Whether the shortcut may be taken.
        tile: The tile's number.
        first: The first word's number in the batch.
        words: The number of words.
        of_lines: Returns the `i`th word of a chunk's devices, given `i` and its first input line.
        of_devices: Returns the `i`th word of some devices, given `i` and their numbers in the tile.
    """

    chunks: Chunks
    target: Target
    is_fast: bool
    tile: Array
    first: Array
    words: Array | int
    of_lines: Callable[[Array, Array], Word]
    of_devices: Callable[[Array, Array], Word]

    def sent(self, state: DeviceArrays, next_line: Callable[[Array], Array]) -> DeviceArrays:
        """Return flat arrays of state after the pulses. `next_line` skips lines that have none."""
        inputs = self.chunks.shape[1]

        def chunk(carry: _Carry) -> _Carry:
            state, listed, count, line = carry
            state, is_left, device = self._at_once(state, line)

            def note(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                def one(bit: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                    return with_entry(*carry, device + WORD * i + bit), carry[1] + 1

                return for_each_bit(entry(is_left, i), one, carry)

            listed, count = repeat(len(is_left), note, (listed, count))
            line = next_line(line + self.chunks.lines)
            groups = divided(count + jnp.where(line < inputs, 0, _LANES - 1), _LANES)[0]

            def group(i: Array, state: DeviceArrays) -> DeviceArrays:
                return self._replayed(state, part(listed, i * _LANES, _LANES), count - i * _LANES)

            state = repeat(groups, group, state)
            listed = with_part(listed, 0, part(listed, groups * _LANES, _LANES))
            return state, listed, count - groups * _LANES, line

        listed, zero = jnp.zeros(self.chunks.size + 2 * _LANES, jnp.int32), jnp.int32(0)
        start = (state, listed, zero, next_line(zero))
        return lax.while_loop(lambda carry: carry[3] < inputs, chunk, start)[0]

    def _at_once(self, state: DeviceArrays, line: Array) -> tuple[DeviceArrays, Array, Array]:
        """Count the pulses of the chunk at an input line, and take the shortcut if that is allowed.

        Return the state, a bit for each device to replay, and the first device's number.
        """
        (_, inputs, _, _, outputs), lines, size = (
            self.chunks.shape,
            self.chunks.lines,
            self.chunks.size,
        )
        top = jnp.minimum(line, inputs - lines)  # The last chunk reaches back over served lines.
        (index, position), device = self.chunks.locate(self.tile, top * outputs), self.target.device

        def add(i: Array, tally: Array) -> Array:
            word = self.of_lines(i, top).through(self.target.gate)
            return fast_engine.tallied(tally, word, self.is_fast and device.shortcut != "constant")

        def shortcut(w: Array, tally: Array) -> Array:
            fixed = map_arrays(lambda a: part(a, index, size), self.target.fixed)
            positions = jnp.uint32(position) + lax.iota(jnp.uint32, size)
            normal = prng.noise(prng.stream(self.target.seed, 1), positions, self.first)
            return fast_engine.shortcut(device, fixed, w, tally, normal)

        tally = repeat(self.words, add, jnp.zeros((lines, outputs), jnp.int32)).ravel()
        if lines > 1:
            tally = jnp.where(lax.iota(jnp.int32, size) < (line - top) * outputs, 0, tally)
        old = map_arrays(lambda a: part(a, index, size), state)
        new, is_left = recorded(old, fast_engine.counts_in(tally)), tally != 0
        if self.is_fast:  # Without a branch, XLA would repeat the shortcut for each of its uses.
            w = lax.cond(line < inputs, shortcut, lambda w, _: w, old["w"], tally)
            new, is_left = new | {"w": jnp.where(jnp.isnan(w), old["w"], w)}, is_left & jnp.isnan(w)
        changed = {k: with_part(state[k], index, a) for k, a in new.items() if a is not old[k]}
        return state | changed, pack_flags(is_left), top * outputs

    def _replayed(self, state: DeviceArrays, devices: Array, count: Array) -> DeviceArrays:
        """Replay the pulses of the first so many of some devices, given by number in the tile."""
        is_listed = lax.iota(jnp.int32, _LANES) < count
        index, position = self.chunks.locate(self.tile, devices)
        pulsed = {name: state[name] for name in self.target.pulsed}
        fixed, own = map_arrays(lambda a: a.at[index].get(mode="clip"), (self.target.fixed, pulsed))

        def word(i: Array, own: DeviceArrays) -> DeviceArrays:
            slots, is_up = self.of_devices(i, devices).through(self.target.gate)
            word = Word(jnp.where(is_listed, slots, 0), is_up)
            return self.target.having(fixed).replay(own, word, self.first + i, position)

        def store(i: Array, pulsed: DeviceArrays) -> DeviceArrays:
            return map_arrays(lambda a, b: with_entry(a, entry(index, i), entry(b, i)), pulsed, own)

        own = repeat(self.words, word, own)
        return state | repeat(jnp.minimum(count, _LANES), store, pulsed)


_Carry = tuple[DeviceArrays, Array, Array, Array]
"""The state, the devices that wait to be replayed, their number, and the next input line."""

"""Exact replay: every pulse in its true order. This defines what an update does on any platform."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import WORD, count_bits
from jaxanalog._src.base.jax.jaxprs import operations_of
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays
from jaxanalog._src.hardware.devices.physics import pulse
from jaxanalog._src.write.pulses.drives import Gate
from jaxanalog._src.write.pulses.words import Word

COUNTERS = ("pulses_up", "pulses_down")
"""The names under which a state may count each device's up pulses and down pulses."""
TOUCHED = "touched"
"""The name under which a state may keep an `int32` that is not 0 for each device with a pulse."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Target:
    """The devices that get pulses, without their state.

    Attributes:
        device: The devices' model.
        seed: The source of their noise.
        fixed: Their fixed parameters, in the shape of their state.
        gate: What lies between the lines and the devices, if anything.
    """

    device: Device = dataclasses.field(metadata={"static": True})
    seed: Array
    fixed: DeviceArrays
    gate: Gate | None

    @property
    def pulsed(self) -> tuple[str, ...]:
        """The names of the states that a pulse changes."""
        return "w", *self.device.hidden_states()

    def operations(self) -> set[str]:
        """Return the names of the operations that one pulse takes, which may be a user's."""

        def on_two_devices() -> DeviceArrays:
            fixed = {name: jnp.zeros(2, a.dtype) for name, a in self.fixed.items()}
            state = dict.fromkeys(self.pulsed, jnp.zeros(2))
            return pulse(self.device, fixed, state, jnp.zeros(2, bool), jnp.zeros(2))

        return operations_of(on_two_devices)

    def having(self, fixed: DeviceArrays) -> "Target":
        """Return the target with other arrays of parameters, such as those of some devices."""
        return dataclasses.replace(self, fixed=fixed)

    def noise(self, position: Array, number: Array, slot: Array) -> Array:
        """Return the normal draws of pulses in the word with this `number`.

        A draw depends only on its slot, and on its device's `position` in `numbered`. So how the
        work is cut up changes no result.
        """
        return prng.noise(self.seed, position, WORD * number + slot)

    def after_pulse(self, state: DeviceArrays, word: Word, draw: Array) -> DeviceArrays:
        """Return the state after a word that has at most one pulse for each device."""
        before = {name: state[name] for name in self.pulsed}
        after = pulse(self.device, self.fixed, before, word.is_up & word.slots != 0, draw)
        return state | {
            name: jnp.where(word.slots != 0, jnp.asarray(after[name], a.dtype), a)
            for name, a in before.items()
        }

    def next_pulse(
        self, state: DeviceArrays, word: Word, number: Array, position: Array
    ) -> tuple[DeviceArrays, Word]:
        """Give each device its first pulse in the word, if any. Return the state, and the rest."""
        rest = word.slots & (word.slots - 1)
        first = word.slots ^ rest
        draw = self.noise(position, number, count_bits(first - 1))
        return self.after_pulse(state, Word(first, word.is_up), draw), Word(rest, word.is_up)

    def replay(
        self, state: DeviceArrays, word: Word, number: Array, position: Array
    ) -> DeviceArrays:
        """Return the state after all of a word's pulses, in as many trips as a device needs."""
        end: DeviceArrays = lax.fori_loop(
            np.int32(0),
            count_bits(word.slots).max(),
            lambda _, now: self.next_pulse(now[0], now[1], number, position),
            (state, word),
        )[0]
        return end


def recorded(state: DeviceArrays, counts: tuple[Array, Array]) -> DeviceArrays:
    """Note which devices get pulses, and count those up and down, if the state keeps track."""
    if TOUCHED in state:
        state = state | {TOUCHED: state[TOUCHED] | counts[0] | counts[1]}
    if COUNTERS[0] in state:
        state = state | {name: state[name] + n for name, n in zip(COUNTERS, counts, strict=True)}
    return state


def numbered(shape: tuple[int, ...]) -> Array:
    """Number the devices of an array in the shape of `Layout.to_tiles`, tile after tile."""
    in_tiles, inputs, groups, out_tiles, outputs = shape
    return prng.counters((in_tiles, groups, out_tiles, inputs, outputs)).transpose(0, 3, 1, 2, 4)

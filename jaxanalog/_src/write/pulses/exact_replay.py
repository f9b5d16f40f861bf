"""Exact replay: every pulse in its true order. This defines what an update does."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import SetBits, choose
from jaxanalog._src.base.jax import loops
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays
from jaxanalog._src.hardware.devices.physics import pulse
from jaxanalog._src.write.pulses.pulse_config import loop_sizes
from jaxanalog._src.write.pulses.trains import Block, Queue


class OneWayPulses(NamedTuple):
    """Pulses that all go one way on each device: their number, negative if they go down.

    It has the methods of a `Block` and of its `Queue`, so that replay takes either.
    """

    signed: Array

    def touched(self) -> Array:
        """Return which devices get any pulse."""
        return self.signed != 0

    def totals(self) -> tuple[Array, Array]:
        """Return each device's number of up pulses, and of down pulses."""
        return jnp.maximum(self.signed, 0), jnp.maximum(-self.signed, 0)

    def at(self, position: Array) -> "OneWayPulses":
        """Return the counts of the devices at these flat positions."""
        return OneWayPulses(self.signed.ravel().at[position].get(mode="clip"))

    def queue(self) -> "OneWayPulses":
        """Return these pulses, which are already a queue: they have `length` and `directions`."""
        return self

    @property
    def length(self) -> Array:
        """Each device's number of pulses."""
        return jnp.abs(self.signed)

    def directions(self, first: Array) -> Array:
        """Return a word whose bits say whether the pulses from `first` on go up."""
        return jnp.where(self.signed > 0, ~jnp.uint32(0), 0)


def replay_all(
    seed: Array,
    device: Device,
    fixed: DeviceArrays,
    state: DeviceArrays,
    source: Block | OneWayPulses,
) -> DeviceArrays:
    """Return the state after every device has had its pulses, one by one."""
    pulsed, shape = _pulsed_state(device, state), state["w"].shape
    fixed, pulsed, queue = jax.tree.map(
        lambda a: lax.collapse(a, a.ndim - len(shape)), (fixed, pulsed, source.queue())
    )
    position = prng.counters(pulsed["w"].shape)
    end = _in_order(seed, device, fixed, pulsed, queue, position, queue.length)
    return state | {name: a.reshape(shape) for name, a in end.items()}


def replay(
    seed: Array,
    device: Device,
    fixed: DeviceArrays,
    state: DeviceArrays,
    source: Block | OneWayPulses,
    chosen: Array,
) -> DeviceArrays:
    """Return the state after some devices have had their pulses, one by one.

    `chosen` has a bit for each device. Those whose bit is set are gathered a part at a time.
    """
    shape, waiting = state["w"].shape, SetBits.of(chosen)
    size = loop_sizes().devices_per_part(state["w"].size)

    def run_part(part: Array, pulsed: DeviceArrays) -> DeviceArrays:
        position, exists = waiting.take(part * size, size)
        part_fixed, start = jax.tree.map(
            lambda a: a.ravel().at[position].get(mode="clip"), (fixed, pulsed)
        )
        queue = source.at(position).queue()
        length = jnp.where(exists, queue.length, 0)
        end = _in_order(seed, device, part_fixed, start, queue, position, length)
        return {
            name: a.ravel().at[position].set(end[name], mode="drop").reshape(shape)
            for name, a in pulsed.items()
        }

    return state | loops.fori_loop(
        0, -(-waiting.total // size), run_part, _pulsed_state(device, state)
    )


def _pulsed_state(device: Device, state: DeviceArrays) -> DeviceArrays:
    """Return the part of the state that a pulse changes."""
    return {name: state[name] for name in ("w", *device.hidden_states())}


def _in_order(
    seed: Array,
    device: Device,
    fixed: DeviceArrays,
    start: DeviceArrays,
    queue: Queue | OneWayPulses,
    position: Array,
    length: Array,
) -> DeviceArrays:
    """Give each device of a flat array the first `length` pulses of its queue.

    A pulse's noise depends on its device's `position` and on its number, and not on the loop sizes.
    """
    pairs = loop_sizes().pulses // 2

    def trip(number: Array, now: DeviceArrays) -> DeviceArrays:
        first = 2 * pairs * number
        ups = queue.directions(first)
        # With the number in the seed, XLA makes no kernels of the seed's own arithmetic.
        seeds = (seed + jnp.uint32(pairs * number + i) for i in range(pairs))
        draws = (prng.normal_pair(seed, position, 0) for seed in seeds)
        for i, draw in enumerate(itertools.chain(*draws)):
            after = pulse(device, fixed, now, ups & 1 << i != 0, draw)
            after = {name: jnp.asarray(after[name], a.dtype) for name, a in now.items()}
            now = choose(first + i < length, after, now)
        return now

    return loops.fori_loop(0, -(-length.max() // (2 * pairs)), trip, start)

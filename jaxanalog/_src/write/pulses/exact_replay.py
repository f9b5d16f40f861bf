"""Exact replay: every pulse in its true order. This defines what an update does."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import SetBits, choose
from jaxanalog._src.base.jax import loops
from jaxanalog._src.hardware.devices.device import Device, Own
from jaxanalog._src.hardware.devices.physics import pulse
from jaxanalog._src.write.pulses import trips
from jaxanalog._src.write.pulses.block import Block, Queue
from jaxanalog._src.write.pulses.one_way import Counts


def replay_all(seed: Array, device: Device, own: Own, state: Own, source: Block | Counts) -> Own:
    """Apply every device's pulses one by one."""
    moving, shape = _moving(device, state), state["w"].shape
    own, moving, queue = jax.tree.map(
        lambda a: lax.collapse(a, a.ndim - len(shape)), (own, moving, source.queue())
    )
    position = prng.counters(moving["w"].shape)
    end = _in_order(seed, device, own, moving, queue, position, queue.length)
    return state | {name: a.reshape(shape) for name, a in end.items()}


def replay(
    seed: Array, device: Device, own: Own, state: Own, source: Block | Counts, chosen: Array
) -> Own:
    """Like `replay_all` for some devices, which are gathered a part at a time.

    `chosen` has a bit for each device.
    """
    shape, waiting = state["w"].shape, SetBits.of(chosen)
    size = trips.current().devices(state["w"].size)

    def run_part(part: Array, moving: Own) -> Own:
        position, exists = waiting.take(part * size, size)
        theirs, start = jax.tree.map(
            lambda a: a.ravel().at[position].get(mode="clip"), (own, moving)
        )
        queue = source.at(position).queue()
        length = jnp.where(exists, queue.length, 0)
        end = _in_order(seed, device, theirs, start, queue, position, length)
        return {
            name: a.ravel().at[position].set(end[name], mode="drop").reshape(shape)
            for name, a in moving.items()
        }

    return state | loops.fori_loop(0, -(-waiting.total // size), run_part, _moving(device, state))


def _moving(device: Device, state: Own) -> Own:
    return {name: state[name] for name in ("w", *device.hidden_states())}


def _in_order(
    seed: Array,
    device: Device,
    own: Own,
    start: Own,
    queue: Queue | Counts,
    position: Array,
    length: Array,
) -> Own:
    """A pulse's noise depends on its device's position and its number, and not on the trips."""
    pairs = trips.current().pulses // 2

    def trip(number: Array, now: Own) -> Own:
        first = 2 * pairs * number
        ups = queue.directions(first)
        # With the number in the seed, XLA makes no kernels of the seed's own arithmetic.
        seeds = (seed + jnp.uint32(pairs * number + i) for i in range(pairs))
        draws = (prng.normal_pair(seed, position, 0) for seed in seeds)
        for i, draw in enumerate(itertools.chain(*draws)):
            after = pulse(device, own, now, ups & 1 << i != 0, draw)
            after = {name: jnp.asarray(after[name], a.dtype) for name, a in now.items()}
            now = choose(first + i < length, after, now)
        return now

    return loops.fori_loop(0, -(-length.max() // (2 * pairs)), trip, start)

"""Sending a drive to one array of devices, under any pulse scheme."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import WORD, pack_flags
from jaxanalog._src.base.jax import loops
from jaxanalog._src.hardware.devices.device import Device, Own
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.hardware.devices.physics import confine, written
from jaxanalog._src.write.pulses.block import Block
from jaxanalog._src.write.pulses.drives import Batch, Drive, Gate, LineWrite, route_signed
from jaxanalog._src.write.pulses.exact_replay import replay, replay_all
from jaxanalog._src.write.pulses.fast_engine import shortcut
from jaxanalog._src.write.pulses.one_way import Counts, line_counts, row_counts
from jaxanalog._src.write.pulses.pulse_config import WITHOUT_PULSES
from jaxanalog._src.write.pulses.slot_walk import walk

_FEW, _FEW_IF_BUSY = 2048, 128
"""Up to so many devices, pulsing them all costs less than choosing some; and with long trains."""
COUNTERS = ("pulses_up", "pulses_down")
"""A state that has these entries gets its pulses added to them."""


def send(
    seed: Array,
    device: Device,
    own: Own,
    state: Own,
    drive: Drive,
    step: float,
    gate: Gate | None = None,
) -> Own:
    """Return the devices' state after a drive. Arrays have the shape of `Layout.to_tiles`.

    Args:
        seed: The source of the devices' noise.
        device: Their kind.
        own: Their fixed parameters.
        state: Their state.
        drive: What the lines carry.
        step: The nominal step for which its trains are planned.
        gate: What lies between the lines and the devices, if anything.
    """
    if isinstance(device, Ideal) or drive.pulses.scheme in WITHOUT_PULSES:
        is_unbounded = isinstance(device, Ideal) or drive.pulses.scheme == "floating_point"
        return state | {"w": _add_exactly(own, state["w"], drive, gate, is_unbounded)}
    if device.write_noise:  # Only a device's last write error shows, so it is drawn once.
        state = state | {"touched": jnp.zeros_like(state["w"], bool)}

    def apply(seed: Array, state: Own, counts: Array) -> Own:
        source = Counts(route_signed(gate, counts))
        state = _record(state, source)
        if state["w"].size <= _FEW:
            return replay_all(seed, device, own, state, source)
        return replay(seed, device, own, state, source, pack_flags(source.touched().ravel()))

    if isinstance(drive, LineWrite):
        state = apply(seed, state, line_counts(drive, step))
    elif drive.pulses.scheme == "stochastic":
        state = _send_trains(seed, device, own, state, drive, step, gate)
    else:

        def row(i: Array, state: Own) -> Own:
            return apply(prng.fork(seed, i), state, row_counts(drive.window(i, 1), step))

        state = loops.fori_loop(0, drive.rows, row, state)
    if not device.write_noise:
        return state
    touched = state.pop("touched")
    return written(prng.fork(seed, "write"), device, state, touched)


def _record(state: Own, source: Block | Counts) -> Own:
    if "touched" in state:
        state = state | {"touched": state["touched"] | source.touched()}
    if COUNTERS[0] in state:
        state = state | {k: state[k] + n for k, n in zip(COUNTERS, source.totals(), strict=True)}
    return state


def _send_trains(
    seed: Array, device: Device, own: Own, state: Own, batch: Batch, step: float, gate: Gate | None
) -> Own:
    # As in `_loops`, axes of length 1 would cost copies, here of the devices' parameters too.
    tiled = state["w"].shape
    axes = tuple(axis for axis, size in enumerate(tiled[:-1]) if size == 1)
    own, state = jax.tree.map(lambda a: a.squeeze(axes), (own, state))
    is_fast = batch.pulses.engine == "fast" and device.shortcut and not device.hidden_states()
    is_busy = batch.slots > 1 and batch.rows * batch.slots > WORD

    def apply(state: Own, block: Block, count: Array) -> Own:
        block = block.map(lambda words: words.squeeze([1 + axis for axis in axes]))
        block = block._replace(gate=gate)
        state = _record(state, block)
        if state["w"].size <= (_FEW_IF_BUSY if is_busy else _FEW):
            return replay_all(prng.stream(seed, 1, count), device, own, state, block)
        left = pack_flags(block.touched().ravel())
        if is_fast:
            w, left = shortcut(prng.stream(seed, 0, count), device, own, state["w"], block, left)
            state = state | {"w": w}
        return replay(prng.stream(seed, 1, count), device, own, state, block, left)

    return jax.tree.map(lambda a: a.reshape(tiled), walk(apply, state, batch, step))


def _add_exactly(own: Own, w: Array, drive: Drive, gate: Gate | None, is_unbounded: bool) -> Array:
    def add(w: Array, change: Array) -> Array:
        return confine(w + route_signed(gate, change).astype(w.dtype), own)

    def product(batch: Batch) -> Array:
        d = batch.d * batch.rate[..., None]
        change = jnp.matmul(batch.x.swapaxes(3, 4), d, precision=lax.Precision.HIGHEST)
        return -change.transpose(0, 3, 1, 2, 4)

    if isinstance(drive, LineWrite):
        return add(w, drive.rate * drive.values)
    if is_unbounded and gate is None:
        return add(w, product(drive))
    return loops.fori_loop(0, drive.rows, lambda i, w: add(w, product(drive.window(i, 1))), w)

"""Sending a drive to one array of devices, under any pulse scheme."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import WORD, pack_flags
from jaxanalog._src.base.jax import loops
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.hardware.devices.physics import confine, written
from jaxanalog._src.write.pulses.drives import Batch, Drive, Gate, LineWrite, route_signed
from jaxanalog._src.write.pulses.exact_replay import OneWayPulses, replay, replay_all
from jaxanalog._src.write.pulses.fast_engine import shortcut
from jaxanalog._src.write.pulses.pulse_config import WITHOUT_PULSES
from jaxanalog._src.write.pulses.train_plan import line_counts, row_counts
from jaxanalog._src.write.pulses.trains import Block, walk

_FEW, _FEW_IF_BUSY = 2048, 128
"""Up to so many devices, replaying all costs less than choosing some.

The second limit is for a batch whose trains are long.
"""
COUNTERS = ("pulses_up", "pulses_down")
"""The names under which a state may count each device's up pulses and down pulses."""


def send(
    seed: Array,
    device: Device,
    fixed: DeviceArrays,
    state: DeviceArrays,
    drive: Drive,
    step: float,
    gate: Gate | None = None,
) -> DeviceArrays:
    """Return the devices' state after a drive. Arrays have the shape of `Layout.to_tiles`.

    Args:
        seed: The source of the devices' noise.
        device: The devices' model.
        fixed: The devices' fixed parameters.
        state: The devices' state, which `physics` describes.
        drive: What the lines carry.
        step: The nominal step for which the drive's trains are planned.
        gate: What lies between the lines and the devices, if anything.
    """
    if isinstance(device, Ideal) or drive.pulses.scheme in WITHOUT_PULSES:
        is_unbounded = isinstance(device, Ideal) or drive.pulses.scheme == "floating_point"
        return state | {"w": _add_exactly(fixed, state["w"], drive, gate, is_unbounded)}
    if device.write_noise:  # Only a device's last write error shows, so it is drawn once.
        state = state | {"touched": jnp.zeros_like(state["w"], bool)}

    def apply(seed: Array, state: DeviceArrays, counts: Array) -> DeviceArrays:
        source = OneWayPulses(route_signed(gate, counts))
        state = _record(state, source)
        if state["w"].size <= _FEW:
            return replay_all(seed, device, fixed, state, source)
        return replay(seed, device, fixed, state, source, pack_flags(source.touched().ravel()))

    if isinstance(drive, LineWrite):
        state = apply(seed, state, line_counts(drive, step))
    elif drive.pulses.scheme == "stochastic":
        state = _send_trains(seed, device, fixed, state, drive, step, gate)
    else:

        def row(i: Array, state: DeviceArrays) -> DeviceArrays:
            return apply(prng.fork(seed, i), state, row_counts(drive.window(i, 1), step))

        state = loops.fori_loop(0, drive.rows, row, state)
    if not device.write_noise:
        return state
    touched = state.pop("touched")
    return written(prng.fork(seed, "write"), device, state, touched)


def _record(state: DeviceArrays, source: Block | OneWayPulses) -> DeviceArrays:
    """Note which devices get pulses, and count the pulses, if the state keeps track of either."""
    if "touched" in state:
        state = state | {"touched": state["touched"] | source.touched()}
    if COUNTERS[0] in state:
        state = state | {k: state[k] + n for k, n in zip(COUNTERS, source.totals(), strict=True)}
    return state


def _send_trains(
    seed: Array,
    device: Device,
    fixed: DeviceArrays,
    state: DeviceArrays,
    batch: Batch,
    step: float,
    gate: Gate | None,
) -> DeviceArrays:
    """Return the state after a batch's stochastic trains, by the fast engine or by replay."""
    # In a loop XLA copies an array just to reorder its axes of length 1, so they are dropped.
    tiled = state["w"].shape
    axes = tuple(axis for axis, size in enumerate(tiled[:-1]) if size == 1)
    fixed, state = jax.tree.map(lambda a: a.squeeze(axes), (fixed, state))
    is_fast = batch.pulses.engine == "fast" and device.shortcut and not device.hidden_states()
    is_busy = batch.slots > 1 and batch.rows * batch.slots > WORD

    def apply(state: DeviceArrays, block: Block, count: Array) -> DeviceArrays:
        block = block.map(lambda words: words.squeeze([1 + axis for axis in axes]))
        block = block._replace(gate=gate)
        state = _record(state, block)
        if state["w"].size <= (_FEW_IF_BUSY if is_busy else _FEW):
            return replay_all(prng.stream(seed, 1, count), device, fixed, state, block)
        to_replay = pack_flags(block.touched().ravel())
        if is_fast:
            w, to_replay = shortcut(
                prng.stream(seed, 0, count), device, fixed, state["w"], block, to_replay
            )
            state = state | {"w": w}
        return replay(prng.stream(seed, 1, count), device, fixed, state, block, to_replay)

    return {name: a.reshape(tiled) for name, a in walk(apply, state, batch, step).items()}


def _add_exactly(
    fixed: DeviceArrays, w: Array, drive: Drive, gate: Gate | None, is_unbounded: bool
) -> Array:
    """Return the weights with a drive's exact products added, without pulses.

    Bounds and gates act on each row in turn. Without them, all rows are one product.
    """

    def add(w: Array, change: Array) -> Array:
        return confine(w + route_signed(gate, change).astype(w.dtype), fixed)

    def product(batch: Batch) -> Array:
        d = batch.d * batch.rate[..., None]
        change = jnp.matmul(batch.x.swapaxes(3, 4), d, precision=lax.Precision.HIGHEST)
        return -change.transpose(0, 3, 1, 2, 4)

    if isinstance(drive, LineWrite):
        return add(w, drive.rate * drive.values)
    if is_unbounded and gate is None:
        return add(w, product(drive))
    return loops.fori_loop(0, drive.rows, lambda i, w: add(w, product(drive.window(i, 1))), w)

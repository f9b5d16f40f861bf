"""The base of the in-memory algorithms, and the one engine that updates a kernel with any of them.

An algorithm is a `Rule`: a config that names its arrays (`stages`), starts its own state
(`restarted`) and says how a batch is written (`write`). `Rule.update` does everything around that.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import choose, map_arrays
from jaxanalog._src.base.frozen_config import Config, required, setting
from jaxanalog._src.base.jax import name_scopes, replicas
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.read import cost_events
from jaxanalog._src.traces.row_batches import Rows
from jaxanalog._src.write.cells.cell import Cell, Extra, as_cell, check_cell
from jaxanalog._src.write.device_state import (
    ONLY,
    AlgorithmState,
    CellParameters,
    CellState,
    DeviceState,
    Fixed,
    KernelCounts,
    PulseCounts,
    on_tiles,
)
from jaxanalog._src.write.pulses.drives import Batch, Drive
from jaxanalog._src.write.pulses.exact_replay import COUNTERS
from jaxanalog._src.write.pulses.pulse_config import WITHOUT_PULSES, Pulses, check_pulses

Updated = tuple[Array, AlgorithmState, KernelCounts]
"""The result of an update: the kernel in device units, the state to store, and the pulse counts."""


class Stage(NamedTuple):
    """One array of an algorithm: its cells, their gain in the weights, and its pulse trains."""

    cell: Cell
    gain: float
    pulses: Pulses

    @property
    def devices(self) -> list[Device]:
        """The kind of each device in a cell."""
        return [device for device, _ in self.cell.members.values()]

    @property
    def devices_per_weight(self) -> int:
        """The devices that costs are counted for. A lone device has a reference beside it."""
        return max(2, len(self.devices))

    @property
    def is_ideal(self) -> bool:
        """Whether all devices take the exact change, and so get no pulses."""
        return all(isinstance(device, Ideal) for device in self.devices)

    def send(self, seed: Array, fixed: CellParameters, state: CellState, drive: Drive) -> CellState:
        """Return the array's cells after the pulses of a drive."""
        return self.cell._send(seed, fixed, state, drive)

    def finish(
        self,
        seed: Array,
        fixed: CellParameters,
        state: CellState,
        layout: Layout,
        rows: Array,
        batches: Array,
    ) -> CellState:
        """Advance the cells' clocks by so many rows (or lines) and batches, and refresh if due."""
        return self.cell._finish(seed, fixed, state, layout, rows, batches)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Rule(Config, abc.ABC):
    """An in-memory algorithm with its settings. Its kernels, `w`, are in device units."""

    device: Device | Cell = required(check_cell)
    pulses: Pulses = setting(Pulses(), check_pulses)
    count_pulses: bool = setting(False, checks.flag)

    pulses_rows: ClassVar[bool] = True
    """Whether each row becomes a pulse train."""
    plans_with_length: ClassVar[tuple[str, ...]] = ()
    """The settings whose `max_length` the algorithm itself uses, even if no pulse is sent."""

    # What an algorithm defines.

    @abc.abstractmethod
    def write(
        self,
        seed: Array,
        fixed: Fixed,
        state: AlgorithmState,
        batch: Batch,
        rate: Array,
        layout: Layout,
    ) -> AlgorithmState:
        """Return the state after a batch, whose rows have a rate of 1 if they count, and else 0.

        Arrays have the shape of `Layout.to_tiles`, and counters are scalars.
        """

    @property
    def stages(self) -> dict[str, Stage]:
        """The arrays by name. The first gets the rows, and the last holds the weights."""
        return {ONLY: Stage(as_cell(self.device), 1, self.pulses)}

    def restarted(self, state: AlgorithmState, like: Array) -> AlgorithmState:
        """Return the state with the algorithm's clocks, buffers and choppers at their start."""
        return state

    def with_rates(
        self, state: AlgorithmState, batch: Batch, rate: Array
    ) -> tuple[AlgorithmState, Batch]:
        """Return the state, and the batch with the rates at which the first array is written."""
        return state, batch.times(rate)

    def sign(self, state: AlgorithmState, name: str) -> Array | int:
        """Return the signs with which the values of the array `name` add to the weights."""
        return 1

    def take_change(
        self, state: AlgorithmState, change: Array | None
    ) -> tuple[AlgorithmState, Array | None]:
        """Return the state, and the part of a digital change that is to be made exactly."""
        return state, change

    def events(self, old: AlgorithmState, new: AlgorithmState, rows: Rows) -> cost_events.Events:
        """Return what an update cost besides its pulses, given the state before and after it."""
        return {"serial_trains": rows.real.sum(dtype=float) * self.pulses_rows}

    @property
    def has_varied_reads(self) -> bool:
        """Whether the algorithm reads through a periphery that has fixed variations."""
        return False

    @property
    def takes_lines_in_turn(self) -> bool:
        """Whether a line's treatment depends on how many lines its tile has."""
        return False

    # Settings.

    @property
    def first(self) -> Stage:
        """The array that gets the rows."""
        return next(iter(self.stages.values()))

    @property
    def slow(self) -> tuple[str, Stage]:
        """The array that holds the weights, with its name."""
        return list(self.stages.items())[-1]

    def checked(self) -> Self:
        """Return the rule, unless it has settings of pulses that no device gets."""
        for name, in_effect in self.pulses_in_effect().items():
            if (given := getattr(self, name)) != in_effect:
                raise ValueError(
                    f"{name} is {given}, but an Ideal device takes the exact change and gets no"
                    " pulses; leave it out, or use a device with steps, such as ConstantStep"
                )
        return self

    def pulses_in_effect(self) -> dict[str, Pulses]:
        """Return each `Pulses` setting that only Ideal devices get, without its idle fields."""
        first, *others = self.stages.values()
        found = {}
        for name, stages in {"pulses": [first], "transfer_pulses": others}.items():
            if stages and all(stage.is_ideal for stage in stages):
                given, default = getattr(self, name), getattr(type(self), name)
                used = {"engine": given.engine}
                used |= {"max_length": given.max_length} if name in self.plans_with_length else {}
                is_exact = given.scheme in WITHOUT_PULSES or given == Pulses(**used)
                found[name] = given if is_exact else default.replace(used)
        return found

    # Between the kernel and the device state.

    def init(self, key: Array, w: Array) -> DeviceState:
        """Draw a kernel's devices, and set them to `w`."""
        drawn: tuple[DeviceState, Array] = self._drawn(key, w)
        devices, peak = drawn
        for stage in self.stages.values():
            _check_steps(stage, w.dtype, 1.0 if checks.is_traced(peak) else float(peak))
        return devices

    @functools.partial(jax.jit, static_argnums=0)
    def _drawn(self, key: Array, w: Array) -> tuple[DeviceState, Array]:
        """Return what `init` does, and the largest magnitude of a weight, or 1."""
        fixed = {
            name: stage.cell._sample(jax.random.fold_in(key, i), w.shape)
            for i, (name, stage) in enumerate(reversed(self.stages.items()))
        }
        state = self._initial(jax.random.fold_in(key, len(fixed)), fixed, w)
        if self.has_varied_reads:
            seed = jax.random.bits(jax.random.fold_in(key, 2**16), w.shape[:-1], "uint32")
            state = dataclasses.replace(state, periphery=seed)
        return DeviceState(fixed, state), jnp.abs(w).max(initial=1)

    def _initial(self, key: Array, fixed: Fixed, w: Array) -> AlgorithmState:
        fixed = self._with_bounds_in_force(fixed)
        arrays = {name: stage.cell._initial(fixed[name], w) for name, stage in self.stages.items()}
        return self.stored(self.assign(prng.seeds(key), fixed, AlgorithmState(arrays), w))

    def zero_counts(self, like: Array) -> KernelCounts:
        """Return pulse counts of zero for a kernel, if pulses are counted."""
        zeros = functools.partial(jnp.zeros, like.shape, jnp.int32)
        return {
            name: {member: PulseCounts(zeros(), zeros()) for member in stage.cell.members}
            for name, stage in self.stages.items()
            if self.count_pulses
        }

    def abstract_state(
        self, shape: tuple[int, ...], dtype: DTypeLike
    ) -> tuple[DeviceState, KernelCounts]:
        """Return the shapes and types of a kernel's device state, and of its pulse counts."""

        def draw() -> tuple[DeviceState, KernelCounts]:
            w = jnp.zeros(shape, dtype)
            return self.init(jax.random.key(0), w), self.zero_counts(w)

        shapes: tuple[DeviceState, KernelCounts] = jax.eval_shape(draw)
        return shapes

    def assign(self, seed: Array, fixed: Fixed, state: AlgorithmState, w: Array) -> AlgorithmState:
        """Return the state with the weights set, and the algorithm back at its start."""
        state, arrays = self.restarted(state, w), {}
        for name, (cell, gain, _) in self.stages.items():
            target = w / gain if name == self.slow[0] else jnp.zeros_like(w)
            noise_seed = prng.fork(seed, name) if gain else None
            arrays[name] = cell._assign(noise_seed, fixed[name], state[name], target)
        return state.with_arrays(arrays)

    def restore(self, devices: DeviceState, w: Array) -> tuple[Fixed, AlgorithmState]:
        """Return the fixed parameters in force, and the whole state, made to agree with `w`."""
        fixed, state = self._with_bounds_in_force(devices.fixed), devices.state
        name, (cell, gain, _) = self.slow
        slow = cell._adopt(fixed[name], state[name], (w - self._rest(state)) / gain)
        return fixed, state.with_arrays({name: slow})

    def stored(self, state: AlgorithmState) -> AlgorithmState:
        """Return the part of a whole state that is kept between updates."""
        name, stage = self.slow
        return state.with_arrays({name: stage.cell._stored(state[name])})

    def weights(self, state: AlgorithmState) -> Array:
        """Return the kernel that a whole state stands for."""
        name, stage = self.slow
        return stage.gain * stage.cell._weights(state[name]) + self._rest(state)

    def targets(self, state: AlgorithmState, w: Array) -> dict[str, Array]:
        """Return the values that the slow array's devices need for the kernel to be `w`."""
        name, (cell, gain, _) = self.slow
        return cell._targets(state[name], (w - self._rest(state)) / gain)

    def _rest(self, state: AlgorithmState) -> Array | int:
        """Return what all arrays but the slow one add to the weights."""
        return sum(
            stage.gain * self.sign(state, name) * stage.cell._weights(state[name])
            for name, stage in list(self.stages.items())[:-1]
            if stage.gain
        )

    def _with_bounds_in_force(self, fixed: Fixed) -> Fixed:
        """Return the fixed parameters, with no bounds on arrays written in floating point."""

        def unbounded(parameters: DeviceArrays) -> DeviceArrays:
            infinite = jnp.full_like(parameters["w_max"], jnp.inf)
            return parameters | {"w_min": -infinite, "w_max": infinite}

        return fixed | {
            name: {member: unbounded(parameters) for member, parameters in fixed[name].items()}
            for name, stage in self.stages.items()
            if stage.pulses.scheme == "floating_point"
        }

    def each_device(
        self,
        change: Callable[[Array, Device, DeviceArrays, DeviceArrays, *Extra], DeviceArrays],
        seed: Array,
        fixed: Fixed,
        state: AlgorithmState,
        *extra: *Extra,
    ) -> AlgorithmState:
        """Apply `change(seed, device, parameters, state, *extra)` to each device of each array."""
        arrays = {
            name: stage.cell._each(change, prng.fork(seed, name), fixed[name], state[name], *extra)
            for name, stage in self.stages.items()
        }
        return state.with_arrays(arrays)

    # The engine.

    @functools.partial(jax.jit, static_argnums=0)
    @name_scopes.simulation
    def update(
        self,
        seed: Array,
        rows: Rows,
        devices: DeviceState,
        w: Array,
        change: Array | None,
        scale: Array | None,
        rate: Array,
    ) -> Updated:
        """Write one batch of rows to one layer, and a digital `change` if there is one.

        `w` and `change` are in device units, and the weight scales `scale` take the rows to those.
        If any input is not finite, or the rate is negative, the kernel is NaN and the state is
        unchanged.
        """
        seed, devices, w, rows, rate = replicas.alike((seed, devices, w, rows, rate), change, scale)
        fixed, start = self.restore(devices, w)
        batch = Batch.of(
            prng.fork(seed, "rows"), rows.x, rows.d, rows.real, rows.layout, self.pulses, scale
        )
        is_valid = (jnp.isfinite(batch.x_max) & jnp.isfinite(batch.d_max)).all()
        is_valid &= jnp.isfinite(rate) & (rate >= 0)
        if change is not None:
            is_valid &= jnp.isfinite(change).all()
        batch, rate = batch.times(is_valid & (rate > 0)), jnp.where(is_valid, rate, 0)
        start, change = self.take_change(_with_counts(start, self.zero_counts(w)), change)

        def write(fixed: Fixed, state: AlgorithmState) -> AlgorithmState:
            return self._write_whole_tiles(seed, fixed, state, batch, rate, rows.layout)

        state = on_tiles(write, rows.layout, fixed, start)
        if rows.mask is not None:  # A mask of 0 undoes the pulses, and any other scales their sum.
            state = state.with_arrays(choose(rows.mask == 0, start.arrays, state.arrays))
            correction = (rows.mask - 1) * (self.weights(state) - self.weights(start))
            change = correction if change is None else correction + change
        if change is not None:
            name, (cell, gain, _) = self.slow
            state = state.with_arrays({name: cell._shift(fixed[name], state[name], change / gain)})
        state = self.each_device(physics.relaxed, prng.fork(seed, "idle"), fixed, state)

        state, counts = _without_counts(state) if self.count_pulses else (state, {})
        stored = self.stored(state)
        chex.assert_trees_all_equal_shapes(stored, devices.state)
        keep = functools.partial(map_arrays, functools.partial(jnp.where, is_valid))
        if self.pulses_rows:
            # Rows without a rate have changed no buffer, and a choice would copy it.
            stored = stored.with_arrays(keep(stored.arrays, devices.state.arrays))
        else:
            stored = keep(stored, devices.state)
        return jnp.where(is_valid, self.weights(state), jnp.nan), stored, counts

    def _write_whole_tiles(
        self,
        seed: Array,
        fixed: Fixed,
        state: AlgorithmState,
        batch: Batch,
        rate: Array,
        layout: Layout,
    ) -> AlgorithmState:
        """Call `write`, with idle lines for those of a kernel or bias that shares the last tile."""
        if not self.takes_lines_in_turn or not any(layout.shared):
            return self.write(seed, fixed, state, batch, rate, layout)
        whole, size, before = layout.whole(), layout.inputs.shape[1], layout.shared[0]
        idle = (before, whole.inputs.shape[1] - size - before)
        fixed, state = jax.tree.map(
            lambda a: jnp.pad(a, [(0, 0), idle, *[(0, 0)] * 3], "edge") if a.ndim else a,
            (fixed, state),
        )
        batch = dataclasses.replace(batch, x=jnp.pad(batch.x, [*[(0, 0)] * 4, idle]))
        state = self.write(seed, fixed, state, batch, rate, whole)
        return map_arrays(lambda a: a[:, before : before + size] if a.ndim else a, state)

    def reported(
        self, path: str, w: Array, counts: KernelCounts, events: cost_events.Events
    ) -> Array:
        """Return `w`, and report an update's pulses and other events to `ja.costs`."""
        pulses = sum(a.sum(dtype=float) for a in jax.tree.leaves(counts))
        arrays = tuple(stage.devices_per_weight for stage in self.stages.values())
        return cost_events.reported(path, {"pulses": pulses} | events, w, arrays)


def _with_counts(state: AlgorithmState, counts: KernelCounts) -> AlgorithmState:
    """Put pulse counts among the devices' states, where the pulse engine adds to them."""
    for name, members in counts.items():
        devices = {member: state[name][member] | vars(count) for member, count in members.items()}
        state = state.with_arrays({name: state[name].with_devices(devices)})
    return state


def _without_counts(state: AlgorithmState) -> tuple[AlgorithmState, KernelCounts]:
    """Take the pulse counts out of the devices' states."""
    state = jax.tree.map(lambda a: a, state)  # New dicts, which can be popped from.
    counts = {
        name: {
            member: PulseCounts(**{counter: device.pop(counter) for counter in COUNTERS})
            for member, device in array.devices.items()
        }
        for name, array in state.arrays.items()
    }
    return state, counts


def counted_between(old: Array, new: Array, rows: Rows, wrap: int) -> Array:
    """Return how far a counter that wraps round has moved, summed over stacked layers."""
    moved = ((new - old) % wrap).reshape(*rows.stack, -1)[..., 0]
    return moved.sum(dtype=float)


def dotted_names(tree: Fixed | AlgorithmState | KernelCounts) -> dict[str, Array]:
    """Return the leaves under the dotted names that `ja.probe` shows, such as "fast.step_up"."""
    leaves = jax.tree.leaves_with_path(tree)
    return {".".join(k.key for k in keys if k.key != ONLY): leaf for keys, leaf in leaves}


def _check_steps(stage: Stage, dtype: np.dtype, largest: float) -> None:
    """Refuse steps that rounding would change by over 3 %, at a weight that they may reach."""
    for device in stage.devices:
        reach = min(max(abs(device.w_min), abs(device.w_max)), largest)
        least = 16 * float(jnp.finfo(dtype).eps) * reach
        is_pulsed = not isinstance(device, Ideal) and stage.pulses.scheme not in WITHOUT_PULSES
        if is_pulsed and device.step < least:
            raise ValueError(
                f"step is {device.step:g}, which {dtype} rounds away on a weight of {reach:g};"
                f" use {least:.2g} or more, narrower bounds, an Ideal device, or float64 weights"
            )


def check_rate(name: str, value: object) -> Array | float:
    """Return a learning rate, refusing a concrete one that is negative or not finite."""
    if checks.is_traced(value) and isinstance(value, Array):
        return value
    return checks.number(name, value, at_least=0)


def check_dtype(name: str, dtype: DTypeLike) -> None:
    """Refuse weights too narrow to register a small step."""
    if dtype not in (jnp.float32, jnp.float64):
        raise TypeError(
            f"{name} has dtype {dtype}, in which small steps vanish; keep it in float32"
            " (param_dtype=), and narrow the activations with dtype="
        )

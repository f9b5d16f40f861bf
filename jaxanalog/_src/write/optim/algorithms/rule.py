"""What all in-memory algorithms do with one kernel, around their own way of writing it."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree, choose
from jaxanalog._src.base.frozen_config import Config, required, setting
from jaxanalog._src.base.jax import replicas
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.read import cost_events
from jaxanalog._src.traces.row_batches import Rows
from jaxanalog._src.write.cells.cell import ONLY, Cell, as_cell, check_cell
from jaxanalog._src.write.pulses.drives import Batch
from jaxanalog._src.write.pulses.engine import COUNTERS
from jaxanalog._src.write.pulses.pulse_config import WITHOUT_PULSES, Pulses, check_pulses


class Hidden(NamedTuple):
    """What lies behind one kernel: the devices' fixed parameters, and all that changes.

    Each has an entry for each array, and within that one for each device of a cell. The state
    leaves out what can be worked out from the kernel.
    """

    fixed: Tree
    state: Tree


class Stage(NamedTuple):
    """An array: its cells, the gain with which it adds to the weights, and how it is written."""

    cell: Cell
    gain: float
    pulses: Pulses


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Rule(Config, abc.ABC):
    """An algorithm with its settings."""

    device: Device | Cell = required(check_cell)
    pulses: Pulses = setting(Pulses(), check_pulses)
    count_pulses: bool = setting(False, checks.flag)

    pulses_rows: ClassVar[bool] = True
    """Whether each row becomes a pulse train."""
    plans_with_length: ClassVar[tuple[str, ...]] = ()
    """The settings whose `max_length` the algorithm itself uses, even if no pulse is sent."""

    def checked(self) -> Self:
        """Return the rule, unless it has settings of pulses that no device gets."""
        for name, acting in self.acting_pulses().items():
            if (given := getattr(self, name)) != acting:
                raise ValueError(
                    f"{name} is {given}, but an Ideal device takes the exact change and gets no"
                    " pulses; leave it out, or use a device with steps, such as ConstantStep"
                )
        return self

    def acting_pulses(self) -> dict[str, Pulses]:
        """Return each setting of pulses that only Ideal devices get, less what is then idle."""
        first, *others = self.stages.values()
        found = {}
        for name, stages in {"pulses": [first], "transfer_pulses": others}.items():
            devices = [device for stage in stages for device, _ in stage.cell.members.values()]
            if devices and all(isinstance(device, Ideal) for device in devices):
                given, usual = getattr(self, name), getattr(type(self), name)
                kept = {"engine": given.engine}
                kept |= {"max_length": given.max_length} if name in self.plans_with_length else {}
                is_exact = given.scheme in WITHOUT_PULSES or given == Pulses(**kept)
                found[name] = given if is_exact else usual.replace(kept)
        return found

    @property
    def stages(self) -> dict[str, Stage]:
        """The arrays by name. The last holds the weights."""
        return {ONLY: Stage(as_cell(self.device), 1, self.pulses)}

    @property
    def slow(self) -> tuple[str, Stage]:
        """The array that holds the weights, with its name."""
        return list(self.stages.items())[-1]

    def extras(self, like: Array) -> Tree:
        """Return the initial state besides the arrays."""
        return {}

    @abc.abstractmethod
    def write(
        self, seed: Array, fixed: Tree, state: Tree, batch: Batch, rate: Array, layout: Layout
    ) -> Tree:
        """Return the state after a batch, whose rows have a rate of 1 if they count, and else 0.

        Arrays have the shape of `Layout.to_tiles`, and counters are scalars.
        """

    def rated(self, state: Tree, batch: Batch, rate: Array) -> tuple[Tree, Batch]:
        """Return the state, and the batch with the rates at which the first array is written."""
        return state, batch.times(rate)

    def sign(self, state: Tree, name: str) -> Array | int:
        """Return the signs with which an array's values add to the weights."""
        return 1

    def init(self, key: Array, w: Array) -> Hidden:
        """Draw the devices, and set them to `w`."""
        for stage in self.stages.values():
            _check_steps(stage, w)
        fixed = {
            name: stage.cell._sample(jax.random.fold_in(key, i), w.shape)
            for i, (name, stage) in enumerate(reversed(self.stages.items()))
        }
        state = self._start(jax.random.fold_in(key, len(fixed)), fixed, w)
        if self._has_varied_reads:  # Like a counter, this seed lacks only the last axis.
            state["periphery"] = jax.random.bits(
                jax.random.fold_in(key, 2**16), w.shape[:-1], "uint32"
            )
        return Hidden(fixed, state)

    @property
    def _has_varied_reads(self) -> bool:
        """Whether the algorithm reads through a periphery that has fixed variations."""
        return False

    @functools.partial(jax.jit, static_argnums=0)
    def _start(self, key: Array, fixed: Tree, w: Array) -> Tree:
        fixed = self._usable(fixed)
        state = {name: s.cell._initial(fixed[name], w) for name, s in self.stages.items()}
        return self.stored(self.assign(prng.seeds(key), fixed, state, w))

    def assign(self, seed: Array, fixed: Tree, state: Tree, w: Array) -> Tree:
        """Return the state with the weights set, and the algorithm back at its start."""
        state = state | self.extras(w)
        for name, (cell, gain, _) in self.stages.items():
            target = w / gain if name == self.slow[0] else jnp.zeros_like(w)
            noise = prng.fork(seed, name) if gain else None
            state[name] = cell._assign(noise, fixed[name], state[name], target)
        return state

    def restore(self, hidden: Hidden, w: Array) -> tuple[Tree, Tree]:
        """Return the parameters and the whole state. The kernel is the truth about the weights."""
        fixed, state = self._usable(hidden.fixed), hidden.state
        name, (cell, gain, _) = self.slow
        return fixed, state | {
            name: cell._adopt(fixed[name], state[name], (w - self._rest(state)) / gain)
        }

    def stored(self, state: Tree) -> Tree:
        """Return the part of the state that is kept between updates."""
        name, stage = self.slow
        return state | {name: stage.cell._stored(state[name])}

    def weights(self, state: Tree) -> Array:
        """Return the kernel of a whole state."""
        name, stage = self.slow
        return stage.gain * stage.cell._weights(state[name]) + self._rest(state)

    def _rest(self, state: Tree) -> Array | int:
        """Return what the other arrays add to the weights."""
        return sum(
            stage.gain * self.sign(state, name) * stage.cell._weights(state[name])
            for name, stage in list(self.stages.items())[:-1]
            if stage.gain
        )

    def _usable(self, fixed: Tree) -> Tree:
        """Lift the bounds of the arrays that are written in floating point."""

        def lifted(own: Tree) -> Tree:
            far = jnp.full_like(own["w_max"], jnp.inf)
            return own | {"w_min": -far, "w_max": far}

        return fixed | {
            name: {member: lifted(own) for member, own in fixed[name].items()}
            for name, stage in self.stages.items()
            if stage.pulses.scheme == "floating_point"
        }

    def each_device(
        self, change: Callable[..., Tree], seed: Array, fixed: Tree, state: Tree, *more: Any
    ) -> Tree:
        """Apply `change(seed, device, own, state, *more)` to each device of each array."""
        return state | {
            name: stage.cell._each(change, prng.fork(seed, name), fixed[name], state[name], *more)
            for name, stage in self.stages.items()
        }

    def events(self, old: Tree, new: Tree, rows: Rows) -> cost_events.Events:
        """Return what an update did besides its pulses, from the stored states around it."""
        return {"serial_trains": rows.real.sum(dtype=float) * self.pulses_rows}

    def reported(self, path: str, w: Array, counts: Tree, events: cost_events.Events) -> Array:
        """Return `w`, and report an update's pulses and other events."""
        pulses = sum(a.sum(dtype=float) for a in jax.tree.leaves(counts))
        arrays = tuple(map(devices_of, self.stages.values()))
        return cost_events.reported(path, {"pulses": pulses} | events, w, arrays)

    @functools.partial(jax.jit, static_argnums=0)
    @cost_events.simulation
    def update(
        self,
        seed: Array,
        hidden: Hidden,
        w: Array,
        rows: Rows,
        rate: Array,
        change: Array | None,
        scale: Array | None = None,
    ) -> tuple[Array, Tree, Tree]:
        """Write one batch, and an exact `change` if there is one.

        `w` and `change` are in device units, and `scale` takes the rows to those. Return the
        kernel, the state to store, and the pulse counts. If any input is not finite, or the rate is
        negative, the kernel is NaN and the state is unchanged.
        """
        seed, hidden, w, rows, rate = replicas.alike((seed, hidden, w, rows, rate), change, scale)
        fixed, start = self.restore(hidden, w)
        batch = Batch.of(
            prng.fork(seed, "rows"), rows.x, rows.d, rows.real, rows.layout, self.pulses, scale
        )
        is_valid = (jnp.isfinite(batch.x_max) & jnp.isfinite(batch.d_max)).all()
        is_valid &= jnp.isfinite(rate) & (rate >= 0)
        if change is not None:
            is_valid &= jnp.isfinite(change).all()
        batch, rate = batch.times(is_valid & (rate > 0)), jnp.where(is_valid, rate, 0)
        start, change = self.take_change(self._with_counters(start), change)

        state = on_tiles(
            lambda fixed, state: self._write_shared(seed, fixed, state, batch, rate, rows.layout),
            rows.layout,
            fixed,
            start,
        )
        if rows.mask is not None:
            state |= {
                name: choose(rows.mask == 0, start[name], state[name]) for name in self.stages
            }
            rest = (rows.mask - 1) * (self.weights(state) - self.weights(start))
            change = rest if change is None else rest + change
        if change is not None:
            name, (cell, gain, _) = self.slow
            state[name] = cell._shift(fixed[name], state[name], change / gain)
        state = self.each_device(physics.relaxed, prng.fork(seed, "idle"), fixed, state)

        state, counts = self._without_counters(state)
        kept = jax.tree.map(
            functools.partial(jnp.where, is_valid), self.stored(state), hidden.state
        )
        return jnp.where(is_valid, self.weights(state), jnp.nan), kept, counts

    @property
    def _takes_turns(self) -> bool:
        """Whether a line's treatment depends on how many lines its tile has."""
        return False

    def _write_shared(
        self, seed: Array, fixed: Tree, state: Tree, batch: Batch, rate: Array, layout: Layout
    ) -> Tree:
        """Like `write`. Idle lines stand in for those of the parameter that shares the tile."""
        if not self._takes_turns or not any(layout.shared):
            return self.write(seed, fixed, state, batch, rate, layout)
        whole, size, before = layout.whole(), layout.inputs.shape[1], layout.shared[0]
        more = (before, whole.inputs.shape[1] - size - before)
        fixed, state = jax.tree.map(
            lambda a: jnp.pad(a, [(0, 0), more, *[(0, 0)] * 3], "edge") if a.ndim else a,
            (fixed, state),
        )
        batch = dataclasses.replace(batch, x=jnp.pad(batch.x, [*[(0, 0)] * 4, more]))
        state = self.write(seed, fixed, state, batch, rate, whole)
        return jax.tree.map(lambda a: a[:, before : before + size] if a.ndim else a, state)

    def take_change(self, state: Tree, change: Array | None) -> tuple[Tree, Array | None]:
        """Return the state, and the part of a change that is to be made exactly."""
        return state, change

    def no_pulses(self, like: Array) -> Tree:
        """Return pulse counts of zero, if pulses are counted."""
        return {
            name: {
                member: {counter: jnp.zeros(like.shape, jnp.int32) for counter in COUNTERS}
                for member in stage.cell.members
            }
            for name, stage in self.stages.items()
            if self.count_pulses
        }

    def _with_counters(self, state: Tree) -> Tree:
        return state | {
            name: state[name] | {member: state[name][member] | own for member, own in cell.items()}
            for name, cell in self.no_pulses(self.weights(state)).items()
        }

    def _without_counters(self, state: Tree) -> tuple[Tree, Tree]:
        state, counts = jax.tree.map(lambda a: a, state), self.no_pulses(self.weights(state))
        for name, cell in counts.items():
            for member in cell:
                cell[member] = {counter: state[name][member].pop(counter) for counter in COUNTERS}
        return state, counts


def _check_steps(stage: Stage, w: Array) -> None:
    """Refuse steps that rounding would change by over 3 %, at a weight that they may reach."""
    peak = jnp.abs(w).max(initial=1)
    largest = 1.0 if checks.is_traced(peak) else float(peak)
    for device, _ in stage.cell.members.values():
        reach = min(max(abs(device.w_min), abs(device.w_max)), largest)
        least = 16 * float(jnp.finfo(w.dtype).eps) * reach
        is_pulsed = not isinstance(device, Ideal) and stage.pulses.scheme not in WITHOUT_PULSES
        if is_pulsed and device.step < least:
            raise ValueError(
                f"step is {device.step:g}, which {w.dtype} rounds away on a weight of {reach:g};"
                f" use {least:.2g} or more, narrower bounds, an Ideal device, or float64 weights"
            )


def devices_of(stage: Stage) -> int:
    """Return the devices of a weight on an array. A lone one has a reference beside it."""
    return max(2, len(stage.cell.members))


def advance(old: Array, new: Array, rows: Rows, wrap: int) -> Array:
    """Return how far a counter has moved, summed over stacked layers."""
    moved = ((new - old) % wrap).reshape(*rows.stack, -1)[..., 0]
    return moved.sum(dtype=float)


def tiled(layout: Layout, tree: Tree) -> Tree:
    """Return arrays by tile, and counters as scalars."""
    return jax.tree.map(
        lambda a: layout.to_tiles(a) if a.shape == layout.shape else a.ravel()[0], tree
    )


def on_tiles(
    change: Callable[[Tree, Tree], Tree], layout: Layout, fixed: Tree, state: Tree
) -> Tree:
    """Return `change(fixed, state)`, which sees both as `tiled` gives them."""

    def back(new: Array, old: Array) -> Array:
        return layout.from_tiles(new) if new.ndim else jnp.broadcast_to(new, old.shape)

    return jax.tree.map(back, change(tiled(layout, fixed), tiled(layout, state)), state)


def by_name(tree: Tree) -> dict[str, Any]:
    """Return the leaves under dotted names, such as "fast.step_up"."""
    leaves = jax.tree.leaves_with_path(tree)
    return {".".join(k.key for k in keys if k.key != ONLY): leaf for keys, leaf in leaves}


def check_rate(name: str, value: Any) -> Any:
    """Return a learning rate, refusing a concrete one that is negative or not finite."""
    return value if checks.is_traced(value) else checks.number(name, value, at_least=0)


def check_dtype(name: str, dtype: Any) -> None:
    """Refuse weights too narrow to register a small step."""
    if dtype not in (jnp.float32, jnp.float64):
        raise TypeError(
            f"{name} has dtype {dtype}, in which small steps vanish; keep it in float32"
            " (param_dtype=), and narrow the activations with dtype="
        )

"""Mixed precision: a digital optimizer, whose updates reach the devices in whole steps."""

import dataclasses
import math
from collections.abc import Collection
from typing import Literal

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import PyTree, abs_max, when
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.base.layout import Layout, Split
from jaxanalog._src.base.quantization import ROUNDINGS, Rounding, level
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read import cost_events
from jaxanalog._src.read.line_reads import AXES, Selection, sizes_of
from jaxanalog._src.traces.paths import content, map_parameters, parameters, with_content
from jaxanalog._src.traces.row_batches import Rows, dense
from jaxanalog._src.traces.trace import digital_part, no_rows, rows_of
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.device_state import ONLY, AlgorithmState, Fixed, counter
from jaxanalog._src.write.optim.algorithms.rule import Rule, counted_between
from jaxanalog._src.write.optim.analog_parameters import all_updates, digital_floats, float_part
from jaxanalog._src.write.optim.pulsed_state import PulsedState
from jaxanalog._src.write.optim.stacked_layers import per_layer
from jaxanalog._src.write.optim.transformation import (
    Transformation,
    check_optimizer,
    checked_update,
    device_initializer,
    make_rule,
    step_seed,
    write_all,
)
from jaxanalog._src.write.pulses.drives import Batch, LineWrite

_MOST_STEPS = 2.0**100
"""So many steps fill any train, and more could overflow."""


def mixed_precision(
    inner: optax.GradientTransformation,
    device: Device | Cell,
    *,
    key: Array,
    device_key: Array | None = None,
    digital: optax.GradientTransformation | None = None,
    **settings: object,
) -> Transformation:
    """Add up any optimizer's updates in a digital buffer, and pulse the whole steps in it.

        buffer <- buffer + inner's update of the gradient x.T @ d
        n = trunc(buffer / threshold);  buffer <- buffer - n threshold

    The buffer is in device units. Each line is then written, open loop, with a train for
    `n threshold`. Source: Nandakumar et al., Front. Neurosci. 14, 406 (2020).

    Args:
        inner: Any optax optimizer. It also trains the digital parameters, in one tree with the
            analog ones, unless `digital` is given.
        device: The kind of device or cell that holds each analog weight.
        key: The source of the pulses, and of the devices unless `device_key` is given.
        device_key: The source of the devices: the same key gives the same chip.
        digital: The optimizer of the digital parameters, if not `inner`.
        **settings: The keyword arguments below, and `ja.optim.sgd`'s `pulses` and `count_pulses`.

    Keyword Args:
        threshold: The content that is worth a write, in device units; the device's nominal step.
        write_scale: A factor on what is written; 1.
        transfer_period: The batches between transfers, or 0 for none; 1.
        transfer_lines: Whether a train writes one of the "outputs", or one of the "inputs".
        lines_per_transfer: Consecutive lines of each tile in one transfer; by default all.
        transfer_order: Whether a transfer starts at the next line, "sequential", or a "random" one.
        input_levels: Round each row's inputs to this odd number of levels, which span its largest
            one on each tile; None.
        error_levels: Round each row's errors to this odd number of levels, which span its largest
            one on each tile; None.
        input_rounding: How inputs are rounded, "stochastic" or "nearest".
        error_rounding: How errors are rounded, "stochastic" or "nearest".
    """
    rule = make_rule(MixedPrecision, device, settings)
    draw_devices, first = device_initializer(rule, key, device_key), check_optimizer("inner", inner)
    optimizers = [first] if digital is None else [first, check_optimizer("digital", digital)]

    def parts(tree: PyTree, analog: Collection[str]) -> list[PyTree]:
        """Return the part of a tree that each of the optimizers trains."""
        if digital is None:
            return [float_part(tree)]
        return [float_part(tree, lambda path: path in analog), digital_floats(tree, analog)]

    def init(params: PyTree) -> PulsedState:
        state = draw_devices(params)
        pairs = zip(optimizers, parts(params, state.hidden), strict=True)
        return dataclasses.replace(state, digital=tuple(tx.init(part) for tx, part in pairs))

    def update(
        grads: PyTree, state: PulsedState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PulsedState]:
        in_force, traces = checked_update(rule, grads, state, params)
        assert isinstance(in_force, MixedPrecision)
        rows = {path: rows_of(trace) for path, trace in traces.items()}

        def of_layer(seed: Array, rows: Rows, _: None, like: Array) -> Array:
            return in_force.gradient(seed, rows).astype(like.dtype)

        def gradient(path: str, parameter: PyTree, grad: PyTree) -> PyTree:
            if path not in traces:
                return grad
            trace, seed = traces[path], prng.fork(step_seed(state), path, "x")
            w = content(parameter)
            value = per_layer(of_layer, w, seed, rows[path], None, jnp.zeros_like(w))
            value = value if (rest := digital_part(trace)) is None else value + rest
            return with_content(parameter, value.astype(w.dtype))

        grads = map_parameters(gradient, params, grads)
        each = zip(
            optimizers, parts(grads, traces), state.digital, parts(params, traces), strict=True
        )
        results = (tx.update(traces, *arguments, **extra) for tx, *arguments in each)
        updates, states = zip(*results, strict=True)
        wanted = parameters(updates[0])
        writes = {
            path: (no_rows(used.layout, used.stack), content(wanted[path]))
            for path, used in rows.items()
        }
        changes, state = write_all(in_force, state, params, writes, 1.0)
        state = dataclasses.replace(state, digital=states)
        return all_updates(params, changes, updates[-1], pulsed=traces), state

    return Transformation(init, update)


def _levels(name: str, value: object) -> int:
    """Return `value` if it is an odd number of levels."""
    levels = checks.integer(name, value, at_least=3, at_most=2**24)
    if levels % 2 == 0:
        raise ValueError(f"{name} is {levels}, which has no level at zero; use {levels + 1}")
    return levels


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MixedPrecision(Rule):
    """The settings of `ja.optim.mixed_precision`, and its transfers from the buffer."""

    threshold: float | None = setting(None, checks.number, above=0)
    write_scale: float = setting(1.0, checks.number, above=0)
    transfer_period: int = setting(1, checks.integer, at_least=0, at_most=2**30)
    transfer_lines: Literal["inputs", "outputs"] = setting(
        "outputs", checks.choice, options=tuple(AXES)
    )
    lines_per_transfer: int | None = setting(None, checks.integer, at_least=1, at_most=2**15)
    transfer_order: Literal["sequential", "random"] = setting(
        "sequential", checks.choice, options=("sequential", "random")
    )
    input_levels: int | None = setting(None, _levels)
    error_levels: int | None = setting(None, _levels)
    input_rounding: Rounding = setting("stochastic", checks.choice, options=ROUNDINGS)
    error_rounding: Rounding = setting("stochastic", checks.choice, options=ROUNDINGS)

    pulses_rows = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_idle("transfer_order", "lines_per_transfer", bool(self.lines_per_transfer))
        self._refuse_idle("input_rounding", "input_levels", bool(self.input_levels))
        self._refuse_idle("error_rounding", "error_levels", bool(self.error_levels))

    @property
    def takes_lines_in_turn(self) -> bool:
        return bool(self.lines_per_transfer) and self.transfer_lines == "inputs"

    def restarted(self, state: AlgorithmState, like: Array) -> AlgorithmState:
        return dataclasses.replace(
            state,
            since_transfer={0: counter(like)},
            transfers={0: counter(like)},
            buffer={0: jnp.zeros_like(like)},
        )

    def gradient(self, seed: Array, rows: Rows) -> Array:
        """Return the gradient of one layer's rows, once they have been rounded."""
        layout = rows.layout
        x = _rounded(
            prng.fork(seed, 0), rows.x, layout.inputs, self.input_levels, self.input_rounding
        )
        d = layout.by_group(rows.d)
        d = _rounded(prng.fork(seed, 1), d, layout.outputs, self.error_levels, self.error_rounding)
        return dense(x, d.reshape(rows.d.shape), rows.mask, layout, lax.Precision.HIGHEST)

    def take_change(
        self, state: AlgorithmState, change: Array | None
    ) -> tuple[AlgorithmState, None]:
        assert change is not None
        buffer = state.buffer[0] + jnp.where(jnp.isfinite(change), change, 0)
        return dataclasses.replace(state, buffer={0: buffer}), None

    def events(self, old: AlgorithmState, new: AlgorithmState, rows: Rows) -> cost_events.Events:
        layout = rows.layout.whole() if self.takes_lines_in_turn else rows.layout
        size = int(sizes_of(layout, AXES[self.transfer_lines]).max())
        lines = counted_between(old.transfers[0], new.transfers[0], rows, _wrap(size))
        lines *= min(self.lines_per_transfer or size, size)
        sums = math.prod(rows.stack) * math.prod(rows.layout.whole().shape)
        return {
            "transfers": lines * layout.tiles,
            "serial_trains": lines,
            "digital_operations": float(sums),
        }

    def write(
        self,
        seed: Array,
        fixed: Fixed,
        state: AlgorithmState,
        batch: Batch,
        rate: Array,
        layout: Layout,
    ) -> AlgorithmState:
        if self.transfer_period <= 1:
            return self._transfer(seed, fixed, state, layout) if self.transfer_period else state
        elapsed = (state.since_transfer[0] + 1) % self.transfer_period
        state = dataclasses.replace(state, since_transfer={0: elapsed})
        return when(elapsed == 0, lambda state: self._transfer(seed, fixed, state, layout), state)

    def _transfer(
        self, seed: Array, fixed: Fixed, state: AlgorithmState, layout: Layout
    ) -> AlgorithmState:
        """Write the whole steps in the buffer of the lines whose turn it is."""
        axis, stage = AXES[self.transfer_lines], self.first
        sizes, lines = sizes_of(layout, axis), Selection.all(layout, axis)
        size = int(sizes.max())
        count = min(self.lines_per_transfer or size, size)
        if count < size:
            first = state.transfers[0] % sizes * count % sizes
            if self.transfer_order == "random":
                first = jnp.int32(sizes * prng.uniform_like(prng.fork(seed, "line"), sizes))
            lines = Selection.following(first, count, count, layout, axis)

        threshold = self.threshold or stage.cell.nominal_step
        line_parameters, cells, buffer = lines.take((fixed[ONLY], state[ONLY], state.buffer[0]))
        buffer = jnp.clip(buffer, -_MOST_STEPS * threshold, _MOST_STEPS * threshold)
        steps, rate = jnp.trunc(buffer / threshold), threshold * self.write_scale
        drive = LineWrite(prng.fork(seed, "trains"), self.pulses, axis, steps, rate, lines.order)
        cells = stage.send(prng.fork(seed, "write"), line_parameters, cells, drive)
        array, buffer = lines.put(
            (state[ONLY], state.buffer[0]), (cells, buffer - steps * threshold)
        )
        array = stage.finish(seed, fixed[ONLY], array, layout, jnp.int32(count), jnp.int32(1))
        transfers = (state.transfers[0] + 1) % _wrap(size)
        return dataclasses.replace(
            state, arrays={ONLY: array}, buffer={0: buffer}, transfers={0: transfers}
        )


def _wrap(size: int) -> int:
    """Return the count of transfers at which to start again: whole sweeps of `size` lines."""
    return 2**30 // size * size


def _rounded(seed: Array, a: Array, split: Split, levels: int | None, rounding: Rounding) -> Array:
    """Round `a[rows, groups, lines]` to levels that span each row's largest value on each tile."""
    if levels is None:
        return a
    a = split.apply(a, 2)
    width = abs_max(a, -1)[..., None] / (levels // 2)
    draws = prng.uniform_like(seed, a) if rounding == "stochastic" else None
    steps = jnp.clip(level(a / jnp.where(width == 0, 1, width), draws), -(levels // 2), levels // 2)
    return split.undo(steps * width, 2)

"""Mixed precision: a digital optimizer, whose updates reach the devices in whole steps."""

import dataclasses
import math
from typing import Any, Literal

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree, abs_max, when
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.base.layout import Layout, Split
from jaxanalog._src.base.quantization import ROUNDINGS, Rounding, level
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read import cost_events
from jaxanalog._src.read.line_selection import AXES, Selection, sizes_of
from jaxanalog._src.traces.paths import content, map_parameters, parameters, with_content
from jaxanalog._src.traces.row_batches import Rows, dense
from jaxanalog._src.traces.trace import no_rows
from jaxanalog._src.write.cells.cell import ONLY, Cell, counter
from jaxanalog._src.write.optim.algorithms.rule import Rule, advance
from jaxanalog._src.write.optim.leaves import all_updates, digital_part, float_part
from jaxanalog._src.write.optim.pulsed_state import PulsedState
from jaxanalog._src.write.optim.transformation import (
    Transformation,
    check_optimizer,
    make_rule,
    per_layer,
    starter,
    step_seed,
    traces_for,
    write_all,
)
from jaxanalog._src.write.pulses.drives import Batch, LineWrite

_MOST = 2.0**100
"""So many steps fill any train, and more could overflow."""


def mixed_precision(
    inner: optax.GradientTransformation,
    device: Device | Cell,
    *,
    key: Array,
    device_key: Array | None = None,
    digital: optax.GradientTransformation | None = None,
    **settings: Any,
) -> Transformation:
    """Add up any optimizer's updates in a digital buffer, and pulse the whole steps in it.

        buffer <- buffer + inner's update of the gradient x.T @ d
        n = trunc(buffer / threshold);  buffer <- buffer - n threshold

    Each line is then written, open loop, with a train for `n threshold`. Source: Nandakumar et al.,
    Front. Neurosci. 14, 406 (2020).

    Args:
        inner: Any optax optimizer. It also trains the digital parameters, in one tree with the
            analog ones, unless `digital` is given.
        device: As in `sgd`, and so are the other arguments.

    Keyword Args:
        threshold: The content that is worth a write, in weight units; the device's nominal step.
        write_scale: A factor on what is written; 1.
        transfer_period: The batches between transfers, or 0 for none; 1.
        transfer_lines: Whether a train writes one of the "outputs", or one of the "inputs".
        lines_per_transfer: Consecutive lines of each tile in one transfer; by default all.
        transfer_order: Whether a transfer starts at the next line, "sequential", or a "random" one.
        input_levels: Round each row's inputs to this odd number of levels, which span its largest
            one on each tile; None.
        error_levels: The same for the errors.
        input_rounding: "stochastic" or "nearest".
        error_rounding: The same for the errors.
    """
    rule = make_rule(MixedPrecision, device, settings)
    start, inner = starter(rule, key, device_key), check_optimizer("inner", inner)
    optimizers = [inner] if digital is None else [inner, check_optimizer("digital", digital)]

    def parts(tree: Any, analog: Any) -> list[Any]:
        if digital is None:
            return [float_part(tree, lambda path: True)]
        return [float_part(tree, lambda path: path in analog), digital_part(tree, analog)]

    def init(params: Any) -> PulsedState:
        state = start(params)
        own = zip(optimizers, parts(params, state.hidden), strict=True)
        return dataclasses.replace(state, digital=tuple(tx.init(part) for tx, part in own))

    def update(grads: Any, state: PulsedState, params: Any = None, **extra: Any) -> tuple:
        acting, traces = traces_for(rule, grads, state, params)

        def gradient(path: str, parameter: Any, grad: Any) -> Any:
            if path not in traces:
                return grad
            trace, seed = traces[path], prng.fork(step_seed(state, path), "x")
            value = per_layer(acting.gradient, content(parameter), seed, trace._rows)
            value = value if trace._digital is None else value + trace._digital
            return with_content(parameter, value.astype(content(parameter).dtype))

        grads = map_parameters(gradient, params, grads)
        each = zip(
            optimizers, parts(grads, traces), state.digital, parts(params, traces), strict=True
        )
        results = (tx.update(traces, *args, **extra) for tx, *args in each)
        updates, states = zip(*results, strict=True)
        wanted = parameters(updates[0])
        writes = {
            path: (no_rows(trace._sealed.layout, trace._sealed.stack), content(wanted[path]))
            for path, trace in traces.items()
        }
        changes, state = write_all(acting, state, params, writes, 1.0)
        state = dataclasses.replace(state, digital=states)
        return all_updates(params, changes, updates[-1], pulsed=traces), state

    return Transformation(init, update)


def _levels(name: str, value: Any) -> int:
    levels = checks.integer(name, value, at_least=3, at_most=2**24)
    if levels % 2 == 0:
        raise ValueError(f"{name} is {levels}, which has no level at zero; use {levels + 1}")
    return levels


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MixedPrecision(Rule):
    """The rule of `mixed_precision`."""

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
    def _takes_turns(self) -> bool:
        return bool(self.lines_per_transfer) and self.transfer_lines == "inputs"

    def extras(self, like: Array) -> Tree:
        clocks = {name: counter(like) for name in ("since_transfer", "transfers")}
        return clocks | {"buffer": jnp.zeros_like(like)}

    def gradient(self, seed: Array, rows: Rows) -> Array:
        """Return the gradient of one layer's rows, once they have been rounded."""
        layout = rows.layout
        x = _rounded(
            prng.fork(seed, 0), rows.x, layout.inputs, self.input_levels, self.input_rounding
        )
        d = layout.by_group(rows.d)
        d = _rounded(prng.fork(seed, 1), d, layout.outputs, self.error_levels, self.error_rounding)
        return dense(x, d.reshape(rows.d.shape), rows.mask, layout, lax.Precision.HIGHEST)

    def take_change(self, state: Tree, change: Array | None) -> tuple[Tree, None]:
        assert change is not None
        return state | {
            "buffer": state["buffer"] + jnp.where(jnp.isfinite(change), change, 0)
        }, None

    def events(self, old: Tree, new: Tree, rows: Rows) -> cost_events.Events:
        layout = rows.layout.whole() if self._takes_turns else rows.layout
        size = int(sizes_of(layout, AXES[self.transfer_lines]).max())
        lines = advance(old["transfers"], new["transfers"], rows, _wrap(size))
        lines *= min(self.lines_per_transfer or size, size)
        sums = math.prod(rows.stack) * math.prod(rows.layout.whole().shape)
        return {
            "transfers": lines * layout.tiles,
            "serial_trains": lines,
            "digital_operations": float(sums),
        }

    def write(
        self, seed: Array, fixed: Tree, state: Tree, batch: Batch, rate: Array, layout: Layout
    ) -> Tree:
        if self.transfer_period <= 1:
            return self._transfer(seed, fixed, state, layout) if self.transfer_period else state
        elapsed = (state["since_transfer"] + 1) % self.transfer_period
        state = state | {"since_transfer": elapsed}
        return when(elapsed == 0, lambda state: self._transfer(seed, fixed, state, layout), state)

    def _transfer(self, seed: Array, fixed: Tree, state: Tree, layout: Layout) -> Tree:
        axis, cell = AXES[self.transfer_lines], self.slow[1].cell
        sizes, lines = sizes_of(layout, axis), Selection.all(layout, axis)
        size = int(sizes.max())
        count = min(self.lines_per_transfer or size, size)
        if count < size:
            first = state["transfers"] % sizes * count % sizes
            if self.transfer_order == "random":
                first = jnp.int32(sizes * prng.uniform_like(prng.fork(seed, "line"), sizes))
            lines = Selection.following(first, count, count, layout, axis)

        threshold = self.threshold or cell.nominal_step
        own, part, buffer = lines.take((fixed[ONLY], state[ONLY], state["buffer"]))
        buffer = jnp.clip(buffer, -_MOST * threshold, _MOST * threshold)
        steps, rate = jnp.trunc(buffer / threshold), threshold * self.write_scale
        drive = LineWrite(prng.fork(seed, "trains"), self.pulses, axis, steps, rate, lines.order)
        part = cell._send(prng.fork(seed, "write"), own, part, drive)
        array, buffer = lines.put(
            (state[ONLY], state["buffer"]), (part, buffer - steps * threshold)
        )
        array = cell._finish(seed, fixed[ONLY], array, layout, jnp.int32(count), jnp.int32(1))
        transfers = (state["transfers"] + 1) % _wrap(size)
        return state | {ONLY: array, "buffer": buffer, "transfers": transfers}


def _wrap(size: int) -> int:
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

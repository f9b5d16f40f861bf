"""A crossbar as pure functions over explicit state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.jax import meshes, replicas
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read import calls, cost_events
from jaxanalog._src.read.calls import Caller
from jaxanalog._src.read.crossbar import passes, programmed_layer, wires
from jaxanalog._src.read.crossbar.layer_state import Crossbar, Placement
from jaxanalog._src.read.crossbar.tile_config import TileConfig, check_tile
from jaxanalog._src.read.product import prepared, product, working_dtype
from jaxanalog._src.tile.tile_state import (
    TileState,
    crossbar_of,
    holding,
    with_stored_scale,
    written,
)
from jaxanalog._src.traces.analog_weight import AnalogWeight
from jaxanalog._src.traces.layer_inputs import Inputs
from jaxanalog._src.traces.row_batches import Rows
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.optim.algorithms.rule import Hidden, by_name, check_dtype, check_rate
from jaxanalog._src.write.optim.algorithms.sgd import Sgd
from jaxanalog._src.write.optim.analog_parameters import check_pulsed
from jaxanalog._src.write.optim.pulsed_state import settled
from jaxanalog._src.write.pulses.pulse_config import Pulses


def init(
    key: Array | None,
    weights: ArrayLike,
    config: TileConfig = TileConfig(),
    device: Device | Cell | None = None,
) -> TileState:
    """Put a matrix `[n_in, n_out]` on tiles.

    With a `device`, `key` draws the devices, and the weights get their bounds and write noise.
    Leave it out for a tile that is only read, or that `ja.optim` trains: an optimizer owns its
    devices. `key` also draws the periphery's fixed variations, if it has any.
    """
    if check_tile("config", config).analog_bias:
        raise ValueError(
            "config.analog_bias is True, but a bare tile has no bias; set it to False, and add a"
            " row to the weights and a 1 to the inputs"
        )
    if not hasattr(weights, "shape") or len(weights.shape) != 2 or 0 in weights.shape:
        raise ValueError(f"weights is {checks.describe(weights)}; use an array [n_in, n_out]")
    w = jnp.asarray(weights)
    w = w.astype(working_dtype(w))
    placement = Placement(config, w.shape)
    own = {name: placement.initial(name, lambda: _aside(key)) for name in placement.array_specs}
    state = holding(
        TileState(AnalogWeight(w), None, config, device),
        Crossbar(w, None, placement).with_variables(own),
    )
    if device is None:
        return state
    check_pulsed("config", config)
    rule, (state, unit) = Sgd(device=device), with_stored_scale(state)
    hidden = rule.init(checks.key("key", key), w / unit)
    return written(state, settled(rule, hidden, w / unit) * unit, hidden)


def _aside(key: Array | None) -> Array:
    return jax.random.fold_in(checks.key("key", key), 2**32 - 1)


def mvm(key: Array | None, state: TileState, x: ArrayLike, *, training: bool = False) -> Array:
    """Return the analog `x @ w` for `x[..., n_in]`, differentiably.

    Its value is `forward(key, state, x)`. The gradient of `x` is `backward(key, state, d)`, and
    that of the weights is the exact `x.T @ d`, or a `Trace` under `ja.grad`. `training` switches
    the weight noise on.
    """
    x, crossbar = _operand("x", x, state, axis=0), crossbar_of(state)
    rows = meshes.merged(x, x.ndim - 1, 0, 1)
    y = product(_caller(key, training), rows, crossbar, samples=_samples(x))
    return meshes.unmerged(y, x, x.ndim - 1)


def forward(key: Array | None, state: TileState, x: ArrayLike, *, training: bool = False) -> Array:
    """Return the analog `x @ w` for `x[..., n_in]`, through the forward periphery."""
    return mvm(key, state, x, training=training)


def backward(key: Array | None, state: TileState, d: ArrayLike, *, training: bool = False) -> Array:
    """Return the analog `d @ w.T` for `d[..., n_out]`, through the backward periphery.

    For the same key, it has the forward pass's weight noise, and read noise of its own.
    """
    d, crossbar = _operand("d", d, state, axis=1), crossbar_of(state)
    caller, rows = _caller(key, training), meshes.merged(d, d.ndim - 1, 1)
    is_noisy = calls.draws_weight_noise(caller, crossbar)
    programmed_layer.check_current(caller.name, crossbar)
    seeds = calls.seeds(caller, crossbar, rows, is_noisy)
    call, crossbar, rows = prepared(crossbar, rows, is_noisy, _samples(d))
    rows = rows if crossbar.output_factors is None else rows * crossbar.output_factors[None]

    def read(seeds: passes.Seeds, crossbar: Crossbar, d: Array) -> Array:
        return passes.backward(call, calls.for_errors(seeds, crossbar, d), crossbar, None, d, None)

    z = meshes.automatic(read, seeds, crossbar, rows)
    wires.check_solved(crossbar.tile_in_call.wires, False, z, rows, crossbar.kernel)
    return meshes.unmerged(z[:, 0], d, d.ndim - 1)


def _samples(rows: Array) -> int:
    return len(rows) if rows.ndim > 1 else 1


def _caller(key: Array | None, training: bool) -> Caller:
    training, remedy = checks.flag("training", training), "pass training=False"
    return Caller("the tile", lambda stream: checks.key("key", key), training, remedy)


def update(
    key: Array,
    state: TileState,
    x: ArrayLike,
    d: ArrayLike,
    learning_rate: ArrayLike,
    pulses: Pulses = Pulses(),
    *,
    count_pulses: bool = False,
    axis_name: replicas.AxisName = None,
) -> Any:
    """Move the weights by about `-learning_rate * x.T @ d`, row by row, and let them relax.

    This is one step of `ja.optim.sgd`. If `x` or `d` is not finite, every weight becomes NaN.
    Under pmap or `shard_map`, the replicas along `axis_name` each write the rows of all, and need
    the same key. With `axis_name=()` each is a chip of its own.

    Returns:
        The new state. With `count_pulses`, that and each device's "pulses_up" and "pulses_down",
        in the kernel's shape. In a cell the names start with the device's, as in "plus.pulses_up".
    """
    x, d = _operand("x", x, state, axis=0), _operand("d", d, state, axis=1)
    if state.device is None or state.hidden is None:
        raise ValueError("the tile has no device to write; pass device= to ja.tile.init")
    if x.shape[:-1] != d.shape[:-1]:
        raise ValueError(f"x has shape {x.shape} and d {d.shape}; give them the same leading axes")
    if state.memory is not None:
        raise ValueError("the tile is programmed; update the one that was passed to program")
    check_pulsed("config", state.config)
    check_dtype("the kernel", state.weights.dtype)
    path = cost_events.path_of(state._own.get("label"))
    is_counted = checks.flag("count_pulses", count_pulses) or path is not None
    rule = Sgd(device=state.device, pulses=pulses, count_pulses=is_counted).checked()
    state, unit = with_stored_scale(state)
    w = state.weights / unit
    x, d = meshes.merged(x, x.ndim - 1, 0, 1), meshes.merged(d, d.ndim - 1, 1)
    crossbar, hidden = calls.with_ranges(crossbar_of(state), x), state.hidden
    d = d if crossbar.output_factors is None else d * crossbar.output_factors[None]
    layout, axes = crossbar.placement.layout, replicas.named(axis_name)

    def write(seed: Array, hidden: Hidden, w: Array, x: Array, d: Array, *more: Any) -> tuple:
        limit, rate, scale = more
        rows = Rows.of(Inputs.of(x, limit, None, layout), d, None, layout).gathered(axes)
        return rule.update(seed, hidden, w, meshes.replicated(rows), rate, None, scale)

    seed = prng.seeds(key, 3)[2]  # The reads take the first two.
    rate = jnp.asarray(check_rate("learning_rate", learning_rate), w.dtype)
    arguments = (seed, hidden, w, x, d, passes.limits(crossbar), rate, state.weight_scale)
    held, kept, counts = meshes.automatic(write, *arguments, placing=crossbar.placing)
    w = held if state.weight_scale is None else state.weights + (held - w) * unit
    if path is not None:
        w = rule.reported(path, w, counts, {"serial_trains": float(len(x) * replicas.size(axes))})
    new = written(state, w, Hidden(hidden.fixed, kept))  # type: ignore[union-attr]
    return (new, by_name(counts)) if count_pulses else new


def _operand(name: str, value: ArrayLike, state: TileState, axis: int) -> Array:
    checks.instance("state", state, kind=TileState, example="the result of ja.tile.init")
    array, shape = jnp.asarray(value), state.weights.shape
    if len(shape) != 2:
        raise ValueError(f"state holds weights of shape {shape}; use jax.vmap over stacked tiles")
    if array.shape[-1:] != (shape[axis],):
        raise ValueError(
            f"{name} has shape {array.shape}; on a {shape} tile, use [..., {shape[axis]}]"
        )
    return array.astype(working_dtype(array))

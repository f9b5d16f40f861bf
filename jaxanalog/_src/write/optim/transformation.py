"""From a rule for one kernel to an optax transformation of a whole model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.jax.shared_calls import shared
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read import tracing_modes
from jaxanalog._src.traces.paths import content, is_wrapper, parameters
from jaxanalog._src.traces.row_batches import Rows, is_on_host
from jaxanalog._src.traces.trace import Trace, digital_part, rows_of
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.device_state import DeviceState, Fixed, KernelCounts
from jaxanalog._src.write.optim import shards
from jaxanalog._src.write.optim.algorithms.rule import Rule, Updated, check_dtype, check_rate
from jaxanalog._src.write.optim.analog_parameters import (
    Scales,
    all_updates,
    analog_traces,
    analog_weights,
    digital_floats,
    scaled_kernels,
)
from jaxanalog._src.write.optim.pulsed_state import PulsedState
from jaxanalog._src.write.optim.stacked_layers import per_layer
from jaxanalog._src.write.optim.weight_decay import Sparing

R = TypeVar("R", bound=Rule)
Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def flat_settings(settings: dict[str, object]) -> dict[str, object]:
    """Return an optimizer's `**settings`, which `optax.inject_hyperparams` nests in a dict."""
    nested = settings.pop("settings", {})
    return dict(**checks.instance("settings", nested, kind=dict, example="keywords"), **settings)


def make_rule(kind: Callable[..., R], device: Device | Cell, settings: dict[str, object]) -> R:
    """Return the checked rule for the arguments of an algorithm's function."""
    return kind(device=device, **flat_settings(settings)).checked()


def check_optimizer(name: str, value: object) -> Sparing:
    """Return an optax transformation as one whose decay spares the tiles' ranges and scales."""
    example = "an optax transformation, such as optax.adam(1e-3)"
    tx = checks.instance(name, value, kind=optax.GradientTransformation, example=example)
    return Sparing(optax.with_extra_args_support(tx))


def in_memory(
    rule: Rule,
    learning_rate: optax.ScalarOrSchedule,
    key: Array,
    device_key: Array | None,
    digital: optax.GradientTransformation | None,
) -> Transformation:
    """Return the transformation that sends each analog parameter's rows to its devices."""
    if not callable(learning_rate):
        learning_rate = check_rate("learning_rate", learning_rate)
    inner = check_optimizer("digital", optax.sgd(learning_rate) if digital is None else digital)
    draw_devices = device_initializer(rule, key, device_key)

    def init(params: PyTree) -> PulsedState:
        state = draw_devices(params)
        return dataclasses.replace(state, digital=inner.init(digital_floats(params, state.hidden)))

    def update(
        grads: PyTree, state: PulsedState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PulsedState]:
        in_force, traces = checked_update(rule, grads, state, params)
        scheduled = learning_rate(state.count) if callable(learning_rate) else learning_rate
        rate = check_rate("learning_rate", scheduled)
        writes = {}
        for path, trace in traces.items():
            gradient = digital_part(trace)
            writes[path] = rows_of(trace), None if gradient is None else -rate * gradient
        arguments = digital_floats(grads, traces), state.digital, digital_floats(params, traces)
        digital_updates, inner_state = inner.update(traces, *arguments, **extra)
        changes, state = write_all(in_force, state, params, writes, rate)
        updates = all_updates(params, changes, digital_updates, pulsed=traces)
        return updates, dataclasses.replace(state, digital=inner_state)

    return Transformation(init, update)


def device_initializer(
    rule: Rule, key: Array, device_key: Array | None
) -> Callable[[PyTree], PulsedState]:
    """Return the function that draws a model's devices. Its result has no `digital` state yet."""
    key = checks.key("key", key)
    device_key = key if device_key is None else checks.key("device_key", device_key)

    def draw(key: Array, w: Array) -> tuple[DeviceState, KernelCounts]:
        return rule.init(key, w), rule.zero_counts(w)

    def init(params: PyTree) -> PulsedState:
        scales = Scales(scaled := scaled_kernels(params), params)
        weights, chip_key = analog_weights(params), jax.random.fold_in(device_key, 0)
        devices, counts, annotations = {}, {}, []
        for path, parameter in parameters(params).items():
            if (w := weights.get(path)) is None:
                continue
            # A parameter is numbered by its path, so that its devices ignore all other parameters.
            path_key = jax.random.fold_in(chip_key, prng.label(path))
            names = shards.annotation(parameter)
            spec = shards.spec_on_mesh(path, w, names)
            held = w / scales.unit(path) if path in scales.columns else w
            drawn = shards.drawn_in_shards(path, w, spec, draw, path_key, held)
            if any(names):
                drawn = shards.annotated_like(parameter, drawn)
                annotations.append((path, names))
            devices[path], counts[path] = drawn
        return PulsedState(
            count=jnp.int32(0),
            key=prng.seeds(jax.random.fold_in(key, 1)),
            hidden=devices,
            pulses=counts if rule.count_pulses else {},
            digital=(),
            rule=rule,
            scaled=scaled,
            annotations=tuple(annotations),
        )

    return init


def checked_update(
    rule: Rule, grads: PyTree, state: PulsedState, params: PyTree
) -> tuple[Rule, dict[str, Trace]]:
    """Check the arguments of an update, and return the rule in force and the traces by path."""
    if params is None:
        raise ValueError("params is None, but a device's step depends on its weight; pass it")
    checks.instance("state", state, kind=PulsedState, example="the result of this optimizer's init")
    rule = state.rule if state.instead_of == rule else rule
    if state.rule != rule and _structure(state.rule) != _structure(rule):
        raise ValueError(
            "state was made for another algorithm, or for other devices; call this optimizer's init"
        )
    shapes = {path: jax.tree.leaves(one.fixed)[0].shape for path, one in state.hidden.items()}
    return rule, analog_traces(grads, shapes)


def _structure(rule: Rule) -> tuple[list[Cell], object]:
    """Return what two rules must have in common for one to go on with the other's state."""
    state = rule.abstract_state((1, 1), jnp.result_type(float))
    return [stage.cell for stage in rule.stages.values()], jax.tree.structure(state)


def step_seed(state: PulsedState) -> Array:
    """Return the seed of the next update. Each parameter forks it by its path."""
    return prng.fork(state.key, state.count)


class _Given(NamedTuple):
    """What one kernel's update takes besides its rows and its state, in device units."""

    fixed: Fixed
    change: Array | None
    scale: Array | None
    rate: Array


def _written(
    update: shards.Update, seed: Array, path: np.uint32, rows: Rows, given: _Given, old: Updated
) -> Updated:
    """Update each layer of a kernel. The path joins the seed here, within a shared call."""

    def layer(seed: Array, rows: Rows, given: _Given, old: Updated) -> Updated:
        (w, state, _), (fixed, change, scale, rate) = old, given
        return update(seed, rows, DeviceState(fixed, state), w, change, scale, rate)

    return per_layer(layer, old[0], prng.fork(seed, path), rows, given, old)


def write_all(
    rule: Rule,
    state: PulsedState,
    params: PyTree,
    writes: dict[str, tuple[Rows, Array | None]],
    rate: Array | float,
) -> tuple[dict[str, Array], PulsedState]:
    """Write each parameter's rows and digital change. Return the updates, and the new state."""
    counts_costs = tracing_modes.counting.value
    in_force = rule.replace(count_pulses=True) if counts_costs else rule
    by_path, scales = parameters(params), Scales(state.scaled, params)
    changes = {path: scale - content(by_path[path]) for path, scale in scales.stored.items()}
    devices: dict[str, DeviceState] = jax.tree.map(content, state.hidden, is_leaf=is_wrapper)
    seed, calls = step_seed(state), {}
    for path, (rows, change) in writes.items():
        check_dtype(path, content(by_path[path]).dtype)
        unit = scales.unit(path)
        w, change = content(by_path[path]) / unit, None if change is None else change / unit
        rates = jnp.full(rows.stack, rate, w.dtype)
        given = _Given(devices[path].fixed, change, scales.columns.get(path), rates)
        before = w, devices[path].state, in_force.zero_counts(w)
        calls[path] = seed, prng.label(path), rows, given, before
    is_plain = meshes.mesh_of(calls).size <= 1
    plain = {path: calls[path] for path in calls if is_plain and not is_on_host(writes[path][0])}
    results = shared(functools.partial(_written, in_force.update), plain)
    annotations, counts = dict(state.annotations), {}
    for path, (_, _, rows, _, (w, _, _)) in calls.items():
        if path not in results:
            spec = shards.spec_on_mesh(path, w, annotations.get(path, ()))
            update = functools.partial(shards.update_in_shards, path, spec, in_force.update)
            results[path] = _written(update, *calls[path])
        (new_w, new, counts[path]), old = results[path], devices[path]
        changes[path], devices[path] = (new_w - w) * scales.unit(path), DeviceState(old.fixed, new)
        if counts_costs:
            owner, _, name = path.rpartition("/")  # An analog bias shares all but its pulses.
            events = {} if name == "bias" else rule.events(old.state, new, rows)
            changes[path] = rule.reported(owner, changes[path], counts[path], events)
    written = devices, counts if rule.count_pulses else {}
    devices, counts = shards.wrapped_like((state.hidden, state.pulses), written)
    count = optax.safe_increment(state.count)
    state = state if rule == state.rule else dataclasses.replace(state, rule=rule, instead_of=None)
    return changes, dataclasses.replace(state, count=count, hidden=devices, pulses=counts)

"""From a rule for one kernel to an optax transformation of a whole model."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.jax import meshes, tracing_modes
from jaxanalog._src.traces.layer_inputs import is_on_host, to_device
from jaxanalog._src.traces.paths import content, parameters
from jaxanalog._src.traces.row_batches import Rows
from jaxanalog._src.traces.trace import Trace
from jaxanalog._src.write.optim import mesh_annotations, shards
from jaxanalog._src.write.optim.algorithms.rule import Hidden, Rule, check_dtype, check_rate
from jaxanalog._src.write.optim.analog_parameters import Scales, scaled_mounts
from jaxanalog._src.write.optim.leaves import (
    all_updates,
    analog_traces,
    analog_weights,
    digital_part,
)
from jaxanalog._src.write.optim.pulsed_state import PulsedState
from jaxanalog._src.write.optim.weight_decay import Sparing

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def make_rule(kind: type[Rule], device: Any, settings: dict[str, Any]) -> Any:
    """Return the rule for the arguments of an algorithm's function."""
    # `optax.inject_hyperparams` hands `**settings` back as one argument, and so leaves it static.
    return kind(device=device, **settings.pop("settings", {}), **settings).checked()


def check_optimizer(name: str, value: Any) -> Sparing:
    """Return an optax transformation as one that spares the tiles' ranges and scales."""
    example = "an optax transformation, such as optax.adam(1e-3)"
    checks.instance(name, value, kind=optax.GradientTransformation, example=example)
    return Sparing(optax.with_extra_args_support(value))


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
    start = starter(rule, key, device_key)

    def init(params: Any) -> PulsedState:
        state = start(params)
        return dataclasses.replace(state, digital=inner.init(digital_part(params, state.hidden)))

    def update(grads: Any, state: PulsedState, params: Any = None, **extra: Any) -> tuple:
        acting, traces = traces_for(rule, grads, state, params)
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        rate = check_rate("learning_rate", rate)
        writes = {
            path: (trace._rows, None if trace._digital is None else -rate * trace._digital)
            for path, trace in traces.items()
        }
        arguments = digital_part(grads, traces), state.digital, digital_part(params, traces)
        others, inner_state = inner.update(traces, *arguments, **extra)
        changes, state = write_all(acting, state, params, writes, rate)
        updates = all_updates(params, changes, others, pulsed=traces)
        return updates, dataclasses.replace(state, digital=inner_state)

    return Transformation(init, update)


def starter(rule: Rule, key: Array, device_key: Array | None) -> Callable[[Any], PulsedState]:
    """Return the function that draws a model's devices."""
    key = checks.key("key", key)
    device_key = key if device_key is None else checks.key("device_key", device_key)

    def draw(key: Array, w: Array) -> tuple[Hidden, Tree]:
        return rule.init(key, w), rule.no_pulses(w)

    def start(params: Any) -> PulsedState:
        scales = Scales(scaled := scaled_mounts(params), params)
        weights, chip = analog_weights(params), jax.random.fold_in(device_key, 0)
        hidden, counts, annotations = {}, {}, []
        for path, parameter in parameters(params).items():
            if (w := weights.get(path)) is None:
                continue
            # A parameter is numbered by its path, so that its devices ignore all other parameters.
            own = jax.random.fold_in(chip, zlib.crc32(path.encode()))
            spec = mesh_annotations.spec_on_mesh(
                path, w, names := mesh_annotations.annotation(parameter)
            )
            made = shards.made_beside(path, w, spec, draw, own, w / scales.unit(path))
            if any(names):
                made = mesh_annotations.annotated_like(parameter, made)
                annotations.append((path, names))
            hidden[path], counts[path] = made
        seed, counts = (
            prng.seeds(jax.random.fold_in(key, 1)),
            counts if rule.count_pulses else {},
        )
        return PulsedState(
            jnp.int32(0), seed, hidden, counts, None, rule, scaled, tuple(annotations)
        )

    return start


def traces_for(
    rule: Rule, grads: Any, state: PulsedState, params: Any
) -> tuple[Any, dict[str, Trace]]:
    """Check the arguments of an update, and return the rule in force and the traces by path."""
    if params is None:
        raise ValueError("params is None, but a device's step depends on its weight; pass it")
    checks.instance("state", state, kind=PulsedState, example="the result of this optimizer's init")
    rule = state.rule if state.instead_of == rule else rule
    if state.rule != rule and _structure(state.rule) != _structure(rule):
        raise ValueError(
            "state was made for another algorithm, or for other devices; call this optimizer's init"
        )
    shapes = {path: jax.tree.leaves(h.fixed)[0].shape for path, h in state.hidden.items()}
    return rule, analog_traces(grads, shapes)


def _structure(rule: Rule) -> Any:
    def start(w: Array) -> tuple[Hidden, Tree]:
        return rule.init(jax.random.key(0), w), rule.no_pulses(w)

    cells = [stage.cell for stage in rule.stages.values()]
    return cells, jax.tree.structure(jax.eval_shape(start, jnp.zeros((1, 1))))


def step_seed(state: PulsedState, path: str) -> Array:
    """Return the seed of one parameter's next update."""
    return prng.fork(state.key, state.count, path)


def per_layer(function: Callable[..., Any], w: Array, seed: Array, rows: Rows, *arrays: Any) -> Any:
    """Return `function(seed, rows, *arrays)`, mapped over the layers that the kernel `w` stacks."""

    def layer(seed: Array, number: Array, rows: Rows, *arguments: Any) -> Any:
        return function(prng.fork(seed, number), to_device(rows), *arguments)

    def in_turn(one: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: lax.map(lambda parts: one(*parts), arguments)

    def stack(seed: Array, rows: Rows, *arrays: Any) -> Any:
        # Offloaded rows are fetched, and images unfolded, for one layer at a time.
        mapped: Any = in_turn if is_on_host(rows) or rows.inputs.unfold else jax.vmap
        each = functools.partial(layer, seed)
        for _ in rows.stack:
            each = mapped(each)
        return each(prng.counters(rows.stack), rows, *arrays)

    placing = meshes.beside(w.shape, meshes.spec_of(w))
    options: dict[str, Any] = {"placing": placing, "is_needed": meshes.is_split(w)}
    return meshes.automatic(stack, seed, rows, *arrays, **options)


def write_all(
    rule: Rule,
    state: PulsedState,
    params: Any,
    writes: dict[str, tuple[Rows, Array | None]],
    rate: Array | float,
) -> tuple[dict[str, Array], PulsedState]:
    """Write each parameter's rows and exact change. Return how its weights moved, and the state."""

    def layer(seed: Array, rows: Rows, hidden: Hidden, w: Array, *more: Any) -> tuple:
        change, scale, rate = more
        return counting.update(seed, hidden, w, rows, rate, change, scale)

    counting = rule.replace(count_pulses=True) if tracing_modes.counting.value else rule
    weights, scales, hidden, counts = parameters(params), Scales(state.scaled, params), {}, {}
    changes = {path: scale - content(weights[path]) for path, scale in scales.stored.items()}
    devices, annotations = mesh_annotations.bare(state).hidden, dict(state.annotations)
    for path, (rows, change) in writes.items():
        check_dtype(path, content(weights[path]).dtype)
        unit, old = scales.unit(path), devices[path]
        w, change = content(weights[path]) / unit, None if change is None else change / unit
        spec = mesh_annotations.spec_on_mesh(path, w, annotations.get(path, ()))
        write, seed = shards.over_shards(path, spec, layer), step_seed(state, path)
        arrays = (old, w, change, scales.columns.get(path), jnp.full(rows.stack, rate, w.dtype))
        new, kept, counts[path] = per_layer(write, w, seed, rows, *arrays)
        changes[path], hidden[path] = (new - w) * unit, Hidden(old.fixed, kept)
        if tracing_modes.counting.value:
            owner, _, name = path.rpartition("/")  # An analog bias shares all but its pulses.
            events = {} if name == "bias" else rule.events(old.state, kept, rows)
            changes[path] = rule.reported(owner, changes[path], counts[path], events)
    new = hidden, counts if rule.count_pulses else {}
    hidden, counts = mesh_annotations.wrapped_like((state.hidden, state.pulses), new)
    count = optax.safe_increment(state.count)
    state = state if rule == state.rule else dataclasses.replace(state, rule=rule, instead_of=None)
    return changes, dataclasses.replace(state, count=count, hidden=hidden, pulses=counts)

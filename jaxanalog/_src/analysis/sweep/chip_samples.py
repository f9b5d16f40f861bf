"""Making one chip of a model, and measuring it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.analysis.sweep.pairing import paired
from jaxanalog._src.base import checks
from jaxanalog._src.frontends import inference
from jaxanalog._src.frontends.adapters import adapter_of, is_nnx
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.model import programming
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.read.crossbar.layer_state import Crossbar

Measure = Callable[[Any, Array, tuple], dict[Any, Array]]
"""`measure(chip, read_key, data)` returns numbers by name."""


def checked(name: str, metric: Any, model: Any, data: Any, batch_size: int | None) -> tuple:
    """Refuse a metric, a model and data that do not go together. Return the data as arrays."""
    if is_nnx(model):
        adapter_of(model).check_evaluating(model)
    data = jax.tree.map(jnp.asarray, tuple(data) if isinstance(data, tuple | list) else (data,))
    if batch_size is not None:
        checks.integer("batch_size", batch_size, at_least=1)
        lengths = {a.shape[:1] for a in jax.tree.leaves(data)}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise ValueError(
                f"batch_size is {batch_size}, but data has first axes of {sorted(lengths)}; give"
                " arrays of one length"
            )
    arguments = ("chip", *(() if is_nnx(model) else ("key",)), *["data"] * len(data))
    checks.function(name, metric, arguments=arguments)
    return data


def configured(model: Any, changes: Mapping[str, Any], key: Array) -> Any:
    """Return the model with changes to its tiles. It keeps the overrides of other fields."""
    if not changes:
        return model
    adapter, changed = adapter_of(model), inference.configure(model, changes, key=key)
    old, new = adapter.crossbars(model), adapter.crossbars(changed)

    def kept(crossbar: Crossbar) -> dict[str, Array] | None:
        values = (crossbar.overrides or {}).items()
        named = tuple(f"{name}." for name in changes)
        return {name: value for name, value in values if not f"{name}.".startswith(named)} or None

    overridden = {
        path: replace(new[path], overrides=kept(old[path])) for path in old if kept(old[path])
    }
    return adapter.with_crossbars(changed, overridden) if overridden else changed


def made(
    model: Any,
    memory: Memory | None,
    key: Array,
    number: Array,
    changed: Callable[[Crossbars], Crossbars],
    seconds: Callable[[str], Array] | None,
) -> tuple[Any, Array]:
    """Return the chip with this number, and its read key. `seconds` gives each layer's time."""
    read_key, program_key, drift_key = jax.random.split(jax.random.fold_in(key, number), 3)
    adapter, model = adapter_of(model), inference.redraw(model, key=read_key)
    crossbars = changed(adapter.crossbars(model))
    if memory is not None:
        crossbars = programming.program(crossbars, memory, program_key)
    if seconds is not None:
        for path, crossbar in crossbars.items():
            crossbars |= programming.drift({path: crossbar}, seconds(path), drift_key, None)
    return adapter.with_crossbars(model, crossbars), read_key


def measure_of(name: str, metric: Callable[..., Any]) -> Measure:
    """Return the measure that calls a user's function. A lone number has the name ""."""

    def measure(chip: Any, key: Array, data: tuple) -> dict[Any, Array]:
        result = metric(chip, *data) if is_nnx(chip) else metric(chip, key, *data)
        named = dict(result) if isinstance(result, Mapping) else {"": result}
        for value in named.values() or [result]:
            if getattr(value, "shape", () if isinstance(value, int | float) else None) != ():
                raise ValueError(
                    f"{name} returns {checks.describe(value)}; return one number, or a dict of them"
                )
        return {str(name): jnp.asarray(value, float) for name, value in named.items()}

    return measure


def averaged(measure: Measure, size: int | None, chip: Any, key: Array, data: tuple) -> dict:
    """Return a measure's mean over batches of any size, each with read noise of its own."""

    def on(chip: Any, key: Array, data: tuple) -> dict:
        def run(key: Array, data: tuple) -> dict:
            return measure(adapter_of(chip).evaluating(chip) if is_nnx(chip) else chip, key, data)

        return paired(run, key, data)

    if size is None:
        return on(chip, key, data)
    count = len(jax.tree.leaves(data)[0])
    whole, rest = divmod(count, size)

    def part(length: int, number: Array | int) -> dict[str, Array]:
        own = jax.random.fold_in(key, number)
        batch = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, number * size, length), data)
        model = adapter_of(chip).with_streams(chip, own) if is_nnx(chip) else chip
        return {k: v * (length / count) for k, v in on(model, own, batch).items()}

    each = jax.checkpoint(lambda number: part(size, number), prevent_cse=False)
    parts = [lax.map(each, jnp.arange(whole))] if whole else []
    parts += [part(rest, whole)] if rest else []
    return {name: jnp.stack([one[name].sum() for one in parts]).sum() for name in parts[0]}

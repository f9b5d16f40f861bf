"""Setting input ranges and ADC ranges from data."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import meshes, taps
from jaxanalog._src.model.magnitudes import Magnitudes, Tally
from jaxanalog._src.model.programming import Crossbars, named
from jaxanalog._src.read import passes
from jaxanalog._src.read.crossbar import Crossbar, Observer

METHODS = ("max", "quantile", "std")
Tallies = dict[str, Tally]
Run = Callable[[Crossbars, Callable[..., Tallies]], Iterable[Tallies]]
"""Yields `watch(call, model, *batch)` for each batch, where the model has these crossbars."""


def as_batches(batches: PyTree) -> list[tuple[PyTree, ...]]:
    """Return each batch as the arguments of a call. An array, or a dict of arrays, is one batch."""
    if hasattr(batches, "shape") or isinstance(batches, Mapping):
        batches = [batches]
    example = "an array, or an iterable of arrays or of tuples of arguments"
    checks.instance("batches", batches, kind=Iterable, example=example)  # type: ignore[arg-type]
    found = [batch if isinstance(batch, tuple) else (batch,) for batch in batches]
    found = [batch for batch in found if all(np.size(a) for a in jax.tree.leaves(batch))]
    if not found:
        raise ValueError("batches is empty, or has been used up; give at least one batch of inputs")
    return found


def call(model: Callable[..., PyTree], batch: tuple[PyTree, ...]) -> PyTree:
    """Call a model on a batch, which may hold labels by mistake."""
    try:
        return model(*batch)
    except TypeError as error:
        if len(batch) == 1:
            raise
        raise TypeError(
            f"batches holds tuples of {len(batch)}, which the model does not take as its arguments;"
            " give the inputs alone, or pass apply=lambda model, x, y: model(x)"
        ) from error


def _sets(name: str, crossbar: Crossbar) -> np.ndarray:
    """Return, for each observed line, which of the ranges `name` it belongs to."""
    layout = crossbar.placement.wide_layout
    tiles = len(layout.inputs.sizes)
    if name == "input_range":
        rows = np.repeat(np.arange(tiles), crossbar.placement.kernel_layout.inputs.sizes)
        return (np.arange(layout.groups)[:, None] * tiles + rows).ravel()
    if crossbar.placement.tile.adc_range == "column":
        return np.arange(tiles * layout.n_out)
    sizes = layout.outputs.sizes * (layout.groups * tiles)
    return np.repeat(np.arange(len(sizes)), sizes)


def _observe(
    path: str, are_inputs: bool, number: Array, crossbar: Crossbar, mask: Array | None, x: Array
) -> Array:
    """Report a layer's values to the calibration, which sees them only if the result is used."""

    def seen(crossbar: Crossbar, mask: Array | None, x: Array) -> tuple[Array, Array]:
        values = x if are_inputs else passes.adc_inputs(crossbar, mask, x)
        is_real = jnp.resize((x != 0).any((1, 2)), (len(values),))  # Rows of zeros are padding.
        return jax.lax.collapse(values, 1), is_real

    return x * taps.tap(path, number, *meshes.automatic(seen, crossbar, mask, x)) if len(x) else x


def _calibrated(
    crossbars: Crossbars, run: Run, name: str, method: str, quantile: float, sigmas: float
) -> Crossbars:
    """Return the crossbars with the ranges `name` set from one run over the data."""
    found = {}
    for path, crossbar in crossbars.items():
        if name in crossbar.variables:
            sets = _sets(name, crossbar)
            size = crossbar.variables[name].shape[-1] if name == "input_range" else sets[-1] + 1
            layers = math.prod(crossbar.stack)
            found[path] = Magnitudes(layers, sets, int(size), method, quantile, sigmas)
    ranges = measured(crossbars, run, found, are_inputs=name == "input_range")
    return crossbars | {path: with_ranges(name, crossbars[path], a) for path, a in ranges.items()}


def measured(
    crossbars: Crossbars, run: Run, found: dict[str, Magnitudes], are_inputs: bool
) -> dict[str, np.ndarray]:
    """Fill the statistics `found` with some layers' inputs, or with what reaches their ADCs.

    Returns:
        Each of those layers' results, `[stacked layers, sets]`.
    """
    hooked = {
        path: observed(
            c, functools.partial(_observe, path, are_inputs) if path in found else _ignore
        )
        for path, c in crossbars.items()
    }

    def record(tallies: Tallies, path: str, *seen: Array) -> Tallies:
        return tallies | {path: found[path].tallied(tallies[path], *seen)}

    @functools.partial(jax.jit, static_argnums=0)
    def watch(call: Callable[..., PyTree], *arguments: PyTree) -> Tallies:
        return taps.folded(
            record, {k: one.no_tally() for k, one in found.items()}, call, *arguments
        )

    for tallies in run(hooked, watch):
        for path, tally in tallies.items():
            found[path].add(tally)
    if all(layer.is_empty for layer in found.values()):
        raise ValueError("batches gave no analog layer an input other than 0; use real data")
    for path, layer in found.items():
        if not layer.is_finite:
            raise ValueError(f"batches gave {named(path)} values that are not finite; remove those")
    return {
        path: layer.result().reshape(math.prod(crossbars[path].stack), -1)
        for path, layer in found.items()
    }


def observed(crossbar: Crossbar, hook: Callable[..., Array], is_digital: bool = True) -> Crossbar:
    """Return a crossbar that reads `hook(number in the stack, crossbar, mask, rows)`."""
    numbers = jnp.arange(math.prod(crossbar.stack), dtype=jnp.float32).reshape(crossbar.stack)
    # A new partial is equal only to itself, so no compiled program reuses an earlier hook.
    return replace(crossbar, observer=Observer(numbers, functools.partial(hook), is_digital))


def _ignore(number: Array, crossbar: Crossbar, mask: Array | None, x: Array) -> Array:
    """The hook of a layer that has nothing to calibrate, and is read digitally like the others."""
    return x


def with_ranges(name: str, crossbar: Crossbar, ranges: np.ndarray) -> Crossbar:
    """Return the crossbar with the calibrated ranges `name`. A range of 0 keeps its old value."""
    old, tile = crossbar.variables[name], crossbar.placement.tile
    if name == "adc_range":
        ranges = ranges[:, _sets(name, crossbar)] / tile.forward.adc_bound
    new = jnp.asarray(ranges.reshape(old.shape), old.dtype)
    new_arrays = {name: jnp.where(new > 0, new, old)}
    if name == "input_range" and tile.input_range and tile.input_range.warm_up:
        new_arrays["range_count"] = jnp.where(
            new > 0, tile.input_range.warm_up, crossbar.warm_up_calls
        )
    return crossbar.with_variables(new_arrays)


def calibrate(
    crossbars: Crossbars,
    run: Run,
    methods: dict[str, str | None],
    quantile: float | None,
    sigmas: float | None,
) -> Crossbars:
    """Set the input ranges, and then the ADC ranges. `run` sends the data through crossbars."""
    fields = {"inputs": "input_range", "adc": "adc_range"}
    present = {name for crossbar in crossbars.values() for name in crossbar.variables}
    chosen = {}
    for argument, method in methods.items():
        name = fields[argument]
        if method == "auto":
            method = "quantile" if name in present else None
        if method is not None:
            chosen[name] = checks.choice(argument, method, options=METHODS)
            if name not in present:
                raise ValueError(f"{argument} is {method!r}, but no layer has one; set tile.{name}")
    if not chosen:
        raise ValueError(
            "there is no range to calibrate; give the tile input_range=ja.InputRange(), or"
            " adc_range='column'"
        )
    for name, value, method in (("quantile", quantile, "quantile"), ("sigmas", sigmas, "std")):
        if value is not None and method not in chosen.values():
            raise ValueError(f"{name} is {value}, which needs inputs={method!r} or adc={method!r}")
    settings = {
        "quantile": checks.number(
            "quantile", 0.99995 if quantile is None else quantile, above=0, at_most=1
        ),
        "sigmas": checks.number("sigmas", 3 if sigmas is None else sigmas, above=0),
    }
    for name, method in chosen.items():
        crossbars = _calibrated(crossbars, run, name, method=method, **settings)
    return crossbars

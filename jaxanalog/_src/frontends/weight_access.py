"""Getting, setting, remapping and resetting a model's weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.frontends.adapters import adapter_of
from jaxanalog._src.model import adc_ranges, reconfiguration
from jaxanalog._src.model.array_placement import beside, like
from jaxanalog._src.model.conversion.kernel_placement import digital, restarted
from jaxanalog._src.model.programming import Crossbars, check_programmed, named, rewritten
from jaxanalog._src.read.crossbar import programmed_layer, weight_scales
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.crossbar.weight_scales import WeightScaling

M = TypeVar("M")
Weights = dict[str, tuple[Array, Array | None]]


def get_weights(model: Any, *, programmed: bool = False) -> Weights:
    """Return each analog layer's kernel and bias, as its digital twin would hold them.

    Learned output scales are multiplied in. With `programmed`, the weights are those that the
    devices stand for now, with their drift and its compensation, and not the targets.
    """
    adapter = adapter_of(model)
    crossbars, biases = adapter.crossbars(model), adapter.biases(model)
    if checks.flag("programmed", programmed):
        check_programmed(crossbars, "call program first, or leave programmed out")
        crossbars = {path: c.over_stack(_as_held) for path, c in crossbars.items()}
    found = {path: digital(crossbar) for path, crossbar in crossbars.items()}
    return {path: (w, biases[path] if b is None else b) for path, (w, b) in found.items()}


def _as_held(crossbar: Crossbar) -> Crossbar:
    (w, factor), layout = programmed_layer.weights_in_read(crossbar), crossbar.placement.layout
    return crossbar.with_matrix(layout.from_tiles(w * layout.spread(factor)))  # type: ignore[arg-type]


def set_weights(model: M, weights: Mapping[str, tuple[Any, Any]]) -> M:
    """Return the model with other kernels and biases in some layers. None keeps what is there.

    Their weight scales and output scales start again. On a chip they are programmed into the same
    devices, which then drift for as long as they had. Layers that share a kernel all get it.
    """
    new = _with_weights(model, weights)
    adapter, stale = adapter_of(new), Crossbars()
    for path, crossbar in adapter.crossbars(new).items():
        given = weights.get(path, (None, None))[0]
        if given is not None and checks.is_anywhere(
            like(crossbar.kernel, given) != crossbar.kernel
        ):
            raise ValueError(
                f"kernel of {named(path)} is shared with a layer that is given another one; give"
                " both the same, or leave one out"
            )
        if crossbar.programming is not None and checks.is_anywhere(
            ~crossbar.over_stack(programmed_layer.is_current)
        ):
            stale |= rewritten({path: crossbar}, {path: restarted(path, crossbar)})
    return adapter.with_crossbars(new, stale) if stale else new


def _with_weights(model: M, weights: Mapping[str, tuple[Any, Any]]) -> M:
    example = "a dict of (kernel, bias) by layer, as ja.models.get_weights returns"
    checks.instance("weights", weights, kind=Mapping, example=example)
    adapter, old = adapter_of(model), get_weights(model)
    crossbars, changed, biases = adapter.crossbars(model), {}, {}
    for path, pair in weights.items():
        checks.choice("a layer's name", path, options=list(old))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"weights[{path!r}] is {checks.describe(pair)}; use (kernel, bias)")
        kernel, bias = (
            fitting(f"{name} of {named(path)}", new, was)
            for name, new, was in zip(("kernel", "bias"), pair, old[path], strict=True)
        )
        crossbar = restarted(path, crossbars[path])
        if bias is not None and crossbar.bias is None:
            biases[path], bias = bias, None
        changed[path] = dataclasses.replace(crossbar, kernel=kernel, bias=bias)
    model = adapter.with_biases(model, biases) if biases else model
    return adapter.with_crossbars(model, rewritten(crossbars, changed))


def fitting(name: str, new: Any, old: Any) -> Any:
    """Return an array that can stand in for `old`, or `old` for None."""
    if new is None:
        return old
    if old is None:
        raise ValueError(f"{name} is given, but the layer has none; use None")
    try:
        array = jnp.asarray(new)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {checks.describe(new)}; use an array of numbers") from None
    if array.shape != old.shape:
        raise ValueError(f"{name} has shape {array.shape}; use {old.shape}")
    if jnp.iscomplexobj(array) or checks.is_anywhere(~jnp.isfinite(array := like(old, array))):
        raise ValueError(f"{name} is not real and finite everywhere as {old.dtype}; mend it")
    return array


def remap(model: M, omega: float | None = None) -> M:
    """Return the model with weight scales that make the largest device weight `omega`.

    Kernels do not change, and so neither does the function that ideal tiles compute.

    Args:
        model: An unprogrammed model.
        omega: By default each tile's `weight_scaling.fraction`, and layers that have no scaling are
            passed over. If it is given, those get one scale for each tile.
    """
    omega = checks.optional(checks.number)("omega", omega, above=0)
    adapter, changed = adapter_of(model), {}
    for path, old in adapter.crossbars(model).items():
        if (crossbar := old).programming is not None:
            raise ValueError(
                f"{named(path)} is programmed; remap the model before it is programmed"
            )
        scaling = crossbar.placement.tile.weight_scaling
        if omega and not scaling:
            scaling = WeightScaling(fraction=omega, per="tile")
            crossbar = crossbar.with_tile(crossbar.placement.tile.replace(weight_scaling=scaling))
        if scaling:
            fitted = _fitted(scaling.replace(fraction=omega or scaling.fraction), crossbar)
            crossbar = dataclasses.replace(crossbar, weight_scale=beside(crossbar.kernel, fitted))
            changed[path] = adc_ranges.carried(path, old, crossbar)
    if not changed:
        raise ValueError("omega is None, and no layer has a tile.weight_scaling; give one of them")
    return adapter.with_crossbars(model, changed)


def _fitted(scaling: WeightScaling, crossbar: Crossbar) -> Array:
    layout = crossbar.placement.layout
    return crossbar.over_stack(
        lambda one: weight_scales.fitted(scaling, one.matrix, layout)
    ).astype("f")


def reset(
    model: M, *, key: Array | None = None, kernel_init: Callable[..., Array] | None = None
) -> M:
    """Return the model with its tiles as new: no programming, overrides, scales or calibration.

    Without a key the weights are kept, with the output scales multiplied in. With one, each analog
    layer's matrix is drawn anew by `kernel_init`, by default LeCun's normal, and its bias is 0. The
    periphery's fixed variations stay: `ja.inference.redraw` changes those. An optimizer's devices
    are reset by `ja.probe.reset`.
    """
    if key is None and kernel_init is not None:
        raise ValueError("kernel_init is given, which needs a key; pass key=, or leave it out")
    init = jax.nn.initializers.lecun_normal() if kernel_init is None else kernel_init
    checks.function("kernel_init", init, arguments=("key", "shape"))
    adapter, weights = adapter_of(model), get_weights(model)
    crossbars = adapter.crossbars(model)
    for path, (_, bias) in weights.items() if key is not None else ():
        kernel = _drawn(init, reconfiguration.layer_key(key, path, "weights"), crossbars[path])
        weights[path] = kernel, None if bias is None else jnp.zeros_like(bias)
    learned = ("values", "input_range", "range_count", "adc_range")
    fresh = {p: restarted(p, c, *learned) for p, c in crossbars.items()}
    return _with_weights(adapter.with_crossbars(model, fresh), weights)


def _drawn(init: Callable[..., Array], key: Array, crossbar: Crossbar) -> Array:
    layout, keys = crossbar.placement.kernel_layout, jax.random.split(key, crossbar.stack)
    matrices = jax.vmap(lambda key: init(key, (layout.n_in, layout.n_out)))(keys.ravel())
    return layout.from_matrix(matrices).reshape(crossbar.kernel.shape)

"""Getting, setting, remapping and resetting a model's weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.front_end import front_end_of
from jaxanalog._src.model import adc_ranges, reconfiguration
from jaxanalog._src.model.array_placement import beside, like
from jaxanalog._src.model.conversion.kernel_placement import digital, restarted
from jaxanalog._src.model.programming import Crossbars, check_programmed, named, rewritten
from jaxanalog._src.read import passes, programmed_layer, weight_scales
from jaxanalog._src.read.crossbar import OVERRIDES, Crossbar
from jaxanalog._src.read.weight_scales import WeightScaling

M = TypeVar("M")
Weights = dict[str, tuple[Array, Array | None]]
"""Each analog layer's kernel and bias, by path."""
NewWeights = Mapping[str, tuple[ArrayLike | None, ArrayLike | None]]


def get_weights(model: PyTree, *, programmed: bool = False) -> Weights:
    """Return each analog layer's kernel and bias, by path, as its digital twin would hold them.

    Learned output scales are multiplied in. With `programmed`, the weights are those that the
    devices stand for now, with their drift and its compensation, and not the targets.

    >>> import jaxanalog as ja
    >>> kernel, bias = ja.models.get_weights({"head": ja.tile.init(None, jnp.eye(2))})["head"]
    >>> kernel.tolist(), bias
    ([[1.0, 0.0], [0.0, 1.0]], None)
    """
    front_end = front_end_of(model)
    crossbars, biases = front_end.crossbars(model), front_end.biases(model)
    if checks.flag("programmed", programmed):
        check_programmed(crossbars, "call program first, or leave programmed out")
        crossbars = {path: c.over_stack(_with_programmed_weights) for path, c in crossbars.items()}
    found = {path: digital(crossbar) for path, crossbar in crossbars.items()}
    return {path: (w, biases[path] if b is None else b) for path, (w, b) in found.items()}


def _with_programmed_weights(crossbar: Crossbar) -> Crossbar:
    """Return one programmed layer with the weights that its devices stand for as its kernel."""
    (w, factor), layout = passes.weights_in_read(crossbar), crossbar.placement.layout
    assert factor is not None
    new = crossbar.with_matrix(layout.from_tiles(w * layout.spread(factor)))
    return dataclasses.replace(new, weight_clip=None)


def set_weights(model: M, weights: NewWeights) -> M:
    """Return the model with other kernels and biases in some layers. None keeps what is there.

    Those layers' weight scales and output scales start again. In a programmed model the weights
    are written into the same devices, which then drift for as long as they had. All the layers that
    share a kernel get its new value.

    >>> import jaxanalog as ja
    >>> model = {"head": ja.tile.init(None, jnp.zeros((1, 2)))}
    >>> ja.models.set_weights(model, {"head": (jnp.ones((1, 2)), None)})["head"].weights.tolist()
    [[1.0, 1.0]]
    """
    new = _with_weights(model, weights)
    front_end, stale = front_end_of(new), Crossbars()
    for path, crossbar in front_end.crossbars(new).items():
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
    return front_end.with_crossbars(new, stale) if stale else new


def _with_weights(model: M, weights: NewWeights) -> M:
    """Return the model with new weights, and with only the named layers programmed again."""
    example = "a dict of (kernel, bias) by layer, as ja.models.get_weights returns"
    checks.instance("weights", weights, kind=Mapping, example=example)
    front_end, old = front_end_of(model), get_weights(model)
    crossbars, changed, biases = front_end.crossbars(model), {}, {}
    for path, pair in weights.items():
        checks.choice("a layer's name", path, options=list(old))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"weights[{path!r}] is {checks.describe(pair)}; use (kernel, bias)")
        kernel = checked_like(f"kernel of {named(path)}", pair[0], old[path][0])
        if (bias := old[path][1]) is not None:
            bias = checked_like(f"bias of {named(path)}", pair[1], bias)
        elif pair[1] is not None:
            raise ValueError(f"bias of {named(path)} is given, but the layer has none; use None")
        crossbar = restarted(path, crossbars[path])
        if bias is not None and crossbar.bias is None:
            biases[path], bias = bias, None
        changed[path] = dataclasses.replace(crossbar, kernel=kernel, bias=bias)
    model = front_end.with_biases(model, biases) if biases else model
    return front_end.with_crossbars(model, rewritten(crossbars, changed))


def checked_like(name: str, new: ArrayLike | None, old: Array) -> Array:
    """Return a user's array with the shape, type and sharding of `old`. None gives `old`."""
    if new is None:
        return old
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
        omega: The largest device weight, for each scale. By default it is each tile's
            `weight_scaling.fraction`, and layers that have no scaling are passed over. If it is
            given, such layers get one scale for each tile.

    >>> import jaxanalog as ja
    >>> tile = ja.models.remap(ja.tile.init(None, jnp.array([[4.0, -2.0]])), omega=0.5)
    >>> ja.models.tiles(tile)["tile_0_0"].device_weights.tolist()
    [[0.5, -0.25]]
    """
    omega = checks.optional(checks.number)("omega", omega, above=0)
    front_end, changed = front_end_of(model), {}
    for path, old in front_end.crossbars(model).items():
        if (crossbar := old).programming is not None:
            raise ValueError(
                f"{named(path)} is programmed; remap the model before it is programmed"
            )
        scaling = crossbar.placement.tile.weight_scaling
        if omega and not scaling:
            scaling = WeightScaling(fraction=omega, per="tile")
            crossbar = crossbar.with_tile(crossbar.placement.tile.replace(weight_scaling=scaling))
        if scaling:
            fitted = _fitted_scales(scaling.replace(fraction=omega or scaling.fraction), crossbar)
            crossbar = dataclasses.replace(crossbar, weight_scale=beside(crossbar.kernel, fitted))
            changed[path] = adc_ranges.carried(path, old, crossbar)
    if not changed:
        raise ValueError("omega is None, and no layer has a tile.weight_scaling; give one of them")
    return front_end.with_crossbars(model, changed)


def _fitted_scales(scaling: WeightScaling, crossbar: Crossbar) -> Array:
    """Return the weight scales that fit a crossbar's present weights."""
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

    >>> import jaxanalog as ja
    >>> tile, ones = ja.tile.init(None, jnp.zeros((1, 2))), jax.nn.initializers.ones
    >>> ja.models.reset(tile, key=jax.random.key(0), kernel_init=ones).weights.tolist()
    [[1.0, 1.0]]
    """
    if key is None and kernel_init is not None:
        raise ValueError("kernel_init is given, which needs a key; pass key=, or leave it out")
    init = jax.nn.initializers.lecun_normal() if kernel_init is None else kernel_init
    checks.function("kernel_init", init, arguments=("key", "shape"))
    front_end, weights = front_end_of(model), get_weights(model)
    crossbars = front_end.crossbars(model)
    for path, (_, bias) in weights.items() if key is not None else ():
        kernel = _drawn_kernel(
            init, reconfiguration.layer_key(key, path, "weights"), crossbars[path]
        )
        weights[path] = kernel, None if bias is None else jnp.zeros_like(bias)
    learned = (OVERRIDES, "input_scale", "input_range", "range_count", "adc_range")
    fresh = {p: restarted(p, c, *learned) for p, c in crossbars.items()}
    return _with_weights(front_end.with_crossbars(model, fresh), weights)


def _drawn_kernel(init: Callable[..., Array], key: Array, crossbar: Crossbar) -> Array:
    """Return a new kernel, in which `init` has drawn each stacked layer's matrix."""
    layout, keys = crossbar.placement.kernel_layout, jax.random.split(key, crossbar.stack)
    matrices = jax.vmap(lambda key: init(key, (layout.n_in, layout.n_out)))(keys.ravel())
    return layout.from_matrix(matrices).reshape(crossbar.kernel.shape)

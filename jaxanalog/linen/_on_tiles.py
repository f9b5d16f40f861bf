"""What the analog Linen layers add to their Flax twins."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxanalog._crossbar.config import is_perturbed, needs_key
from jaxanalog._crossbar.state import Crossbar, Mounting
from jaxanalog._layers.dense import Weights
from jaxanalog.linen._crossbars import COLLECTION, REMEDY, UNMARKED
from jaxanalog.traces._paths import content
from jaxanalog.traces._weight import AnalogWeight, is_analog

_READS, _WEIGHTS = "noise", "weight_noise"


def operands(
    layer: Any, shape: tuple[int, ...], groups: int, mask: Any
) -> tuple[Array | None, Weights]:
    """Return the key and the weights of one call, creating the layer's variables if it has none."""
    mounting = Mounting(layer.tile, shape, groups, layer.tile.analog_bias and layer.use_bias)

    def param(name: str, init: Callable[..., Any], shape: tuple[int, ...], analog: bool) -> Any:
        marked = (lambda *args: AnalogWeight(init(*args), _mounting=mounting)) if analog else init
        return layer.param(name, marked, shape, layer.param_dtype)

    def promote_dtype(arrays: tuple, dtype: Any) -> Any:
        return layer.promote_dtype(*arrays, dtype=dtype)

    box, bias = param("kernel", layer.kernel_init, shape, True), None
    if layer.use_bias:
        bias = content(param("bias", layer.bias_init, shape[-1:], mounting.has_bias))
    crossbar = _crossbar(layer, box, bias if mounting.has_bias else None, mounting)
    tile = crossbar.acting
    is_warming = "range_count" in crossbar.own and not (tile.bypass or layer.is_initializing())
    is_warming &= layer.is_mutable_collection(COLLECTION)
    return _key(layer, _READS) if needs_key(tile) else None, Weights(
        crossbar,
        bias,
        layer.dtype,
        promote_dtype,
        layer.precision,
        _noise_key(layer, crossbar),
        functools.partial(_warm_up, layer) if is_warming else None,
        mask,
    )


def _name(layer: Any) -> str:
    return "/".join(layer.path) or type(layer).__name__


def _collection(mounting: Mounting, name: str) -> str:
    return "params" if mounting.is_parameter(name) else COLLECTION


def _crossbar(layer: Any, box: Any, bias: Array | None, mounting: Mounting) -> Crossbar:
    own = dict(getattr(box, "_held", None) or {})
    if not isinstance(box, AnalogWeight):
        _refuse_if_others_are_programmed(layer)
    elif own or box._first_tile:
        tile, known = box._mounting.tile, filter(None, (box._mounting.tile, box._first_tile))
        if layer.tile.replace(bypass=False) not in [one.replace(bypass=False) for one in known]:
            raise ValueError(
                f"{_name(layer)} has another tile than its variables were made for; change them"
                " with ja.inference.configure before they are programmed or overridden"
            )
        is_asked = layer.tile.bypass and layer.tile != box._first_tile
        is_bypassed = (tile.bypass or is_asked) if box._first_tile else layer.tile.bypass
        mounting = dataclasses.replace(box._mounting, tile=tile.replace(bypass=is_bypassed))
    for name in mounting.starts:
        collection = _collection(mounting, name)
        if layer.has_variable(collection, name):
            own[name] = content(layer.get_variable(collection, name))
        elif layer.is_initializing() and layer.is_mutable_collection(collection):
            own[name] = mounting.initial(name, functools.partial(layer.make_rng, "params"))
            layer.put_variable(collection, name, own[name])
    crossbar = Crossbar(jax.tree.leaves(box)[0], bias, own, mounting)
    crossbar.check(REMEDY)
    return crossbar


def _refuse_if_others_are_programmed(layer: Any) -> None:
    """`program` finds layers by their marks, so it has passed over one whose kernel has none."""
    params = layer.scope.root.variables().get("params")
    for box in filter(is_analog, jax.tree.leaves(params, is_leaf=is_analog)):
        if "chip" in (box._held or {}):
            raise ValueError(f"{_name(layer)} is not programmed, since its kernel {UNMARKED}")


def _key(layer: Any, stream: str) -> Array:
    if layer.has_rng(stream):
        return layer.make_rng(stream)
    if layer.is_initializing():  # Only the shapes matter.
        return jax.random.key(0)
    raise ValueError(
        f"{_name(layer)} has a noisy tile, and no RNG stream {stream!r}; pass"
        f" rngs={{{stream!r}: key}} to apply, and name it in the split_rngs of nn.scan, nn.vmap or"
        " nn.RNN"
    )


def _noise_key(layer: Any, crossbar: Crossbar) -> Array | None:
    training = layer.has_rng(_WEIGHTS)
    if "chip" not in crossbar.own:
        return _key(layer, _WEIGHTS) if is_perturbed(crossbar.acting, training) else None
    if training:
        raise ValueError(
            f"{_name(layer)} is programmed, and got the stream {_WEIGHTS!r}; leave that out, and"
            " train the variables that were passed to program"
        )
    return None


def _warm_up(layer: Any, crossbar: Crossbar, rows: Array) -> Crossbar:
    mounting = crossbar.mounting
    if not layer.is_mutable_collection(_collection(mounting, "input_range")):
        raise ValueError(
            f"{_name(layer)} warms up a learned input range; pass mutable=['params',"
            f" {COLLECTION!r}], or neither, and use ja.inference.calibrate"
        )
    warmed = crossbar.warmed(rows)
    for name, value in warmed.items():
        layer.put_variable(_collection(mounting, name), name, value)
    return crossbar.holding(**warmed)

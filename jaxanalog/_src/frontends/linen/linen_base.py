"""What the analog Linen layers add to their Flax twins."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax.core import meta
from jax import Array

from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.jax import tracing_modes
from jaxanalog._src.frontends.linen.layer_kinds import USES, bare_call, changes_its_kernel, twin_of
from jaxanalog._src.frontends.linen.lifts import CARRIED, key_from_outside
from jaxanalog._src.frontends.linen.linen_crossbars import COLLECTION, REMEDY, UNMARKED
from jaxanalog._src.read.calls import READS, WEIGHTS, Caller
from jaxanalog._src.read.cost_events import Label
from jaxanalog._src.read.crossbar.layer_state import PROGRAMMING, Crossbar, Placement
from jaxanalog._src.read.crossbar.tile_config import TileConfig, is_perturbed
from jaxanalog._src.read.layers.dense import Weights
from jaxanalog._src.traces.analog_weight import AnalogWeight, is_analog
from jaxanalog._src.traces.paths import content


def on_tiles(
    layer: Any, tile: TileConfig, args: tuple, kwargs: dict[str, Any], turn: int | None = None
) -> Array:
    """Run one call of a Flax layer on tiles, creating its variables if it has none.

    `turn` numbers the calls of a converted layer. Its kernel must have been converted with it.
    """
    twin = twin_of(type(layer))
    if changes_its_kernel(type(layer)):
        raise TypeError(
            f"{_name(layer)} overrides param, but tiles read the stored kernel; remove that"
        )
    use = USES[twin](layer, *args, **kwargs)
    placement = use.geometry.on(tile)
    if not layer.has_variable("params", "kernel"):
        bare_call(twin)(layer, *args, **kwargs)  # So the initial values are the twin's.
        for name in ("kernel", "bias")[: 1 + placement.has_bias]:
            box = AnalogWeight(layer.get_variable("params", name), _placement=placement)
            layer.put_variable("params", name, box)

    box, bias = meta.unbox(layer.get_variable("params", "kernel")), _bias(layer, use.geometry)
    held = dict(getattr(box, "_held", None) or {})
    carried = held.pop(CARRIED, {})
    placement = _in_force(layer, box, placement, bool(held) or turn is not None)
    own = held | _own(layer, placement, carried, turn is not None)
    own |= {"label": Label("/".join(layer.path))} if tracing_modes.counting.value else {}
    crossbar = Crossbar(jax.tree.leaves(box)[0], bias if placement.has_bias else None, placement)
    crossbar = crossbar.with_variables(own)
    crossbar.check(REMEDY)

    def promote_dtype(arrays: tuple, dtype: Any) -> Any:
        return layer.promote_dtype(*arrays, dtype=dtype)

    keys = _keys(layer, carried, turn, crossbar.tile_in_call)
    is_storing = layer.is_mutable_collection(COLLECTION) and not layer.is_initializing()
    caller = Caller(
        _name(layer),
        functools.partial(_key, layer, keys),
        training=WEIGHTS in keys,
        to_evaluate=f"leave out the stream {WEIGHTS!r}",
        store=functools.partial(_store, layer, placement) if is_storing else None,
    )
    options = layer.dtype, promote_dtype, layer.precision, caller, use.mask, use.out_dtype
    return use.product(use.inputs, Weights(crossbar, bias, *options))


def _name(layer: Any) -> str:
    return "/".join(layer.path) or type(layer).__name__


def _collection(placement: Placement, name: str) -> str:
    return "params" if placement.is_parameter(name) else COLLECTION


def _bias(layer: Any, geometry: Any) -> Array | None:
    if geometry.bias_shape is None:
        return None
    bias = content(meta.unbox(layer.get_variable("params", "bias")))
    if (shape := getattr(bias, "shape", None)) != geometry.bias_shape:
        state = "is missing" if bias is None else f"has shape {shape}"
        raise ValueError(f"bias of {_name(layer)} {state}; give one of {geometry.bias_shape}")
    return bias


def _in_force(layer: Any, box: Any, asked: Placement, is_binding: bool) -> Placement:
    """Return the layer's own placement, or its kernel's if that has been changed since."""
    if not isinstance(box, AnalogWeight):
        _refuse_if_others_are_programmed(layer)
        return asked
    stored, first = box._placement, box._first_tile
    if stored is not None and stored.axes != asked.axes:
        raise ValueError(
            f"{_name(layer)} sums over other axes than its kernel lies on tiles for; keep one"
            " einsum_str, or use a layer for each"
        )
    if stored is None or not (is_binding or first):
        return asked
    known = [tile.replace(bypass=False) for tile in (stored.tile, first) if tile]
    if asked.tile.replace(bypass=False) not in known:
        raise ValueError(
            f"{_name(layer)} has another tile than its variables were made for; use the module"
            " that goes with them, or change them with ja.inference.configure"
        )
    is_asked = asked.tile.bypass and asked.tile != first
    is_bypassed = (stored.tile.bypass or is_asked) if first else asked.tile.bypass
    return dataclasses.replace(stored, tile=stored.tile.replace(bypass=is_bypassed))


def _own(layer: Any, placement: Placement, carried: dict, is_converted: bool) -> dict[str, Array]:
    """Return the arrays that the config asks for. `init` creates them."""
    own = {}
    for name in placement.array_specs:
        collection = _collection(placement, name)
        is_mutable = layer.is_mutable_collection(collection)
        if layer.has_variable(collection, name):
            own[name] = content(layer.get_variable(collection, name))
        elif name in carried:
            own[name] = carried[name]
        elif layer.is_initializing() and is_mutable:
            own[name] = placement.initial(name, functools.partial(layer.make_rng, "params"))
            layer.put_variable(collection, name, own[name])
        elif layer.is_initializing() and is_converted:  # The model stores it, outside the lift.
            own[name] = placement.initial(name, lambda: jax.random.key(0))
    return own


def _refuse_if_others_are_programmed(layer: Any) -> None:
    """`program` finds layers by their marks, so it has passed over one whose kernel has none."""
    params = layer.scope.root.variables().get("params")
    for box in filter(is_analog, jax.tree.leaves(params, is_leaf=is_analog)):
        if PROGRAMMING in (box._held or {}):
            raise ValueError(f"{_name(layer)} is not programmed, since its kernel {UNMARKED}")


def _keys(
    layer: Any, carried: dict, turn: int | None, tile: TileConfig
) -> dict[str, Callable[[], Array]]:
    """Return what makes the next key, for each stream that reaches the layer."""
    keys: dict[str, Callable[[], Array]] = {}
    for stream in (READS, WEIGHTS):
        if layer.has_rng(stream):
            keys[stream] = functools.partial(layer.make_rng, stream)
        elif stream in carried:
            keys[stream] = functools.partial(jax.random.fold_in, carried[stream], turn or 0)
    is_wanted = WEIGHTS not in keys and is_perturbed(tile, training=True)
    if is_wanted and (key := key_from_outside(layer, WEIGHTS)) is not None:
        keys[WEIGHTS] = lambda: key
    return keys


def _key(layer: Any, keys: dict[str, Callable[[], Array]], stream: str) -> Array:
    if stream in keys:
        return keys[stream]()
    if layer.is_initializing():  # Only the shapes matter.
        return jax.random.key(0)
    raise ValueError(
        f"{_name(layer)} has a noisy tile, and no RNG stream {stream!r}; pass"
        f" rngs={{{stream!r}: key}} to apply, and name it in the split_rngs of nn.scan, nn.vmap or"
        " nn.RNN"
    )


def _store(layer: Any, placement: Placement, arrays: Tree) -> None:
    if not layer.is_mutable_collection(_collection(placement, "input_range")):
        raise ValueError(
            f"{_name(layer)} warms up a learned input range; pass mutable=['params',"
            f" {COLLECTION!r}], or neither, and use ja.inference.calibrate"
        )
    for name, value in arrays.items():
        layer.put_variable(_collection(placement, name), name, value)

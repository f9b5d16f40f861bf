"""The crossbars of an NNX model."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxanalog import _checks
from jaxanalog._models.programming import Crossbars, named
from jaxanalog._models.settings import layer_key
from jaxanalog.nnx._on_tiles import STREAM, OnTiles, needs_stream

M = TypeVar("M", bound=nnx.Module)


def layers(model: nnx.Module) -> dict[str, OnTiles]:
    """Return a model's analog layers by path."""
    _checks.instance("model", model, kind=nnx.Module, example="an NNX module")
    found = {
        "/".join(map(str, path)): layer
        for path, layer in nnx.iter_modules(model)
        if isinstance(layer, OnTiles)
    }
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__} with no analog layer; build it with"
            " ja.nnx.AnalogLinear or ja.nnx.AnalogConv"
        )
    return found


def crossbars(model: nnx.Module) -> Crossbars:
    """Return their crossbars."""
    return {path: layer._crossbar() for path, layer in layers(model).items()}


def copied(model: M) -> M:
    """Return a model with variables and buffers of its own, so that either can be donated."""
    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.tree.map(jnp.copy, state), copy=True)


def with_crossbars(model: M, changed: Crossbars) -> M:
    """Return a copy of the model with other crossbars."""
    model = nnx.clone(model)
    for path, layer in layers(model).items():
        if path in changed:
            if layer.tile.out_scale and not changed[path].mounting.has_out_scales_of(
                layer._mounting()
            ):
                _refuse_shared(model, path)
            layer._hold(changed[path])
    return copied(model)


def _refuse_shared(model: nnx.Module, path: str) -> None:
    for places in nnx.find_duplicates(model, only=nnx.Param):
        if any("/".join(map(str, place[:-1])) == path for place in places):
            raise ValueError(
                f"out_scale of {named(path)} would move into a kernel that another layer shares;"
                " keep out_scale as it is"
            )


def set_values(model: M, changed: Crossbars) -> M:
    """Give the model itself the overrides of other crossbars."""
    for path, layer in layers(model).items():
        if path in changed:
            layer._set("values", changed[path].own["values"])
    return model


def with_streams(model: M, key: Array | None, only_missing: bool = False) -> M:
    """Return a copy of the model whose layers have new streams of noise."""
    model = nnx.clone(model)
    for path, layer in layers(model).items():
        if needs_stream(layer.tile) and not (only_missing and layer.rngs is not None):
            shape = layer._crossbar().stack if layer.rngs is None else layer.rngs.key.shape
            keys = jax.random.split(layer_key(key, path, "a stream of noise"), shape)
            layer.rngs = nnx.data(nnx.RngStream(keys, tag=STREAM))
    return model


def check_evaluating(model: nnx.Module) -> None:
    """Refuse a model in training mode."""
    for path, layer in layers(model).items():
        if not layer.deterministic:
            raise ValueError(f"{named(path)} is in training mode; call model.eval() first")

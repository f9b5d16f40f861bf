"""The crossbars of an NNX model."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxanalog._src.frontends.nnx.module_graph import modules
from jaxanalog._src.frontends.nnx.nnx_base import OnTiles
from jaxanalog._src.frontends.nnx.streams import STREAM, Stream, needs_stream
from jaxanalog._src.model.array_placement import beside
from jaxanalog._src.model.conversion.tile_rules import joined
from jaxanalog._src.model.programming import Crossbars, named
from jaxanalog._src.model.reconfiguration import layer_key
from jaxanalog._src.read.cost_events import Label
from jaxanalog._src.read.crossbar.layer_state import OVERRIDES

M = TypeVar("M", bound=nnx.Module)


def found_layers(model: Any) -> dict[str, OnTiles]:
    """Return a model's analog layers by path, if it has any."""
    found = modules(model).items()
    return {path: m for path, m in found if isinstance(m, OnTiles) and "tile" in vars(m)}


def layers(model: Any) -> dict[str, OnTiles]:
    """Return a model's analog layers by path."""
    if not (found := found_layers(model)):
        raise ValueError(
            f"model is a {type(model).__name__} with no analog layer; make one with ja.nnx.convert"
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
    for path, layer in layers(model).items():
        is_scaled = path in changed and layer.tile.out_scale
        if is_scaled and not changed[path].placement.has_out_scales_of(layer._placement()):
            _refuse_shared(model, path)
    return copied(holding(model, changed))


def holding(model: M, changed: Crossbars) -> M:
    """Return the model with other crossbars. The two share their other arrays."""
    model = nnx.clone(model)
    for path, layer in layers(model).items():
        if path in changed:
            layer._hold(changed[path])
    return model


def biases(model: Any) -> dict[str, Array | None]:
    """Return each analog layer's bias, whether that is analog or not."""
    found = {path: layer._params()[1] for path, layer in layers(model).items()}
    return {path: None if bias is None else bias[...] for path, bias in found.items()}


def with_biases(model: M, changed: dict[str, Array]) -> M:
    """Return the model with other biases. The two share their other arrays."""
    model = nnx.clone(model)
    for path, layer in layers(model).items():
        if path in changed:
            layer._params()[1].set_value(changed[path])
    return model


def moved(model: M, device: Any) -> M:
    """Return a copy of the model on another JAX device."""
    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.device_put(state, device, may_alias=False), copy=True)


def evaluate(model: Any) -> None:
    """Put the model itself in evaluation mode."""
    for node in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module)):
        if isinstance(node, nnx.Module):
            node.eval()


def evaluating(model: M) -> M:
    """Return a clone of the model whose analog layers are in evaluation mode."""
    model = nnx.clone(model)
    for layer in layers(model).values():
        layer.deterministic = True
    return model


def _refuse_shared(model: nnx.Module, path: str) -> None:
    for places in nnx.find_duplicates(model, only=nnx.Param):
        if any(joined(place[:-1]) == path for place in places):
            raise ValueError(
                f"out_scale of {named(path)} would move into a kernel that another layer shares;"
                " keep out_scale as it is"
            )


@contextlib.contextmanager
def labelled(model: Any) -> Iterator[None]:
    """Within this, the model's own layers report their events under their paths."""
    found = found_layers(model)
    for path, layer in found.items():
        layer._label = nnx.static(Label(path))  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for layer in found.values():
            del layer._label  # type: ignore[attr-defined]


def set_values(model: M, changed: Crossbars) -> M:
    """Give the model itself the overrides of other crossbars."""
    for path, layer in layers(model).items():
        if path in changed:
            layer._set(OVERRIDES, changed[path].overrides)
    return model


def with_streams(model: M, key: Array | None, only_missing: bool = False) -> M:
    """Return a copy of the model whose layers have new streams of noise."""
    model = nnx.clone(model)
    for path, layer in layers(model).items():
        old = layer.noise_rngs
        if needs_stream(layer.tile) and not (only_missing and old is not None):
            shape = layer._crossbar().stack if old is None else old.key.shape
            keys = jax.random.split(layer_key(key, path, "a stream of noise"), shape)
            stream = beside(layer._params()[0].get_value(), Stream(keys, tag=STREAM))
            layer.noise_rngs = nnx.data(stream)
    return model


def check_evaluating(model: nnx.Module) -> None:
    """Refuse a model in training mode."""
    for path, layer in layers(model).items():
        if layer.deterministic is not None and not layer.deterministic:
            raise ValueError(f"{named(path)} is in training mode; call model.eval() first")

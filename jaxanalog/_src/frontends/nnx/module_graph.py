"""The graph of an NNX model: its modules, analog layers and weights by path, and copies of it."""

import dataclasses
from collections.abc import Mapping
from types import UnionType
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.nnx.nnx_layers import kernel_of, twin_of
from jaxanalog._src.frontends.nnx.nnx_linear import AnalogLayer, Stream, is_on_tiles, needs_stream
from jaxanalog._src.model.array_placement import beside
from jaxanalog._src.model.conversion.tile_rules import joined, outer_paths
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.model.reconfiguration import layer_key
from jaxanalog._src.read.crossbar import LEARNED, TILE_ARRAYS, Placement
from jaxanalog._src.read.product import READS

M = TypeVar("M")
Modules = Mapping[str, nnx.Module]
Variables = dict[str, nnx.Variable[Array]]

NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)


def outermost_modules(model: PyTree) -> list[nnx.Module]:
    """Return the model if it is a module, or else the modules in that container."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
    return [node for node in nodes if isinstance(node, nnx.Module)]


def modules_of(model: PyTree) -> Modules:
    """Return all modules of a model or a container by path. A shared one has its first path."""
    if not outermost_modules(model):
        raise TypeError(f"model is {checks.describe(model)}; use an NNX module")
    return {joined(path): m for path, m in nnx.iter_graph(model) if isinstance(m, nnx.Module)}


def analog_layers(model: PyTree) -> dict[str, AnalogLayer]:
    """Return a model's analog layers by path. There may be none."""
    return {path: module for path, module in modules_of(model).items() if is_on_tiles(module)}


def crossbars_of(model: PyTree) -> Crossbars:
    """Return the crossbar of each of a model's analog layers by path. There may be none."""
    return {path: layer._crossbar() for path, layer in analog_layers(model).items()}


def placed_weights(layer: AnalogLayer) -> tuple[Placement, list[str]]:
    """Return a layer's placement with any memory, and the names of its parameters on the tiles.

    No array is read, so the layer may be abstract.
    """
    memory = layer._programmed.memory if layer._programmed else None
    placement = dataclasses.replace(layer._placement(), memory=memory)
    return placement, [layer._KERNEL, "bias"][: 1 + placement.has_bias]


def learned_ids(module: nnx.Module) -> tuple[int, ...]:
    """Return what is equal for two layers if they share all that would move into their kernel."""
    return tuple(id(vars(module).get(name)) for name in LEARNED)


def enclosing(path: str, modules: Modules) -> list[str]:
    """Return the paths of the modules at and around a path, the innermost first."""
    return [outer for outer in dict.fromkeys([*outer_paths(path), ""]) if outer in modules]


def stack_depths(modules: Modules) -> dict[str, int]:
    """Return along how many axes each module is stacked, as far as Flax's own layers show it."""
    known: dict[str, int] = {}
    for path, module in modules.items():
        if (depth := _stack_depth(module)) is not None:
            known |= {p: min(depth, known.get(p, depth)) for p in enclosing(path, modules)}
    return {
        path: next((known[p] for p in enclosing(path, modules) if p in known), 0)
        for path in modules
    }


def _stack_depth(module: nnx.Module) -> int | None:
    """Return the number of extra axes on a layer's weights, or None if its kind does not tell."""
    if (twin := twin_of(module)) is None:
        scale = getattr(module, "scale", None) if isinstance(module, NORMS) else None
        return None if scale is None else len(scale.shape) - 1
    rank = len(kernel_of(module, twin).shape)
    if isinstance(module, nnx.LinearGeneral):
        return rank - len((*module.batch_axis, *module.in_features, *module.out_features))
    return rank - (len(module.kernel_shape) if hasattr(module, "kernel_shape") else 2)


def parameters(model: PyTree, kind: type | UnionType = nnx.Param) -> Variables:
    """Return the digital model's variables of a kind, by path: all but those that tiles add."""
    added = {
        id(vars(module).get(name))
        for module in modules_of(model).values()
        if isinstance(module, AnalogLayer)
        for name in TILE_ARRAYS
    }
    nodes = ((joined(p), v) for p, v in nnx.iter_graph(model) if isinstance(v, nnx.Variable))
    return {path: v for path, v in nodes if isinstance(v, kind) and id(v) not in added}


def loose_matrices(model: PyTree) -> Variables:
    """Return the weight matrices that are in no layer of a kind that can be analog, by path."""
    modules = modules_of(model)
    depths = stack_depths(modules)
    in_layers = {
        id(variable)
        for module in modules.values()
        if (twin := twin_of(module))
        for variable in (kernel_of(module, twin), getattr(module, "bias", None))
    }
    return {
        path: variable
        for path, variable in parameters(model).items()
        for owner in enclosing(path, modules)[:1]
        if id(variable) not in in_layers and not isinstance(modules[owner], NORMS)
        if sum(size > 1 for size in getattr(variable, "shape", ())[depths[owner] :]) > 1
    }


def refuse_abstract(model: PyTree, remedy: str) -> None:
    """Refuse a model in which a variable is only a shape."""
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        if any(isinstance(a, jax.ShapeDtypeStruct) for a in jax.tree.leaves(variable)):
            raise ValueError(f"model is abstract, and {joined(path)} has no value; {remedy}")


def copied(model: M) -> M:
    """Return a copy with variables and buffers of its own, so that either model can be donated."""
    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.tree.map(jnp.copy, state), copy=True)


def with_streams(model: M, key: Array | None, only_missing: bool = False) -> M:
    """Return a clone in which each noisy layer, or each that lacks one, has a new stream."""
    model = nnx.clone(model)
    for path, layer in analog_layers(model).items():
        old = layer.noise_rngs
        if needs_stream(layer.tile) and not (only_missing and old is not None):
            shape = layer._crossbar().stack if old is None else old.key.shape
            keys = jax.random.split(layer_key(key, path, "a stream of noise"), shape)
            stream = beside(layer._params()[0].get_value(), Stream(keys, tag=READS))
            layer.noise_rngs = nnx.data(stream)
    return model

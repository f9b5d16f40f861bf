"""The modules of an NNX model by path, and which of its parameters are weight matrices."""

from typing import Any

import jax
from flax import nnx

from jaxanalog._src.base import checks
from jaxanalog._src.frontends.nnx.nnx_base import OnTiles
from jaxanalog._src.frontends.nnx.nnx_layers import TWINS, twin_of
from jaxanalog._src.model.conversion.tile_rules import joined, outer_paths
from jaxanalog._src.read.crossbar.layer_state import TILE_ARRAYS

NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)


def modules(model: Any) -> dict[str, nnx.Module]:
    """Return the modules of a model, or of a container. A shared one has its first path."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
    if not any(isinstance(node, nnx.Module) for node in nodes):
        raise TypeError(f"model is {checks.describe(model)}; use an NNX module")
    return {joined(path): m for path, m in nnx.iter_graph(model) if isinstance(m, nnx.Module)}


def refuse_abstract(model: Any, remedy: str) -> None:
    """Refuse a model in which a variable is only a shape."""
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        if any(isinstance(a, jax.ShapeDtypeStruct) for a in jax.tree.leaves(variable)):
            raise ValueError(f"model is abstract, and {joined(path)} has no value; {remedy}")


def around(path: str, found: dict[str, nnx.Module]) -> list[str]:
    """Return the paths of the modules that hold something, the innermost first."""
    return [outer for outer in dict.fromkeys([*outer_paths(path), ""]) if outer in found]


def aliases(model: Any) -> list[list[str]]:
    """Return the paths of each module or variable that has several."""
    return [list(map(joined, paths)) for paths in nnx.find_duplicates(model)]


def depths(found: dict[str, nnx.Module]) -> dict[str, int]:
    """Return along how many axes each module is stacked, as far as Flax's own layers show it."""
    known: dict[str, int] = {}
    for path, module in found.items():
        if (depth := _depth(module)) is not None:
            known |= {outer: min(depth, known.get(outer, depth)) for outer in around(path, found)}
    return {path: next((known[p] for p in around(path, found) if p in known), 0) for path in found}


def _depth(module: Any) -> int | None:
    if (twin := twin_of(module)) is None:
        scale = getattr(module, "scale", None) if isinstance(module, NORMS) else None
        return None if scale is None else scale.ndim - 1
    kernel = getattr(module, TWINS[twin]._KERNEL)
    if isinstance(module, nnx.LinearGeneral):
        return kernel.ndim - len((*module.batch_axis, *module.in_features, *module.out_features))
    return kernel.ndim - len(getattr(module, "kernel_shape", "io"))


def parameters(model: Any, kind: Any = nnx.Param) -> dict[str, nnx.Variable]:
    """Return the parameters of the digital model: all but what tiles add."""
    found = modules(model)
    added = {
        id(vars(module).get(name))
        for module in found.values()
        if isinstance(module, OnTiles)
        for name in TILE_ARRAYS
    }
    nodes = ((joined(path), node) for path, node in nnx.iter_graph(model))
    return {path: v for path, v in nodes if isinstance(v, kind) and id(v) not in added}


def loose_matrices(model: Any) -> dict[str, nnx.Variable]:
    """Return the weight matrices that are in none of the layers that have an analog twin."""
    found = modules(model)
    depth = depths(found)
    taken = {
        id(getattr(module, name, None))
        for module in found.values()
        if (twin := twin_of(module))
        for name in (TWINS[twin]._KERNEL, "bias")
    }
    return {
        path: variable
        for path, variable in parameters(model).items()
        for owner in around(path, found)[:1]
        if id(variable) not in taken and not isinstance(found[owner], NORMS)
        if sum(size > 1 for size in getattr(variable, "shape", ())[depth[owner] :]) > 1
    }

"""Naming the leaves of any state, so that twins in analog and digital form have the same names."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey, keystr

from jaxanalog._src.write.optim.hardware_aware import HardwareAwareState

_WRAPPERS = (GetAttrKey("value"), GetAttrKey("_own"))
_COLLECTIONS = ("params", "analog")


def is_graph(node: Any) -> bool:
    """Return whether a node is an NNX object, whose variables may be shared."""
    return "flax.nnx" in sys.modules and isinstance(node, sys.modules["flax.nnx"].Pytree)


def name_of(part: str, tree: Any, keys: Sequence[Any]) -> str:
    """Return the name at a path, without wrappers and without Linen's two collections."""
    while isinstance(tree, Mapping) and "params" in tree and len(keys) > 1:
        if getattr(keys[0], "key", None) not in _COLLECTIONS:
            break
        tree, keys = tree[keys[0].key], keys[1:]
    names = [part]
    for key in keys:
        if key == GetAttrKey("_held"):  # What a kernel's box holds belongs to its layer.
            names.pop()
        elif key not in _WRAPPERS:
            names.append(keystr((key,), simple=True))
    return "/".join(names)


def nodes(part: str, tree: Any, kind: Any) -> dict[str, Any]:
    """Return the outermost nodes of a kind by name."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return {name_of(part, tree, keys): node for keys, node in found if isinstance(node, kind)}


def with_nodes(part: str, tree: Any, kind: Any, new: Mapping[str, Any]) -> Any:
    """Return a tree in which some of those are others."""

    def one(keys: Any, node: Any) -> Any:
        return new.get(name_of(part, tree, keys), node) if isinstance(node, kind) else node

    return jax.tree.map_with_path(one, tree, is_leaf=lambda n: isinstance(n, kind)) if new else tree


def flatten(part: str, tree: Any) -> tuple[dict[str, Any], Callable[[Mapping[str, Any]], Any]]:
    """Return the leaves by name, and a function that builds a new tree around others."""
    outer, structure = jax.tree.flatten_with_path(tree, is_leaf=is_graph)
    graphs = {i: node for i, (_, node) in enumerate(outer) if is_graph(node)}
    nnx: Any = sys.modules.get("flax.nnx")
    graph, state = nnx.split(graphs) if graphs else (None, {})
    inner, state_structure = jax.tree.flatten_with_path(state)
    plain = [pair for i, pair in enumerate(outer) if i not in graphs]
    paths = [((*outer[keys[0].key][0], *keys[1:]), leaf) for keys, leaf in inner] + plain

    around, leaves = nodes(part, tree, HardwareAwareState), {}
    for keys, leaf in paths:
        name = name_of(part, tree, keys)
        for prefix in around:
            name = name.replace(f"{prefix}/inner/", f"{prefix}/", 1)
        if name in leaves:
            raise ValueError(f"two arrays have the name {name!r}; rename one")
        leaves[name] = leaf

    def rebuild(new: Mapping[str, Any]) -> Any:
        values = [new[name] for name in leaves]
        state = jax.tree.unflatten(state_structure, values[: len(inner)])
        objects, rest = (
            nnx.merge(graph, state, copy=True) if graphs else {},
            iter(values[len(inner) :]),
        )
        return jax.tree.unflatten(
            structure, [objects[i] if i in graphs else next(rest) for i in range(len(outer))]
        )

    return leaves, rebuild


def is_within(name: str, prefixes: Sequence[str]) -> bool:
    """Return whether a name is one of some, or lies under one."""
    return f"{name}/".startswith(tuple(f"{prefix}/" for prefix in prefixes))

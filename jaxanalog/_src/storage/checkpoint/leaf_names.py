"""Naming the leaves of any state, so that twins in analog and digital form have the same names.

A name, such as "model/encoder/0/kernel", starts with the part of the checkpoint that it is in.
These names are a stored format.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import UnionType

import jax
from jax.tree_util import DictKey, GetAttrKey, keystr

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.write.optim.hardware_aware import HardwareAwareState

_WRAPPERS = (GetAttrKey("value"), GetAttrKey("_own"))
_COLLECTIONS = ("params", "analog")


def is_graph(node: object) -> bool:
    """Return whether a node is an NNX object, whose variables may be shared."""
    return "flax.nnx" in sys.modules and isinstance(node, sys.modules["flax.nnx"].Pytree)


def name_of(part: str, tree: PyTree, keys: Sequence[object]) -> str:
    """Return the name at a path of pytree keys, without wrappers or Linen's two collections."""
    while isinstance(tree, Mapping) and "params" in tree and len(keys) > 1:
        if not isinstance(keys[0], DictKey) or keys[0].key not in _COLLECTIONS:
            break
        tree, keys = tree[keys[0].key], keys[1:]
    names = [part]
    for key in keys:
        if key == GetAttrKey("_held"):  # What a kernel's box holds belongs to its layer.
            names.pop()
        elif key not in _WRAPPERS:
            names.append(keystr((key,), simple=True))
    return "/".join(names)


def nodes(part: str, tree: PyTree, kind: type | UnionType) -> dict[str, PyTree]:
    """Return the outermost nodes of a kind by name."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return {name_of(part, tree, keys): node for keys, node in found if isinstance(node, kind)}


def with_nodes(
    part: str, tree: PyTree, kind: type | UnionType, new: Mapping[str, PyTree]
) -> PyTree:
    """Return a tree with the outermost nodes of a kind replaced by `new`, where it names them."""

    def one(keys: Sequence[object], node: object) -> PyTree:
        return new.get(name_of(part, tree, keys), node) if isinstance(node, kind) else node

    return jax.tree.map_with_path(one, tree, is_leaf=lambda n: isinstance(n, kind)) if new else tree


def flatten(
    part: str, tree: PyTree
) -> tuple[dict[str, PyTree], Callable[[Mapping[str, PyTree]], PyTree]]:
    """Return the leaves by name, and a function that builds the tree again from new leaves."""
    outer, structure = jax.tree.flatten_with_path(tree, is_leaf=is_graph)
    graphs = {i: node for i, (_, node) in enumerate(outer) if is_graph(node)}
    graph, state = sys.modules["flax.nnx"].split(graphs) if graphs else (None, {})
    inner, state_structure = jax.tree.flatten_with_path(state)
    plain = [pair for i, pair in enumerate(outer) if i not in graphs]
    paths = [((*outer[keys[0].key][0], *keys[1:]), leaf) for keys, leaf in inner] + plain

    # The state within `hardware_aware` is named as if it stood alone.
    around, leaves = nodes(part, tree, HardwareAwareState), {}
    for keys, leaf in paths:
        name = name_of(part, tree, keys)
        for prefix in around:
            name = name.replace(f"{prefix}/inner/", f"{prefix}/", 1)
        if name in leaves:
            raise ValueError(f"two arrays have the name {name!r}; rename one")
        leaves[name] = leaf

    def rebuild(new: Mapping[str, PyTree]) -> PyTree:
        values = [new[name] for name in leaves]
        state = jax.tree.unflatten(state_structure, values[: len(inner)])
        objects = sys.modules["flax.nnx"].merge(graph, state, copy=True) if graphs else {}
        rest = iter(values[len(inner) :])
        return jax.tree.unflatten(
            structure, [objects[i] if i in graphs else next(rest) for i in range(len(outer))]
        )

    return leaves, rebuild


def is_within(name: str, prefixes: Sequence[str]) -> bool:
    """Return whether a name is one of `prefixes`, or lies under one of them."""
    return f"{name}/".startswith(tuple(f"{prefix}/" for prefix in prefixes))

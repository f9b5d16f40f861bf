"""Parameters by path, the same for weights, gradients and traces, in any kind of pytree."""

from collections.abc import Callable, Sequence

import jax

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.traces.trace import is_trace

Path = str | Sequence[str | int]


def _is_parameter(node: object) -> bool:
    """Return whether a node is a trace, an analog weight or a Flax wrapper, and so has one path."""
    return is_trace(node) or is_analog(node) or is_wrapper(node)


def is_analog(node: object) -> bool:
    """Return whether a node of a pytree is an analog parameter.

    The mark is a class attribute, so that a front end's own parameter type can carry it.
    """
    return getattr(type(node), "is_analog", False) is True


def is_wrapper(node: object) -> bool:
    """Return whether a node is one of Flax's wrappers of an array."""
    return is_variable(node) or _has(node, "unbox")


def is_variable(node: object) -> bool:
    """Return whether a node is one of NNX's mutable variables, without importing Flax."""
    return _has(node, "get_metadata") and _has(node, "set_value")


def _has(node: object, method: str) -> bool:
    return callable(getattr(type(node), method, None))


def map_parameters(f: Callable[..., PyTree], tree: PyTree, *rest: PyTree) -> PyTree:
    """Return a tree of `f(path, parameter, *others)`, with paths like "encoder/0/kernel"."""

    def visit(keys: tuple[object, ...], *nodes: PyTree) -> PyTree:
        return f(jax.tree_util.keystr(keys, simple=True, separator="/"), *nodes)

    return jax.tree.map_with_path(visit, tree, *rest, is_leaf=_is_parameter)


def parameters(tree: PyTree) -> dict[str, PyTree]:
    """Return the parameters of a tree by path."""
    found: dict[str, PyTree] = {}

    def record(path: str, node: PyTree) -> None:
        if path in found:
            raise ValueError(f"two parameters have the path {path!r}; rename one")
        found[path] = node

    map_parameters(record, tree)
    return found


def content(parameter: PyTree) -> PyTree:
    """Return the one array or trace inside a parameter's wrappers, or None if there is not one."""
    leaves = jax.tree.leaves(parameter, is_leaf=is_trace)
    return leaves[0] if len(leaves) == 1 else None


def with_content(parameter: PyTree, value: PyTree) -> PyTree:
    """Return a parameter's wrappers around another array or trace."""
    return jax.tree.map(lambda _: value, parameter, is_leaf=is_trace)


def find(tree: PyTree, path: Path) -> tuple[str, PyTree]:
    """Return a path as text, and the parameter at that path. Refuse a path that has none."""
    text = path if isinstance(path, str) else "/".join(map(str, path))
    known = parameters(tree)
    if text not in known:
        raise ValueError(
            f"path is {text!r}, which names no parameter; {checks.suggest(text, known)}"
        )
    return text, known[text]

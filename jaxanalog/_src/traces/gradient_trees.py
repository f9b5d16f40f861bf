"""Operations on whole gradient trees."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base.arrays import is_float
from jaxanalog._src.traces.applied_change import plain, refuse_changes
from jaxanalog._src.traces.paths import Path, content, find, map_parameters, with_content
from jaxanalog._src.traces.trace import Trace, is_trace, shrinkage


def _map(on_trace: Callable[..., Any], on_array: Callable[..., Any], *trees: Any) -> Any:
    def visit(leaf: Any, *others: Any) -> Any:
        if is_trace(leaf):
            return on_trace(leaf, *others)
        return on_array(leaf, *others) if is_float(leaf) else leaf

    refuse_changes(trees)
    return jax.tree.map(visit, *trees, is_leaf=is_trace)


def dense(grads: Any) -> Any:
    """Return the ordinary gradients, in the structure that `jax.grad` gives.

    The updates of an in-memory optimizer become plain arrays too.
    """

    def boxed(trace: Trace) -> Any:
        return trace.dense() if trace._box is None else trace._box.unflatten([trace.dense()])

    return _map(boxed, lambda array: array, plain(grads))


def empty(grads: Any) -> Any:
    """Return empty traces and zero gradients, from which `join` can accumulate."""
    return _map(Trace.emptied, jnp.zeros_like, grads)


def join(grads: Any, *more: Any) -> Any:
    """Accumulate gradients: join the traces, and add the arrays."""
    for other in more:
        grads = _map(Trace.join, lambda a, b: a + b, grads, other)
    return grads


def join_stacked(grads: Any) -> Any:
    """Accumulate along the leading axis that `lax.scan` or `jax.vmap` over `ja.grad` adds."""
    return _map(Trace.join_stacked, lambda array: array.sum(0), grads)


def scale(grads: Any, factor: ArrayLike) -> Any:
    """Multiply every gradient by a scalar."""
    return _map(
        lambda trace: trace.scale(factor), lambda a: (a * factor).astype(jnp.result_type(a)), grads
    )


def global_norm(grads: Any) -> Array:
    """Return the L2 norm of all gradients together. It is finite only if they all are."""
    arrays = [jnp.abs(leaf) for leaf in jax.tree.leaves(dense(grads)) if is_float(leaf)]
    squares = (jnp.sum(a.astype(jnp.promote_types(a.dtype, jnp.float32)) ** 2) for a in arrays)
    return jnp.sqrt(sum(squares, jnp.float32(0)))


def clip_by_global_norm(grads: Any, max_norm: ArrayLike) -> Any:
    """Scale all gradients alike, so that their global norm is at most `max_norm`."""
    return scale(grads, shrinkage(global_norm(grads), max_norm))


def get(grads: Any, path: Path) -> Any:
    """Return one parameter's trace or gradient. A path is "a/0/kernel" or ("a", 0, "kernel")."""
    return content(find(grads, path)[1])


def remove(grads: Any, path: Path) -> Any:
    """Return the gradients with one parameter's trace emptied, or its gradient zeroed."""
    return replace(grads, path, empty(get(grads, path)))


def replace(grads: Any, path: Path, value: Trace | ArrayLike) -> Any:
    """Return the gradients with another trace or array, of the same shape, for one parameter."""
    target, parameter = find(grads, path)
    old = content(parameter)
    new: Any = value if is_trace(value) else jnp.asarray(value)
    if new.shape != old.shape:
        raise ValueError(f"value has shape {new.shape}; use that of {target}, {old.shape}")
    if is_trace(old) and is_trace(new):
        new = dataclasses.replace(new, _box=old._box, _spec=old._spec)
    elif is_trace(old) and old._box is not None:
        new = old._box.unflatten([new])
    new = with_content(parameter, new)
    return map_parameters(lambda path, node: new if path == target else node, grads)

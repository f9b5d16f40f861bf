"""JAX's loops, for carried values that `jax.shard_map` may know to differ between replicas.

It wants a value to vary over the same axes at the start and after each trip. Here all carried
values vary wherever any of them does, or a bound.

Arrays are carried without their axes of length 1, or XLA would copy them just to reorder those.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.jax.replicas import alike

T = TypeVar("T")


def fori_loop(lower: Any, upper: Any, body: Callable[[Array, T], T], start: T) -> T:
    """As `lax.fori_loop`."""

    def trip(i: Array, now: T) -> T:
        return _squeezed(alike(body(i, _like(start, now)), now))

    return _like(start, lax.fori_loop(lower, upper, trip, _squeezed(alike(start, upper))))


def while_loop(
    goes_on: Callable[[T], Array], body: Callable[[T], T], start: T, most: int | None = None
) -> T:
    """As `lax.while_loop`. With a limit on its trips it has a reverse derivative."""
    if most is not None:

        @jax.checkpoint
        def if_due(_: Array, now: T) -> T:
            return lax.cond(goes_on(now), lambda now: alike(body(now), now), lambda now: now, now)

        return fori_loop(0, most, if_due, start)

    def trip(now: T) -> T:
        return _squeezed(alike(body(_like(start, now)), now))

    end = lax.while_loop(lambda now: goes_on(_like(start, now)), trip, _squeezed(alike(start)))
    return _like(start, end)


def _squeezed(tree: T) -> T:
    return jax.tree.map(lambda a: a.squeeze() if jnp.ndim(a) > 2 else a, tree)


def _like(shaped: T, tree: T) -> T:
    def restore(like: Array, a: Array) -> Array:
        if jnp.ndim(like) <= 2:
            return a
        return lax.expand_dims(a, [axis for axis, size in enumerate(like.shape) if size == 1])

    return jax.tree.map(restore, shaped, tree)

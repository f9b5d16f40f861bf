"""JAX's loops, in forms that also work under `jax.shard_map`.

`shard_map` wants a carried value to vary over the same replicas at the start and after each trip.
Here all carried values vary wherever one of them, or the loop's bound, does.

Arrays are carried without their axes of length 1, or XLA would copy them just to reorder those.

A GPU waits for the host at each trip of a loop whose length depends on the data. `on_cpu` and
`stride` give a loop a fixed length there.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.jax.replicas import alike

T = TypeVar("T")


def on_cpu() -> Array:
    """Return whether the program is lowered for a CPU. To the compiler this is a constant."""
    return jnp.asarray(lax.platform_dependent(cpu=lambda: True, default=lambda: False))


def fori_loop(lower: int | Array, upper: int | Array, body: Callable[[Array, T], T], start: T) -> T:
    """Return the state after `body(i, state)` for each `i` from `lower` up to `upper`."""

    def trip(i: Array, now: T) -> T:
        return _squeezed(alike(body(i, _unsqueezed(start, now)), now))

    return _unsqueezed(start, lax.fori_loop(lower, upper, trip, _squeezed(alike(start, upper))))


def while_loop(
    goes_on: Callable[[T], Array],
    body: Callable[[T], T],
    start: T,
    most: int | None = None,
    stride: int = 1,
) -> T:
    """Return the state after repeating `body` for as long as `goes_on(state)`.

    With a limit of `most` trips, the loop has a reverse derivative. An accelerator repeats `body`
    `stride` times between two tests, so a `body` that runs on past the end must then do no harm.
    """
    if stride > 1:
        trips = jnp.where(on_cpu(), 1, stride)
        return while_loop(
            goes_on, lambda now: fori_loop(0, trips, lambda _, s: body(s), now), start
        )
    if most is not None:

        @jax.checkpoint
        def if_due(_: Array, now: T) -> T:
            new = lax.cond(goes_on(now), lambda now: alike(body(now), now), lambda now: now, now)
            return cast(T, new)

        return fori_loop(0, most, if_due, start)

    def trip(now: T) -> T:
        return _squeezed(alike(body(_unsqueezed(start, now)), now))

    end = lax.while_loop(
        lambda now: goes_on(_unsqueezed(start, now)), trip, _squeezed(alike(start))
    )
    return _unsqueezed(start, end)


def _squeezed(tree: T) -> T:
    return cast(T, jax.tree.map(lambda a: a.squeeze() if jnp.ndim(a) > 2 else a, tree))


def _unsqueezed(shaped: T, tree: T) -> T:
    """Give a squeezed tree back the axes of length 1 that `shaped` has."""

    def restore(like: Array, a: Array) -> Array:
        if jnp.ndim(like) <= 2:
            return a
        return lax.expand_dims(a, [axis for axis, size in enumerate(like.shape) if size == 1])

    return cast(T, jax.tree.map(restore, shaped, tree))

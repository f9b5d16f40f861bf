"""A layer's inputs as it got them, which become the tiles' rows only when those are needed."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.arrays import map_arrays
from jaxanalog._src.base.layout import Layout

T = TypeVar("T")
Unfold = Callable[[Array], Array]
"""A hashable, linear function from images `[samples, ...]` to rows `[rows, groups, n_in]`.

If the function has a method `to_reverse`, the backward pass differentiates that method instead.
"""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """Rows, or the images whose patches they are. Arrays start with any axes of stacked layers.

    Attributes:
        values: Rows `[*stack, rows, groups, n_in]`, or images `[*stack, samples, ...]`.
        limit: The input ranges that clip the patches, `[*stack, samples, groups, input tiles]`.
        unfold: The function that cuts images into patches, or None if `values` are rows.
    """

    values: Array
    limit: Array | None = None
    unfold: Unfold | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, x: Array, limit: Array | None, unfold: Unfold | None, layout: Layout) -> "Inputs":
        """Return one call's inputs, clipped to the input ranges `limit[groups, input tiles]`."""
        if limit is None:
            return cls(x, None, unfold)
        if unfold is None:
            return cls(_clipped(x, limit[None], layout))
        return cls(x, jnp.broadcast_to(limit, (len(x), *limit.shape)), unfold)

    def rows(self, layout: Layout, stacked: int) -> Array:
        """Return the rows, `[*stack, rows, groups, n_in]`, where the stack has `stacked` axes."""
        if (unfold := self.unfold) is None:
            return self.values

        def patches(images: Array, limit: Array | None) -> Array:
            x = unfold(images)
            if limit is None or not len(x):
                return x
            by_sample = x.reshape(len(images), -1, *x.shape[1:])
            return lax.collapse(_clipped(by_sample, limit[:, None], layout), 0, 2)

        for _ in range(stacked):
            patches = jax.vmap(patches)
        return patches(self.values, self.limit)

    def is_like(self, other: "Inputs", stacked: int) -> bool:
        """Return whether these inputs can be joined with others without unfolding them first."""
        first, second = (
            (one.unfold, one.limit is None, one.values.shape[stacked + 1 :])
            for one in (self, other)
        )
        return first == second


def _clipped(x: Array, limit: Array, layout: Layout) -> Array:
    edge = layout.inputs.repeat(limit, -1).astype(x.dtype)
    return jnp.clip(x, -edge, edge)


def is_on_host(tree: object) -> bool:
    """Return whether any array of a tree is in the host's memory."""
    return any(jax.typeof(a).memory_space == jax.memory.Space.Host for a in jax.tree.leaves(tree))


def to_host(tree: T) -> T:
    """Return a tree with its arrays in the host's memory."""
    return map_arrays(
        lambda a: a if is_on_host(a) else jax.device_put(a, jax.memory.Space.Host), tree
    )


def to_device(tree: T) -> T:
    """Return a tree with its arrays in the JAX device's memory."""
    return map_arrays(
        lambda a: jax.device_put(a, jax.memory.Space.Device) if is_on_host(a) else a, tree
    )

"""A layer's inputs as it got them, which become the tiles' rows only when those are needed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.layout import Layout

Unfold = Callable[[Array], Array]
"""Takes `[samples, ...]` to `[rows, groups, n_in]`, linearly. It is hashable. If it has a method
`to_reverse`, the backward pass differentiates that."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """Rows, or the images whose patches they are. Arrays start with any axes of stacked layers.

    Attributes:
        values: Rows `[*stack, rows, groups, n_in]`, or images `[*stack, samples, ...]`.
        limit: The input ranges that clip the patches, `[*stack, samples, groups, input tiles]`.
        unfold: What makes patches of images, or None for rows.
    """

    values: Array
    limit: Array | None = None
    unfold: Unfold | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, x: Array, limit: Array | None, unfold: Unfold | None, layout: Layout) -> "Inputs":
        """Return one call's inputs, within the ranges `[groups, input tiles]`."""
        if limit is None:
            return cls(x, None, unfold)
        if unfold is None:
            return cls(_clipped(x, limit[None], layout))
        return cls(x, jnp.broadcast_to(limit, (len(x), *limit.shape)), unfold)

    def rows(self, layout: Layout, stacked: int) -> Array:
        """Return `[*stack, rows, groups, n_in]`, for a stack of so many axes."""

        def one(images: Array, limit: Array | None) -> Array:
            x = self.unfold(images)  # type: ignore[misc]
            if limit is None or not len(x):
                return x
            by_sample = x.reshape(len(images), -1, *x.shape[1:])
            return lax.collapse(_clipped(by_sample, limit[:, None], layout), 0, 2)

        if self.unfold is None:
            return self.values
        for _ in range(stacked):
            one = jax.vmap(one)
        return one(self.values, self.limit)

    def is_like(self, other: "Inputs", stacked: int) -> bool:
        """Return whether both can be joined as they are."""
        first, second = (
            (one.unfold, one.limit is None, one.values.shape[stacked + 1 :])
            for one in (self, other)
        )
        return first == second


def _clipped(x: Array, limit: Array, layout: Layout) -> Array:
    edge = layout.inputs.repeat(limit, -1).astype(x.dtype)
    return jnp.clip(x, -edge, edge)


def is_on_host(tree: Any) -> bool:
    """Return whether any array is in the host's memory."""
    return any(jax.typeof(a).memory_space == jax.memory.Space.Host for a in jax.tree.leaves(tree))


def to_host(tree: Any) -> Any:
    """Return the arrays in the host's memory."""
    return jax.tree.map(
        lambda a: a if is_on_host(a) else jax.device_put(a, jax.memory.Space.Host), tree
    )


def to_device(tree: Any) -> Any:
    """Return the arrays in the device's memory."""
    return jax.tree.map(
        lambda a: jax.device_put(a, jax.memory.Space.Device) if is_on_host(a) else a, tree
    )

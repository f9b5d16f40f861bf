"""Some of each tile's lines, in arrays that have the shape of `Layout.to_tiles`."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base.layout import Layout, Split

T = TypeVar("T")

INPUTS, OUTPUTS = 1, 4
"""The axes of the two kinds of line."""
AXES = {"inputs": INPUTS, "outputs": OUTPUTS}


def across(axis: int) -> int:
    """Return the axis of the other kind of line, along which a line's devices lie."""
    return INPUTS + OUTPUTS - axis


def split_of(layout: Layout, axis: int) -> Split:
    """Return how one kind of line is shared out among the tiles."""
    return layout.inputs if axis == INPUTS else layout.outputs


def sizes_of(layout: Layout, axis: int) -> np.ndarray:
    """Return each tile's number of lines, `[tiles, 1]`."""
    return np.array(split_of(layout, axis).sizes, np.int32)[:, None]


def spread(values: ArrayLike, axis: int) -> Array:
    """Make `values[tiles, lines]` broadcast against the weights."""
    return jnp.expand_dims(values, (2, 3, 4) if axis == INPUTS else (0, 1, 2))


@dataclasses.dataclass(frozen=True)
class Selection:
    """Distinct lines of each tile.

    Attributes:
        axis: The kind of line.
        index: Their positions, `[tiles, lines]`, or None for all lines in order.
        is_due: Which of them take part, `[tiles, lines]`.
    """

    axis: int
    index: Array | None
    is_due: Array

    @classmethod
    def all(cls, layout: Layout, axis: int) -> "Selection":
        """Select every line."""
        return cls(axis, None, jnp.asarray(split_of(layout, axis).used))

    @classmethod
    def following(
        cls, first: Array, count: ArrayLike, limit: int, layout: Layout, axis: int
    ) -> "Selection":
        """Select `count <= limit` lines from `first[tiles, 1]` on, wrapping round in each tile."""
        sizes, order = sizes_of(layout, axis), jnp.arange(limit, dtype=jnp.int32)[None]
        return cls(axis, (first + order) % sizes, order < jnp.minimum(count, sizes))

    @property
    def due(self) -> Array:
        """`is_due`, broadcasting against the selected weights."""
        return spread(self.is_due, self.axis)

    @property
    def order(self) -> Array:
        """The lines' numbers within the selection, broadcasting likewise."""
        return spread(jnp.arange(self.is_due.shape[1], dtype=jnp.int32)[None], self.axis)

    def take(self, tree: T) -> T:
        """Return the selected lines of each array. Counters, which are scalars, pass through."""
        if self.index is None:
            return tree
        where = self._where(self.index)

        def take(a: Array) -> Array:
            part = self._flat(a).at[where].get(mode="clip")
            return part.reshape(*a.shape[: self.axis], -1, *a.shape[self.axis + 1 :])

        return jax.tree.map(lambda a: take(a) if a.ndim else a, tree)

    def put(self, tree: T, part: T) -> T:
        """Return `tree` with the lines that are due replaced by those of `part`."""

        def put(whole: Array, part: Array) -> Array:
            if not whole.ndim:
                return whole
            if self.index is None:
                return jnp.where(self.due, part, whole)
            index = jnp.where(self.is_due, self.index, whole.shape[self.axis])
            new = self._flat(whole).at[self._where(index)].set(self._flat(part), mode="drop")
            return new.reshape(whole.shape)

        return jax.tree.map(put, tree, part)

    def _flat(self, a: Array) -> Array:
        """Merge the other axes. XLA would copy a whole array to reorder those of length 1."""
        return lax.collapse(a, 2) if self.axis == INPUTS else lax.collapse(a, 0, 3)

    def _where(self, index: Array) -> tuple:
        tile = np.arange(len(index))[:, None]
        return (tile, index) if self.axis == INPUTS else (..., tile, index)

"""How a kernel lies on tiles."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Split:
    """Lines shared out among tiles, `sizes[t]` consecutive ones to tile `t`."""

    sizes: tuple[int, ...]

    @classmethod
    def even(cls, lines: int, limit: int | None) -> "Split":
        """Use the fewest tiles of at most `limit` lines. The first ones take any remainder."""
        tiles = 1 if limit is None else -(-lines // limit)
        size, extra = divmod(lines, tiles)
        return cls((size + 1,) * extra + (size,) * (tiles - extra))

    @property
    def shape(self) -> tuple[int, int]:
        """The number of tiles, and the lines of the largest."""
        return len(self.sizes), max(self.sizes)

    @property
    def is_padded(self) -> bool:
        """Whether some tiles have fewer lines than others."""
        return len(set(self.sizes)) > 1

    @property
    def used(self) -> np.ndarray:
        """Which places of a `[tiles, lines]` array hold a line."""
        return np.arange(self.shape[1]) < np.array(self.sizes)[:, None]

    def apply(self, a: Array, axis: int) -> Array:
        """Turn an axis of lines into `[tiles, lines]`, padding the smaller tiles with zeros."""
        if self.is_padded:
            source = np.where(self.used.ravel(), self.used.cumsum() - 1, a.shape[axis])
            a = jnp.take(a, source, axis, mode="fill", fill_value=0)
        return a.reshape(*a.shape[:axis], *self.shape, *a.shape[axis + 1 :])

    def repeat(self, a: Array, axis: int) -> Array:
        """Turn an axis of tiles into one of their lines."""
        return jnp.take(a, np.repeat(np.arange(len(self.sizes)), self.sizes), axis, mode="clip")

    def undo(self, a: Array, axis: int) -> Array:
        """Turn `[tiles, lines]` at `axis` back into one axis."""
        a = lax.collapse(a, axis, axis + 2)
        return jnp.take(a, np.flatnonzero(self.used), axis, mode="clip") if self.is_padded else a


@dataclasses.dataclass(frozen=True)
class Layout:
    """A kernel as a matrix on tiles: its last axis is the columns, the others the rows.

    The columns form `groups` equal blocks, each with inputs and tiles of its own. `shared` counts
    the rows of the last tile, before and after these, that another parameter has: a kernel and
    its analog bias share one.
    """

    shape: tuple[int, ...]
    groups: int
    inputs: Split
    outputs: Split
    shared: tuple[int, int] = (0, 0)

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        groups: int = 1,
        max_inputs: int | None = None,
        max_outputs: int | None = None,
    ) -> "Layout":
        """Split a kernel evenly over tiles of at most this size."""
        rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
        inputs, outputs = Split.even(rows, max_inputs), Split.even(columns // groups, max_outputs)
        return cls(tuple(shape), groups, inputs, outputs)

    @property
    def n_in(self) -> int:
        """The rows of the matrix, which is the inputs of one group."""
        return sum(self.inputs.sizes)

    @property
    def n_out(self) -> int:
        """The columns of the matrix, over all groups."""
        return self.groups * sum(self.outputs.sizes)

    def without_bias(self, shape: tuple[int, ...]) -> "Layout":
        """Return the layout of the kernel, of this shape, that has all rows but the last."""
        *full, last = self.inputs.sizes
        return Layout(shape, self.groups, Split((*full, last - 1)), self.outputs, (0, 1))

    def of_bias(self) -> "Layout":
        """Return the layout of the last row."""
        before = self.inputs.sizes[-1] - 1
        return Layout((self.n_out,), self.groups, Split((1,)), self.outputs, (before, 0))

    def whole(self) -> "Layout":
        """Return the layout with the shared rows."""
        *full, last = self.inputs.sizes
        inputs = Split((*full, last + sum(self.shared)))
        return Layout((sum(inputs.sizes), self.n_out), self.groups, inputs, self.outputs)

    def to_tiles(self, kernel: Array) -> Array:
        """Return `[input tiles, inputs, groups, output tiles, outputs]`."""
        matrix = kernel.reshape(self.n_in, self.groups, -1)
        return self.inputs.apply(self.outputs.apply(matrix, 2), 0)

    def from_tiles(self, tiles: Array) -> Array:
        """Undo `to_tiles`."""
        return self.outputs.undo(self.inputs.undo(tiles, 0), 2).reshape(self.shape)

    @property
    def used(self) -> Array:
        """Which places of `to_tiles` hold a weight, broadcasting against it."""
        rows, columns = jnp.asarray(self.inputs.used), jnp.asarray(self.outputs.used)
        return rows[:, :, None, None, None] & columns[None, None, None]

    def spread(self, columns: Array) -> Array:
        """Make `[input tiles, n_out]` broadcast against `to_tiles`, with 1 in the unused places."""
        tiled = self.outputs.apply(self.by_group(columns), 2)[:, None]
        return jnp.where(self.outputs.used[None, None, None], tiled, 1)

    def gather(self, tiled: Array) -> Array:
        """Undo `spread`. Each tile may give one value for all its columns."""
        shape = (len(self.inputs.sizes), 1, self.groups, *self.outputs.shape)
        return lax.collapse(self.outputs.undo(jnp.broadcast_to(tiled, shape)[:, 0], 2), 1)

    def by_group(self, columns: Array) -> Array:
        """Turn a last axis of all columns into `[groups, columns]`."""
        return columns.reshape(*columns.shape[:-1], self.groups, self.n_out // self.groups)

"""Which of a parameter's entries an array holds, after transposes, reshapes and slices."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np


def offsets_of(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Return the offsets along several axes as those of one axis, in which the first is slowest."""
    return functools.reduce(lambda a, b: np.add.outer(a, b).ravel(), tables, np.zeros(1, int))


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """An array whose entry `[i, j, ...]` is `source.flat[start + tables[0][i] + tables[1][j] ...]`.

    Attributes:
        source: The shape of the parameter, without the axes of stacked layers that were picked.
        picked: The number of those axes.
        start: The place of the view's first entry.
        tables: For each of the view's axes, the offsets from that place. Each starts with 0.
    """

    source: tuple[int, ...]
    picked: int
    start: int
    tables: tuple[np.ndarray, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...], source: tuple[int, ...]) -> "View":
        """Return the view of all of a source, in this shape."""
        strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tables = (np.arange(size) * stride for size, stride in zip(shape, strides, strict=True))
        return cls(source, 0, 0, tuple(tables))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return tuple(map(len, self.tables))

    def _with(self, tables: Sequence[np.ndarray]) -> "View":
        start = self.start + sum(int(table[0]) for table in tables)
        return dataclasses.replace(self, start=start, tables=tuple(t - t[0] for t in tables))

    def transposed(self, order: Sequence[int]) -> "View":
        """Return the view with its axes in another order."""
        return self._with([self.tables[axis] for axis in order])

    def sliced(self, parts: Sequence[slice]) -> "View | None":
        """Return a slice along each axis, or None if that is empty."""
        tables = [table[part] for table, part in zip(self.tables, parts, strict=True)]
        return self._with(tables) if all(map(len, tables)) else None

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> "View | None":
        """Return the view repeated to a shape, in which its own axes are `axes`."""
        own = dict(zip(axes, self.tables, strict=True))
        tables = [np.broadcast_to(own.get(axis, 0), size) for axis, size in enumerate(shape)]
        return self._with(tables) if all(shape) else None

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """Return the view in another shape, or None if its entries then follow no such tables."""
        waiting, tables, run = list(self.tables), [], np.zeros(1, int)
        for size in shape:
            while len(run) % size:
                run = offsets_of([run, waiting.pop(0)])
            grid = run.reshape(size, -1)
            if (grid != grid[:, :1] + grid[:1]).any():
                return None
            tables.append(grid[:, 0])
            run = grid[0]
        return self._with(tables)

    def by_layer(self, axis: int) -> "tuple[np.ndarray, View] | None":
        """Return the layers of a stack that an axis runs through, and the view of one of them.

        The stack is the source's first axis. The result is None if `axis` does anything else.
        """
        if len(self.source) < 2:
            return None
        stride, others = math.prod(self.source[1:]), self.tables[:axis] + self.tables[axis + 1 :]
        first, start = divmod(self.start, stride)
        low, high = (start + sum(end(table) for table in others) for end in (np.min, np.max))
        if low < 0 or high >= stride or (self.tables[axis] % stride).any():
            return None
        layer = View(self.source[1:], self.picked + 1, start, others)
        return first + self.tables[axis] // stride, layer

    def with_axis(self, axis: int) -> "View":
        """Return the view with a new axis of size 1."""
        return self._with([*self.tables[:axis], np.zeros(1, int), *self.tables[axis:]])

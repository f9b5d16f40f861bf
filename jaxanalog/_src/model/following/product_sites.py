"""A product with a view of a parameter: how that parameter lies on tiles, and how it is read there.

The parameter always lies on the tiles whole. A product with some of its rows drives the others with
zeros, and a product with some of its columns drops the others' results.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.jax.jaxprs import type_of
from jaxanalog._src.base.layout import Axes
from jaxanalog._src.model.following.weight_views import View, offsets_of
from jaxanalog._src.read.convolution import Window
from jaxanalog._src.read.geometry import Geometry

Read = Callable[[Array, int, Window | None], Array]
"""`read(x, samples, window)` returns `[rows, columns]` for `[rows, groups, lines]`, or images."""


class Lines(NamedTuple):
    """The lines of a kernel's tiles that one product uses.

    Attributes:
        driven: The line of each input, within its group.
        sensed: The line of each output, within its group.
        size: The numbers of lines that one group has on those two sides.
        is_transposed: Whether the inputs drive the kernel's columns.
    """

    driven: np.ndarray
    sensed: np.ndarray
    size: tuple[int, int]
    is_transposed: bool

    def read(self, read: Read, x: Array, samples: int, window: Window | None = None) -> Array:
        """Return the outputs of the sensed lines, for inputs `x` on the driven ones."""
        if not np.array_equal(self.driven, np.arange(self.size[0])):
            x, window = window(x) if window else x, None
            x = jnp.zeros((*x.shape[:2], self.size[0]), x.dtype).at[:, :, self.driven].add(x)
        y = read(x, samples, window)
        if np.array_equal(self.sensed, np.arange(self.size[1])):
            return y
        by_group = y.reshape(len(y), y.shape[1] // self.size[1], self.size[1])
        return lax.collapse(by_group[:, :, self.sensed], 1)


@dataclasses.dataclass(frozen=True)
class Site:
    """A `dot_general` or a convolution, one of whose operands is a view of a parameter.

    Attributes:
        eqn: The equation.
        side: Which operand is the view.
        view: The view.
        groups: The view's offsets along the axes that have inputs of their own.
        summed: The view's offsets along each axis that is summed.
        free: The view's offsets along the axes that make one group's outputs.
    """

    eqn: JaxprEqn
    side: int
    view: View
    groups: np.ndarray
    summed: tuple[np.ndarray, ...]
    free: np.ndarray

    @classmethod
    def of(cls, eqn: JaxprEqn, side: int, view: View) -> "Site | None":
        """Return the site of an equation, or None if no tile can make that product."""
        tables, numbers = view.tables, eqn.params["dimension_numbers"]
        if eqn.primitive is lax.dot_general_p:
            summed, batch = (axes[side] for axes in numbers)
            groups = offsets_of([tables[axis] for axis in batch if tables[axis].any()])
            free = offsets_of([t for axis, t in enumerate(tables) if axis not in (*summed, *batch)])
            sums = tuple(tables[axis] for axis in summed)
            return cls(eqn, side, view, groups, sums, free) if summed else None
        outputs, *inputs = (tables[axis] for axis in numbers.rhs_spec)
        grid = outputs.reshape(eqn.params["feature_group_count"], -1)
        if not side or eqn.params["batch_group_count"] > 1 or (grid != grid[:, :1] + grid[0]).any():
            return None
        return cls(eqn, side, view, grid[:, 0], (*inputs[1:], inputs[0]), grid[0])

    @property
    def coverage(self) -> int:
        """The number of weights that the product reads."""
        tables = self.groups, *self.summed, self.free
        return math.prod(len(np.unique(table)) for table in tables)

    def geometries(self) -> list[Geometry]:
        """Return ways for the parameter to lie on tiles that may suit this product, the best first.

        The second has the parameter's axes split, as when a vector is reshaped into a matrix.
        """
        shape = self.view.source
        strides = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
        strides |= {s for t in (self.groups, *self.summed, self.free) for s in _strides(t)}
        steps = list(itertools.pairwise(sorted(strides - {0}, reverse=True)))
        split = tuple(outer // inner for outer, inner in steps)
        shapes = [shape, split] if math.prod(split) == math.prod(shape) else [shape]
        return list(map(self._geometry, shapes))

    def _geometry(self, shape: tuple[int, ...]) -> Geometry:
        def axes_along(*tables: np.ndarray) -> list[int]:
            places = (np.unravel_index(self.view.start + table, shape) for table in tables)
            moving = (axis for place in places for axis, at in enumerate(place) if np.ptp(at))
            return list(dict.fromkeys(moving))

        groups, rows = axes_along(self.groups), axes_along(*self.summed)
        rows = [axis for axis in rows if axis not in groups]
        singles = [a for a, size in enumerate(shape[:-1]) if size == 1 and a not in rows]
        rows = sorted(rows + singles) if rows == sorted(rows) else singles + rows
        if self.eqn.primitive is lax.dot_general_p:
            rows.sort()
        columns = groups + [axis for axis in range(len(shape)) if axis not in groups + rows]
        return Geometry(shape, None, len(self.groups), Axes(tuple(rows), tuple(columns)))

    def lines(self, shape: tuple[int, ...], groups: int, axes: Axes | None) -> Lines | None:
        """Return the lines that this product uses in such a kernel, or None if it cannot."""
        axes, start = axes or Axes.usual(len(shape)), self.view.start
        n_in, n_out = axes.sizes(shape)
        if math.prod(shape) != math.prod(self.view.source) or groups != len(self.groups):
            return None

        def place(offsets: np.ndarray) -> list[np.ndarray]:
            """Return the group, the row and the column within the group, of each entry."""
            at = np.unravel_index(start + offsets, shape)
            row, column = (_numbered(at, shape, along, len(offsets)) for along in axes)
            return [column // (n_out // groups), row, column % (n_out // groups)]

        by_group, by_input, by_output = map(
            place, (self.groups, offsets_of(self.summed), self.free)
        )
        is_grouped = np.array_equal(by_group[0], np.arange(groups))
        if not is_grouped or any(map(np.ptp, (*by_group[1:], by_input[0], by_output[0]))):
            return None
        if not np.ptp(by_input[2]) and not np.ptp(by_output[1]):
            return Lines(by_input[1], by_output[2], (n_in, n_out // groups), False)
        if not np.ptp(by_input[1]) and not np.ptp(by_output[2]):
            return Lines(by_input[2], by_output[1], (n_out // groups, n_in), True)
        return None

    def result(self, lines: Lines, read: Read, x: Array) -> Array:
        """Return the equation's result for the other operand `x`, by reading these lines."""
        is_dot = self.eqn.primitive is lax.dot_general_p
        y = self._dot(lines, read, x) if is_dot else self._convolution(lines, read, x)
        return y.astype(type_of(self.eqn.outvars[0]).dtype)

    def _dot(self, lines: Lines, read: Read, x: Array) -> Array:
        (summed, own_summed), (batch, own_batch) = (
            (axes[1 - self.side], axes[self.side]) for axes in self.eqn.params["dimension_numbers"]
        )
        pairs = zip(batch, own_batch, strict=True)
        shared = [axis for axis, own in pairs if self.view.tables[own].any()]
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *shared)]
        new = [a for a in range(len(self.view.tables)) if a not in (*own_summed, *own_batch)]
        rows = x.transpose(*free, *shared, *summed)
        merged = meshes.merged(rows, len(free), len(shared), len(summed))
        y = lines.read(read, merged, len(rows) if free else 1)
        sizes = [x.shape[axis] for axis in free + shared] + [self.view.shape[a] for a in new]
        y = meshes.unmerged(y, rows, len(free)).reshape(sizes)
        # The view's axes are numbered on from those of `x`.
        labels = [[axis for axis in free if axis not in batch], [x.ndim + axis for axis in new]]
        wanted = [*batch, *labels[1 - self.side], *labels[self.side]]
        return y.transpose(list(map((free + shared + labels[1]).index, wanted)))

    def _convolution(self, lines: Lines, read: Read, x: Array) -> Array:
        params, numbers = self.eqn.params, self.eqn.params["dimension_numbers"]
        window = Window(
            tuple(self.view.shape[axis] for axis in numbers.rhs_spec[2:]),
            tuple(params["window_strides"]),
            tuple((int(low), int(high)) for low, high in params["padding"]),
            tuple(params["lhs_dilation"]),
            tuple(params["rhs_dilation"]),
            params["feature_group_count"],
        )
        images = x.transpose(_channels_last(numbers.lhs_spec))
        y = lines.read(read, images, len(images), window)
        y = meshes.unmerged(y, images, 1, *window.positions(images.shape[1:-1]))
        return y.transpose(np.argsort(_channels_last(numbers.out_spec)).tolist())


def _strides(table: np.ndarray) -> Iterator[int]:
    """Yield the step of each evenly spaced run within a table of offsets, and that run's span."""
    while len(table) > 1:
        is_even = table == table[1] * np.arange(len(table))
        run = len(table) if is_even.all() else int(is_even.argmin())
        yield from (abs(int(table[1])), abs(int(table[1])) * run)
        table = table[::run]


def _numbered(
    at: Sequence[np.ndarray], shape: tuple[int, ...], axes: tuple[int, ...], count: int
) -> np.ndarray:
    """Return the number of each of `count` entries along some of a kernel's axes."""
    numbers = np.zeros(count, int)
    for axis in axes:
        numbers = numbers * shape[axis] + at[axis]
    return numbers


def _channels_last(spec: Sequence[int]) -> tuple[int, ...]:
    batch, channels, *spatial = spec
    return batch, *spatial, channels


def geometry_for(sites: Sequence[Site]) -> Geometry | None:
    """Return a way for a parameter to lie on tiles that suits all its products, if there is one."""
    if len({site.view.picked for site in sites}) > 1:
        return None
    for site in sorted(sites, key=lambda site: -site.coverage):
        for geometry in site.geometries():
            if all(one.lines(geometry.shape, geometry.groups, geometry.axes) for one in sites):
                return geometry
    return None

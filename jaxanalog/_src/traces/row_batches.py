"""The inputs and errors that a kernel has seen, row by row, and the marker that carries them.

A product's backward pass returns its kernel's gradient through the marker `OUTER`, so plain
`jax.grad` sees the ordinary gradient. `ja.grad` finds the marker, and keeps the rows beside it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.arrays import map_arrays
from jaxanalog._src.base.jax import replicas
from jaxanalog._src.base.jax.jaxprs import Marker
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


def dense(
    x: Array, d: Array, mask: Array | None, layout: Layout, precision: lax.PrecisionLike
) -> Array:
    """Return the weight gradient `mask * (x.T @ d)`, in the kernel's shape."""
    if x.ndim == 3 and layout.groups == 1:  # `einsum` would make the transpose, and copy it.
        gradient = lax.dot_general(x[:, 0], d, (((0,), (0,)), ((), ())), precision)
    else:
        gradient = jnp.einsum("...rgi,...rgo->...igo", x, layout.by_group(d), precision=precision)
        gradient = lax.collapse(gradient, gradient.ndim - 2)
    gradient = layout.from_matrix(gradient)
    return gradient if mask is None else gradient * mask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """Rows in the order in which the backward pass met them.

    Every array starts with the axes `stack`, over layers that are stacked by scan or vmap. The
    inputs and the errors may lie in the host's memory, from which each method fetches them.

    Attributes:
        inputs: The input vectors, or the images whose patches they are.
        d: The errors at the outputs, `[*stack, rows, n_out]`.
        real: False for rows of zeros that stand in for a branch not taken, `[*stack, rows]`.
        mask: A factor on the gradient, `[*stack, *kernel]`, or None.
        layout: How one kernel lies on tiles.
    """

    inputs: Inputs
    d: Array
    real: Array
    mask: Array | None
    layout: Layout = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, x: Inputs | Array, d: Array, mask: Array | None, layout: Layout) -> "Rows":
        """Return the rows of inputs `x` and errors `d`, none of which is padding."""
        inputs = x if isinstance(x, Inputs) else Inputs(x)
        return cls(inputs, d, jnp.ones(d.shape[:-1], bool), mask, layout)

    @property
    def x(self) -> Array:
        """The inputs, `[*stack, rows, groups, n_in]`."""
        return to_device(self.inputs).rows(self.layout, len(self.stack))

    @property
    def stack(self) -> tuple[int, ...]:
        """The shape of the leading axes, over stacked layers."""
        return self.real.shape[:-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the gradient."""
        return (*self.stack, *self.layout.shape)

    @property
    def count(self) -> int:
        """The number of rows for each kernel."""
        return self.real.shape[-1]

    def restack(self, change: Callable[[Array, tuple[int, ...]], Array]) -> "Rows":
        """Apply `change(array, shape after the stack)` to every array."""
        return map_arrays(lambda a: change(a, a.shape[len(self.stack) :]), to_device(self))

    def join(self, other: "Rows") -> "Rows":
        """Append the rows of another use of the same kernel."""
        if self.shape != other.shape:
            raise ValueError(
                f"the traces have shapes {self.shape} and {other.shape}; join those of one kernel"
            )
        if not self.count or not other.count:
            return self if self.count else other
        if self.layout != other.layout:
            raise ValueError(
                f"a kernel of shape {self.shape} is used with two ways of splitting it over tiles;"
                " give the layers that share it the same tile size, bias and groups"
            )
        axis, parts = len(self.stack), to_device((self, other))
        is_alike = self.inputs.is_like(other.inputs, axis)
        x, d, real = jax.tree.map(
            lambda *arrays: jnp.concatenate(arrays, axis),
            *((p.inputs if is_alike else Inputs(p.x), p.d, p.real) for p in parts),
        )
        mask = None
        if self.mask is not None or other.mask is not None:
            masks = [jnp.ones(p.shape, d.dtype) if p.mask is None else p.mask for p in parts]
            mask = _common_mask(jnp.stack(masks), jnp.stack([p.real.any(-1) for p in parts]))
        return Rows(x, d, real, mask, self.layout)

    def merge(self, axis: int) -> "Rows":
        """Join the entries of one stack axis, which all belong to the same kernel."""
        last = len(self.stack) - 1
        x, d, real = jax.tree.map(
            lambda a: lax.collapse(jnp.moveaxis(a, axis, last), last, last + 2),
            to_device((self.inputs, self.d, self.real)),
        )
        mask = None
        if self.mask is not None and real.size:
            used = self.real.any(-1)
            mask = _common_mask(jnp.moveaxis(self.mask, axis, 0), jnp.moveaxis(used, axis, 0))
        return Rows(x, d, real, mask, self.layout)

    def gathered(self, axes: replicas.Axes) -> "Rows":
        """Join the rows of all replicas along some axes, in the replicas' order."""
        rows = self
        for axis in reversed(axes):
            rows = jax.tree.map(functools.partial(replicas.gathered, axis=axis), to_device(rows))
            rows = rows.merge(0)
        return rows

    def select(self, keep: Array) -> "Rows":
        """Return the rows of `where(keep, gradient, 0)`."""
        keep = jnp.broadcast_to(keep, self.shape)
        is_used = keep.reshape(*self.stack, -1).any(-1)
        x, d, real = jax.tree.map(
            lambda a: jnp.where(
                lax.expand_dims(is_used, range(is_used.ndim, a.ndim)), a, jnp.zeros((), a.dtype)
            ),
            to_device((self.inputs, self.d, self.real)),
        )
        mask = jnp.where(keep, 1 if self.mask is None else self.mask, 0).astype(d.dtype)
        return Rows(x, d, real, mask, self.layout)


def _common_mask(masks: Array, used: Array) -> Array:
    """Return the mask that all real uses share, with NaN wherever they differ."""
    used = lax.expand_dims(used, range(used.ndim, masks.ndim))
    low, high = jnp.where(used, masks, jnp.inf).min(0), jnp.where(used, masks, -jnp.inf).max(0)
    return jnp.where(low == high, low, jnp.where(used.any(0), jnp.nan, 0))


OUTER = Marker("outer")


def outer(
    x: Inputs, d: Array, mask: Array | None, layout: Layout, precision: lax.PrecisionLike
) -> Array:
    """Return the gradient `x.T @ d` of a kernel, marked with its inputs `x` and errors `d`."""
    operands, tree = jax.tree.flatten((x, d, mask))
    gradient = dense(x.rows(layout, 0), d, mask, layout, precision)
    return OUTER(gradient, *operands, tree=tree, layout=layout)


def marked_rows(eqn: JaxprEqn, operands: Sequence[Array]) -> Rows:
    """Return the rows among the operands of an `OUTER` equation."""
    x, d, mask = jax.tree.unflatten(eqn.params["tree"], operands[1:])
    with eqn.ctx.manager:
        return Rows.of(x, d, mask, eqn.params["layout"])

"""The copies of a program that `jax.pmap` and `jax.shard_map` run side by side.

By default `shard_map` tracks the axes over which each value varies, and `pmap` does not. Along an
axis that is not tracked, replicas are taken to simulate one chip, unless their weights differ, or
`ja.grad` or a sweep has declared otherwise.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

Axes = tuple[Hashable, ...]
AxisName = Hashable | tuple[Hashable, ...] | None
T = TypeVar("T")

declared = jax.make_user_context(None)
"""`with declared(axes):` names the axes whose replicas are one chip. jit's caches see it."""


def independent_chips() -> AbstractContextManager[None]:
    """Return a context in which each replica of a pmap or a `shard_map` is a chip of its own.

    Otherwise replicas with equal weights are taken for one chip, which shares its input ranges.
    This is `axis_name=()` for code that does not go through `ja.grad`.

    >>> with independent_chips():  # Wrap the call of a model that is mapped over chips.
    ...     y = jax.pmap(jnp.negative)(jnp.ones(1))
    """
    return cast(AbstractContextManager[None], declared(()))


def named(axis_name: AxisName) -> Axes:
    """Return the axes of an `axis_name` argument, which a function that is mapped must give."""
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    known = " or ".join(repr(axis) for axis in mapped if not str(axis).startswith("_internal"))
    remedy = f"pass {known}" if known else "give the map an axis_name, and pass the same"
    if axis_name is None:
        if mapped and declared.value is None:
            raise ValueError(
                "axis_name is None under pmap or shard_map, so the replicas would drift apart;"
                f" {remedy} for one chip, or axis_name=() if each is a chip of its own"
            )
        return ()
    axes = tuple(dict.fromkeys(axis_name if isinstance(axis_name, tuple | list) else [axis_name]))
    try:
        size(axes)
    except NameError:
        raise ValueError(
            f"axis_name is {axis_name!r}, which no pmap or shard_map around this"
            f" call has; {remedy}. Under a sharded jit, leave it out"
        ) from None
    return axes


def size(axes: Axes) -> int:
    """Return the number of replicas along some axes."""
    return math.prod(lax.axis_size(axis) for axis in axes)


def varying(tree: object) -> Axes:
    """Return the axes over which any array is known to vary."""
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    types = [jax.typeof(a).manual_axis_type.varying for a in jax.tree.leaves(mapped and tree)]
    return tuple(axis for axis in mapped if any(axis in found for found in types))


def is_tracked(axis: Hashable) -> bool:
    """Return whether `shard_map` tracks which values vary over an axis."""
    return bool(varying(lax.axis_index(axis)))


def sharing(state: object, data: object) -> Axes:
    """Return the axes along which replicas hold the same `state`, and meet other `data`."""
    axes = declared.value
    if axes == ():
        return ()
    if axes is None:
        axes = [a for a in jax.sharding.get_abstract_mesh().manual_axes if not is_tracked(a)]
    return tuple(dict.fromkeys([*axes, *summing(state, data)]))


def summing(parameter: object, data: object) -> Axes:
    """Return the axes over which the gradients of a parameter that meets `data` will be added."""
    tracked = (axis for axis in varying(data) if axis not in varying(parameter))
    return tuple(dict.fromkeys([*(declared.value or ()), *tracked]))


def spread(tree: T, axes: Axes) -> T:
    """Return the arrays as values that may vary over these axes."""

    def cast_leaf(a: Array) -> Array:
        new = tuple(axis for axis in axes if axis not in varying(a) and is_tracked(axis))
        return lax.pcast(a, new, to="varying") if new else a

    return cast(T, jax.tree.map(cast_leaf, tree)) if axes else tree


def alike(tree: T, *others: object) -> T:
    """Return a tree whose arrays all vary wherever any array of it, or of `others`, does."""
    return spread(tree, varying((tree, others)))


def zeros_like(a: jax.ShapeDtypeStruct) -> Array:
    """Return zeros that vary where an abstract array does."""
    axes = a.manual_axis_type.varying if a.manual_axis_type else ()
    return spread(jnp.zeros(a.shape, a.dtype), tuple(axes))


def total(tree: T, axes: Axes) -> T:
    """Return each array's sum over the replicas."""
    return lax.psum(spread(tree, axes), axes) if axes else tree


def mean(tree: T, axes: Axes) -> T:
    """Return each array's mean over the replicas."""
    return lax.pmean(spread(tree, axes), axes) if axes else tree


def gathered(a: Array, axis: Hashable) -> Array:
    """Return every replica's array, along a new first axis."""
    if is_tracked(axis):
        return cast(Array, lax.all_gather(spread(a, (axis,)), axis, to="invarying"))
    return cast(Array, lax.all_gather(a, axis))


class Batch(NamedTuple):
    """The replicas whose inputs make up one batch of one layer.

    Attributes:
        known: The axes along which all replicas are known to hold the same layer.
        guessed: Further axes, along which replicas with equal `identity` hold the same layer.
        identity: A number that depends on this replica's weights.
    """

    known: Axes
    guessed: Axes
    identity: Array

    @classmethod
    def of(cls, state: object, data: object, identity: Array) -> "Batch":
        """Return the replicas that hold the same `state`, and meet other `data`."""
        axes, known = sharing(state, data), summing(state, data)
        guessed = tuple(axis for axis in axes if axis not in known)
        return cls(tuple(axis for axis in axes if axis in known), guessed, identity)

    @property
    def number(self) -> Array | int:
        """This replica's index in the batch of replicas."""
        axes = (*self.known, *self.guessed)
        return lax.axis_index(axes) if axes else 0

    def total(self, a: Array) -> Array:
        """Return an array's sum over the replicas."""
        return self._with_equals(jnp.sum, total(a, self.known))

    def largest(self, a: Array) -> Array:
        """Return an array's maximum over the replicas. The array must not be negative."""
        a = lax.pmax(spread(a, self.known), self.known) if self.known else a
        return self._with_equals(jnp.max, a)

    def _with_equals(self, reduce: Callable[..., Array], a: Array) -> Array:
        """Reduce an array over the replicas along `guessed` that have this one's identity."""
        if not self.guessed:
            return a
        parts, identities = lax.all_gather((a, self.identity), self.guessed)
        is_equal = lax.expand_dims(identities == self.identity, range(1, parts.ndim))
        return reduce(jnp.where(is_equal, parts, 0), 0)


def over_lanes(reduce: Callable[..., Array], a: Array, state: Array) -> Array:
    """Return `reduce(a, axis)` over the lanes of each `vmap` that does not map over `state`."""

    @jax.custom_batching.custom_vmap
    def pooled(a: Array, state: Array) -> Array:
        return a

    @pooled.def_vmap
    def rule(size: int, is_mapped: list[bool], a: Array, state: Array) -> tuple[Array, bool]:
        if is_mapped[1]:
            return pooled(a, state), is_mapped[0]
        return pooled(reduce(a, 0), state), False

    return cast(Array, pooled(*lax.stop_gradient((a, state))))

"""Arrays that a sharded `jit` lays over a mesh of devices.

On `Auto` axes the compiler places each intermediate array. On `Explicit` ones every operation must
say where its result lies, so the tiles' code runs as if they were `Auto`, and places only what it
returns.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxanalog._src.base.layout import Layout

T = TypeVar("T")
Spec = tuple[tuple[str, ...], ...]
"""The mesh axes over which each axis of an array is split."""
Placing = Callable[[tuple[int, ...]], Spec]
"""Gives the spec of an array of some shape."""


def _sharding(leaf: Any) -> Any:
    return jax.typeof(leaf).sharding if isinstance(leaf, jax.Array) else None


def mesh_of(tree: Any) -> AbstractMesh:
    """Return the mesh in force, or else that of the arrays. It may be empty."""
    meshes = (s.mesh for s in map(_sharding, jax.tree.leaves(tree)) if s is not None)
    current = jax.sharding.get_abstract_mesh()
    return next((m for m in meshes if not m.empty), current) if current.empty else current


def as_spec(entries: Any, rank: int) -> Spec:
    """Return a `PartitionSpec`, or a tuple like one, with a tuple for each of so many axes."""
    names = [tuple(e) if isinstance(e, tuple | list) else (e,) for e in entries]
    names = [tuple(name for name in entry if isinstance(name, str)) for entry in names]
    return (*names, *[()] * (rank - len(names)))[len(names) - rank if len(names) > rank else 0 :]


def spec_of(array: Any) -> Spec:
    """Return how an array is split over `Explicit` axes."""
    sharding = _sharding(array)
    return () if sharding is None else as_spec(sharding.spec, array.ndim)


def partition(spec: Spec) -> PartitionSpec:
    """Return a spec as JAX takes it."""
    return PartitionSpec(*(names or None for names in spec))


def is_split(tree: Any) -> bool:
    """Return whether any array is split over `Explicit` axes."""
    return any(any(spec_of(leaf)) for leaf in jax.tree.leaves(tree))


def placed(a: Any, spec: Spec, mesh: AbstractMesh) -> Any:
    """Return an array that lies on a mesh as a spec says, whatever the types of the axes."""

    def over(axes: tuple[str, ...]) -> NamedSharding:
        return NamedSharding(mesh, partition(tuple(tuple(n for n in e if n in axes) for e in spec)))

    if mesh.explicit_axes:
        a = jax.sharding.reshard(a, over(mesh.explicit_axes))
    elif mesh.auto_axes and isinstance(a, jax.core.Tracer):
        a = lax.with_sharding_constraint(a, over(mesh.auto_axes))
    return a


def moved(a: Any, spec: Spec, mesh: AbstractMesh) -> Any:
    """Like `placed`, but the array's other uses stay where they are.

    On `Auto` axes a constraint would apply to those too, and a split batch would be whole from
    there on.
    """
    return placed(lax.optimization_barrier(a) if mesh.auto_axes else a, spec, mesh)


def replicated(tree: T) -> T:
    """Return the arrays with a whole copy on each device of their mesh."""
    mesh = mesh_of(tree)
    return tree if mesh.size <= 1 else jax.tree.map(lambda a: moved(a, (), mesh), tree)


def typed_like(old: Any, new: T) -> T:
    """Return arrays that are split over `Explicit` axes as others are."""
    if not is_split((old, new)):
        return new
    mesh = mesh_of((old, new))

    def one(old: Any, new: Any) -> Any:
        if any(isinstance(a, jax.core.Tracer) for a in (old, new)) or not is_split(old):
            return placed(new, spec_of(old), mesh) if is_split((old, new)) else new
        return jax.device_put(new, old.sharding)  # This needs no mesh in force.

    return jax.tree.map(one, old, new)


def merged(a: Any, *counts: int) -> Any:
    """Return an array with each run of so many axes made one, which is split as they were."""
    ends, spec = list(itertools.accumulate(counts)), spec_of(a)
    runs = [slice(end - count, end) for count, end in zip(counts, ends, strict=True)]
    shape = tuple(math.prod(a.shape[run]) for run in runs)
    return reshaped(a, shape, tuple(sum(spec[run], ()) for run in runs))


def reshaped(a: Any, shape: tuple[int, ...], spec: Spec) -> Any:
    """Return an array in another shape, split over `Explicit` axes as a spec says."""
    if not any(spec) and not is_split(a):
        return a.reshape(shape)
    return lax.reshape(a, shape, out_sharding=NamedSharding(mesh_of(a), partition(spec)))


def unmerged(y: Any, x: Any, count: int, *more: int) -> Any:
    """Return `y[rows, columns]` with the first axes of `x`, and then `more`, in place of rows."""
    first = as_spec(spec_of(x), x.ndim)[:count]
    last = as_spec(spec_of(y), 2)[1]
    return reshaped(y, (*x.shape[:count], *more, y.shape[1]), (*first, *[()] * len(more), last))


def automatic(
    function: Callable[..., T],
    *arguments: Any,
    placing: Placing | None = None,
    is_needed: bool = False,
) -> T:
    """Return `function(*arguments)`, left to the compiler, with results whole or as `placing` says.

    The function must not close over traced arrays. If no argument is split, neither are the
    results, unless that `is_needed`.
    """
    if not (is_needed or is_split(arguments)) or not (mesh := mesh_of(arguments)).explicit_axes:
        return function(*arguments)

    def run(out_sharding: Any) -> Any:
        options = {"axes": mesh.explicit_axes, "out_sharding": out_sharding}
        within = jax.sharding.auto_axes(function, **options)
        return jax.jit(lambda *arguments: within(*jax.tree.map(on_mesh, arguments)))

    def on_mesh(a: Any) -> Any:  # Or its gradient would keep the type that it has within.
        return placed(a, (), mesh) if isinstance(a, jax.Array) and _sharding(a).mesh.empty else a

    def sharding(result: Any) -> NamedSharding:
        return NamedSharding(mesh, partition(placing(result.shape) if placing else ()))

    whole = run(NamedSharding(mesh, PartitionSpec()))
    if placing is None:
        return whole(*arguments)
    return run(jax.tree.map(sharding, whole.eval_shape(*arguments)))(*arguments)


def beside(shape: tuple[int, ...], spec: Spec, layout: Layout | None = None) -> Placing:
    """Split arrays of a kernel's shape as it is, and so its matrices. Leave all others whole."""
    spec = as_spec(spec, len(shape))

    def placing(other: tuple[int, ...]) -> Spec:
        if other == shape:
            return spec
        if layout is None or other[-2:] != (layout.whole().n_in, layout.n_out):
            return ()
        rows, columns = layout.lines_of(spec)
        return (*[()] * (len(other) - 2), () if any(layout.shared) else rows, columns)

    return placing

"""Arrays that a sharded `jit` lays over a mesh of JAX devices.

On `Auto` axes the compiler places each intermediate array. On `Explicit` ones every operation must
say where its result lies, so the tiles' code runs as if they were `Auto`, and places only what it
returns.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxanalog._src.base.arrays import map_arrays
from jaxanalog._src.base.layout import Layout

T = TypeVar("T")
Spec = tuple[tuple[str, ...], ...]
"""The mesh axes over which each axis of an array is split."""
Placing = Callable[[tuple[int, ...]], Spec]
"""A function from the shape of an array to its spec."""


def mesh_of(tree: object) -> AbstractMesh:
    """Return the mesh in force, or else that of the arrays. It may be empty."""
    meshes = (jax.typeof(a).sharding.mesh for a in jax.tree.leaves(tree) if isinstance(a, Array))
    current = jax.sharding.get_abstract_mesh()
    return next((m for m in meshes if not m.empty), current) if current.empty else current


def as_spec(entries: Iterable[object], rank: int) -> Spec:
    """Return a `PartitionSpec`, or a tuple like one, as the spec of an array of this rank."""
    groups = [e if isinstance(e, tuple | list) else (e,) for e in entries]
    names = [tuple(name for name in group if isinstance(name, str)) for group in groups]
    return (*names, *[()] * (rank - len(names)))[len(names) - rank if len(names) > rank else 0 :]


def spec_of(array: object) -> Spec:
    """Return how an array is split over `Explicit` axes."""
    return as_spec(jax.typeof(array).sharding.spec, array.ndim) if isinstance(array, Array) else ()


def partition(spec: Spec) -> PartitionSpec:
    """Return a spec as JAX takes it."""
    return PartitionSpec(*(names or None for names in spec))


def is_split(tree: object) -> bool:
    """Return whether any array is split over `Explicit` axes."""
    return any(any(spec_of(leaf)) for leaf in jax.tree.leaves(tree))


def placed(a: Array, spec: Spec, mesh: AbstractMesh) -> Array:
    """Return an array that lies on a mesh as a spec says, whatever the types of the axes."""

    def over(axes: tuple[str, ...]) -> NamedSharding:
        return NamedSharding(mesh, partition(tuple(tuple(n for n in e if n in axes) for e in spec)))

    if mesh.explicit_axes:
        a = jax.sharding.reshard(a, over(mesh.explicit_axes))
    elif mesh.auto_axes and isinstance(a, jax.core.Tracer):
        a = lax.with_sharding_constraint(a, over(mesh.auto_axes))
    return a


def moved(a: Array, spec: Spec, mesh: AbstractMesh) -> Array:
    """Return an array that lies on a mesh as a spec says, and leave its other uses as they are.

    On `Auto` axes a bare constraint would apply to the other uses too, and a split batch would be
    whole from there on.
    """
    return placed(lax.optimization_barrier(a) if mesh.auto_axes else a, spec, mesh)


def replicated(tree: T) -> T:
    """Return the arrays with a whole copy on each JAX device of their mesh."""
    mesh = mesh_of(tree)
    return tree if mesh.size <= 1 else map_arrays(lambda a: moved(a, (), mesh), tree)


def typed_like(old: object, new: T) -> T:
    """Return the arrays of `new`, split over `Explicit` axes as those of `old` are."""
    if not is_split((old, new)):
        return new
    mesh = mesh_of((old, new))

    def like(old: Array, new: Array) -> Array:
        if any(isinstance(a, jax.core.Tracer) for a in (old, new)) or not is_split(old):
            return placed(new, spec_of(old), mesh) if is_split((old, new)) else new
        return cast(Array, jax.device_put(new, old.sharding))  # This needs no mesh in force.

    return cast(T, jax.tree.map(like, old, new))


def merged(a: Array, *counts: int) -> Array:
    """Merge consecutive axes, `counts[i]` of them into axis `i`, which is split as they were."""
    ends, spec = list(itertools.accumulate(counts)), spec_of(a)
    runs = [slice(end - count, end) for count, end in zip(counts, ends, strict=True)]
    shape = tuple(math.prod(a.shape[run]) for run in runs)
    return reshaped(a, shape, tuple(sum(spec[run], ()) for run in runs))


def reshaped(a: Array, shape: tuple[int, ...], spec: Spec) -> Array:
    """Return an array in another shape, split over `Explicit` axes as a spec says."""
    if not any(spec) and not is_split(a):
        return a.reshape(shape)
    return lax.reshape(a, shape, out_sharding=NamedSharding(mesh_of(a), partition(spec)))


def unmerged(y: Array, x: Array, count: int, *more: int) -> Array:
    """Return `y[rows, columns]` as `[*x.shape[:count], *more, columns]`, split over the mesh."""
    first = as_spec(spec_of(x), x.ndim)[:count]
    last = as_spec(spec_of(y), 2)[1]
    return reshaped(y, (*x.shape[:count], *more, y.shape[1]), (*first, *[()] * len(more), last))


def automatic(
    function: Callable[..., T],
    *arguments: object,
    placing: Placing | None = None,
    is_needed: bool = False,
) -> T:
    """Return `function(*arguments)`, left to the compiler, with results whole or as `placing` says.

    The function must not close over traced arrays. If no argument is split, neither are the
    results, unless `is_needed` is set.
    """
    if not (is_needed or is_split(arguments)) or not (mesh := mesh_of(arguments)).explicit_axes:
        return function(*arguments)

    def run(out_sharding: object) -> jax.stages.Wrapped:
        within = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=out_sharding
        )
        return jax.jit(lambda *arguments: within(*jax.tree.map(on_mesh, arguments)))

    def on_mesh(a: object) -> object:  # Or its gradient would keep the type that it has within.
        is_off_mesh = isinstance(a, Array) and jax.typeof(a).sharding.mesh.empty
        return placed(cast(Array, a), (), mesh) if is_off_mesh else a

    def sharding(result: jax.ShapeDtypeStruct) -> NamedSharding:
        return NamedSharding(mesh, partition(placing(result.shape) if placing else ()))

    whole = run(NamedSharding(mesh, PartitionSpec()))
    if placing is None:
        return cast(T, whole(*arguments))
    return cast(T, run(jax.tree.map(sharding, whole.trace(*arguments).out_info))(*arguments))


def beside(shape: tuple[int, ...], spec: Spec, layout: Layout | None = None) -> Placing:
    """Return the placing of arrays that belong to a kernel of this shape and spec.

    Arrays of the kernel's shape are split as the kernel is. With a `layout`, so are arrays that end
    in the shape of the kernel's matrix. All others are whole.
    """
    spec = as_spec(spec, len(shape))

    def placing(other: tuple[int, ...]) -> Spec:
        if other == shape:
            return spec
        if layout is None or other[-2:] != (layout.whole().n_in, layout.n_out):
            return ()
        rows, columns = layout.lines_of(spec)
        return (*[()] * (len(other) - 2), () if any(layout.shared) else rows, columns)

    return placing

"""Applying a function of one layer to each of the layers that a kernel stacks."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import PyTree, map_arrays
from jaxanalog._src.base.jax import loops, meshes, native_loops, replicas
from jaxanalog._src.traces.row_batches import Rows, is_on_host, to_device

T = TypeVar("T")
_Layer = Callable[[Array, Rows, PyTree, T], T]


def per_layer(function: _Layer[T], w: Array, seed: Array, rows: Rows, given: PyTree, old: T) -> T:
    """Return `function(seed, rows, given, old)` for each layer of `w`. It is shaped like `old`."""

    def stack(seed: Array, rows: Rows, given: PyTree, old: T) -> T:
        def layer(number: Array, rows: Rows, given: PyTree, old: T) -> T:
            return function(prng.fork(seed, number), to_device(rows), given, old)

        def mapped(over: Callable[[_Layer[T]], _Layer[T]]) -> T:
            each: _Layer[T] = layer
            for _ in rows.stack:
                each = over(each)
            return each(
                prng.counters(rows.stack), rows, given, replicas.alike(old, seed, rows, given)
            )

        # Offloaded rows are fetched, and images unfolded, for one layer at a time.
        if not rows.stack or is_on_host(rows) or rows.inputs.unfold:
            return mapped(_in_turn)
        if meshes.mesh_of(old).size > 1 or not checks.is_traced(seed):  # A loop would compile anew.
            return mapped(jax.vmap)
        # A CPU takes them in turn too, since one layer's temporaries may stay in its caches.
        in_turn, at_once = (functools.partial(mapped, over) for over in (_in_turn, jax.vmap))
        return cast(T, lax.platform_dependent(cpu=in_turn, default=at_once))

    placing = meshes.beside(w.shape, meshes.spec_of(w))
    return meshes.automatic(
        stack, seed, rows, given, old, placing=placing, is_needed=meshes.is_split(w)
    )


def _in_turn(one: _Layer[T]) -> _Layer[T]:
    """Return what `jax.vmap` does, as a loop in which each result takes the place of its `old`."""

    def step(whole: T, own: tuple[Array, Array, Rows, PyTree]) -> tuple[T, None]:
        index, number, rows, given = own
        # Fused with the update, the slices would make a CPU copy the whole stacks for each layer.
        is_due, old = native_loops.always() | ~loops.on_cpu(), map_arrays(lambda a: a[index], whole)
        new = lax.cond(is_due, lambda old: one(number, rows, given, old), lambda old: old, old)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return map_arrays(put, whole, new), None

    def each(numbers: Array, rows: Rows, given: PyTree, old: T) -> T:
        indices = jnp.arange(len(numbers), dtype="uint32")
        return lax.scan(step, old, (indices, numbers, rows, given))[0]

    return each

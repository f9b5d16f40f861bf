"""Code that differs by the platform for which a program is lowered.

That platform is not known while a function is traced, and need not be JAX's default one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxanalog._src.base.arrays import PyTree, is_float
from jaxanalog._src.base.jax import meshes, replicas

T = TypeVar("T")

CPU, SPLIT_CPU, GPU, OTHER = "cpu", "split cpu", "gpu", "other"
"""The kinds of platform. A program that the compiler may still split over JAX devices can hold no
native loop and no kernel. It counts as `SPLIT_CPU`, or like a TPU's as `OTHER`."""
_TINY = 64
"""More lanes than this, each with at most so many entries, are mapped on a CPU too."""
_Flat = Callable[..., Sequence[Array]]


def updated(change: Callable[..., T], state: T, *arguments: PyTree) -> T:
    """Return `change(platform, state, *arguments)`, which has the shapes and types of `state`.

    Unlike with `lax.platform_dependent`, `change` is traced only for the platform that is lowered
    for. It must not close over traced arrays, and has no reverse derivative. On a mesh each JAX
    device runs it on whole arrays. On a CPU the lanes of a `vmap` take turns, unless they are tiny.
    """
    leaves, structure = jax.tree.flatten(replicas.alike((state, *arguments)))
    results, count = jax.tree.structure(state), len(jax.tree.leaves(state))

    def flat(platform: str, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(change(platform, *jax.tree.unflatten(structure, leaves)))

    def bind(*leaves: Array) -> Sequence[Array]:
        return cast(list[Array], _updated_p.bind(*leaves, change=flat, count=count))

    mesh, whole = meshes.mesh_of(leaves), PartitionSpec()
    if mesh.size > 1 and (axes := set(mesh.axis_names) - set(mesh.manual_axes)):
        leaves = [meshes.moved(jnp.asarray(a), (), mesh) for a in leaves]
        bind = jax.shard_map(bind, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=axes)
    return cast(T, jax.tree.unflatten(results, bind(*leaves)))


def _lowering(
    platform: str, context: mlir.LoweringRuleContext, *operands: object, change: _Flat, count: int
) -> object:
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        is_whole = all(n in axes.manual_axes or size == 1 for n, size in axes.mesh.shape.items())
    else:
        is_whole = getattr(axes, "num_devices", 1) == 1
    split = SPLIT_CPU if platform == CPU else OTHER
    # If no array is known to vary over replicas, none needs a cast in `change`.
    plain = [a.update(manual_axis_type=jax.sharding.ManualAxisType()) for a in context.avals_in]  # type: ignore[attr-defined]
    lower = mlir.lower_fun(functools.partial(change, platform if is_whole else split))
    return lower(context.replace(avals_in=plain), *operands)


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, change: _Flat, count: int
) -> tuple[Sequence[Array], list[int]]:
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)

    def lanes(platform: str, *operands: Array) -> Sequence[Array]:
        is_tiny = size > _TINY and operands[0].size <= size * _TINY
        if platform == CPU and not is_tiny:
            # A mapped loop would choose between whole arrays at each trip.
            return cast(list[Array], lax.map(lambda lane: change(CPU, *lane), operands))
        each = functools.partial(change, SPLIT_CPU if platform == CPU else platform)
        return jax.vmap(each)(*operands)

    first = (batching.bdim_at_front(a, axis, size) for a, axis in zip(operands, axes, strict=True))
    return _updated_p.bind(*first, change=lanes, count=count), [0] * count


def _compiled(*operands: Array, change: _Flat, count: int) -> Sequence[Array]:
    with jax.disable_jit(False):
        bound = jax.jit(functools.partial(_updated_p.bind, change=change, count=count))
        return cast(list[Array], bound(*operands))


def _with_tangents(
    operands: Sequence[Array], tangents: Sequence[PyTree], *, change: _Flat, count: int
) -> tuple[Sequence[Array], list[PyTree]]:
    """Work out the tangents apart, so that they cost nothing unless they are used."""
    results = _updated_p.bind(*operands, change=change, count=count)
    floats = [i for i, a in enumerate(operands) if is_float(a)]
    changed = [i for i in floats if i < count]

    def pushed(platform: str, *arrays: Array) -> Sequence[Array]:
        given, primals = arrays[: len(floats)], list(arrays[len(floats) :])

        def of_floats(*values: Array) -> list[Array]:
            new = dict(enumerate(primals)) | dict(zip(floats, values, strict=True))
            whole = change(SPLIT_CPU if platform == CPU else platform, *new.values())
            return [whole[i] for i in changed]

        return cast(list[Array], jax.jvp(of_floats, tuple(primals[i] for i in floats), given)[1])

    arrays = replicas.alike([*(ad.instantiate_zeros(tangents[i]) for i in floats), *operands])
    found = dict(
        zip(changed, _updated_p.bind(*arrays, change=pushed, count=len(changed)), strict=True)
    )
    return results, [found.get(i, tangents[i]) for i in range(count)]


_updated_p = core.Primitive("analog_by_platform")
_updated_p.multiple_results = True
_updated_p.def_impl(_compiled)
ad.primitive_jvps[_updated_p] = _with_tangents
_updated_p.def_abstract_eval(lambda *types, change, count: types[:count])
batching.primitive_batchers[_updated_p] = _batched
for _name, _kind in {"cpu": CPU, "cuda": GPU, "rocm": GPU, None: OTHER}.items():
    mlir.register_lowering(_updated_p, functools.partial(_lowering, _kind), _name)  # type: ignore[arg-type]

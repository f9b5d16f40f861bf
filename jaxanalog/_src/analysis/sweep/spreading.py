"""Sharing out independent evaluations among JAX devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import processes, replicas

T = TypeVar("T")
_AXIS = "chips"


def choose_devices(devices: Sequence[jax.Device] | None, tree: PyTree) -> list[jax.Device] | None:
    """Return the JAX devices that share out the jobs, or None to run them where `tree` lies.

    By default they are this process's, unless `tree` is sharded or a mesh is in use.
    """
    if devices is None:
        arrays = [a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array)]
        is_placed = not jax.sharding.get_abstract_mesh().empty
        is_placed |= any(a.committed and not a.is_fully_replicated for a in arrays)
        return None if is_placed or jax.local_device_count() == 1 else jax.local_devices()
    example = "a JAX device, from jax.devices()"
    listed = checks.several(
        "devices", devices, each=checks.instance, kind=jax.Device, example=example
    )
    return None if listed == (jax.local_devices()[0],) else list(dict.fromkeys(listed))


class Spread(NamedTuple, Generic[T]):
    """A compiled function that evaluates a chunk of jobs at once.

    Attributes:
        size: The number of jobs in a chunk, over all JAX devices.
        evaluate: Returns the jobs' stacked results, given arrays whose first axis has that size.
        trace: Returns the traced function, given such arrays.
    """

    size: int
    evaluate: Callable[..., T]
    trace: Callable[..., jax.stages.Traced]


def spread(
    function: Callable[..., T],
    shared: tuple[PyTree, ...],
    devices: list[jax.Device] | None,
    jobs: int,
    chunk: int,
) -> Spread[T]:
    """Map `function(*shared, *job)` over jobs, on several JAX devices.

    Args:
        function: Evaluates one job.
        shared: The arguments that all jobs have. Each JAX device gets a copy.
        devices: The result of `choose_devices`.
        jobs: The number of all jobs, so that a chunk is no larger than it needs to be.
        chunk: The most jobs at once on one JAX device.
    """

    def mapped(shared: tuple[PyTree, ...], *job: PyTree) -> T:
        return jax.vmap(functools.partial(function, *shared))(*job)

    if devices is None:
        jitted = jax.jit(mapped)
        return Spread(
            min(chunk, jobs),
            functools.partial(jitted, shared),
            functools.partial(jitted.trace, shared),
        )
    chunk = min(chunk, -(-jobs // len(devices)))
    if all(device.process_index == jax.process_index() for device in devices):
        devices = devices[: -(-jobs // chunk)]
    mesh = Mesh(np.array(devices), (_AXIS,))
    specs = PartitionSpec(), PartitionSpec(_AXIS)
    whole, split = (NamedSharding(mesh, spec) for spec in specs)

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(whole.spec, split.spec), out_specs=whole.spec, check_vma=False
    )
    def compiled(shared: tuple[PyTree, ...], job: tuple[PyTree, ...]) -> PyTree:
        with replicas.independent_chips():  # A chip's noise must not depend on its JAX device.
            return lax.all_gather(mapped(shared, *job), _AXIS, tiled=True)

    copies = processes.put(shared, whole)

    def evaluate(*job: PyTree) -> T:
        with jax.set_mesh(mesh):
            results: T = jax.device_get(compiled(copies, processes.put(job, split)))
        return results

    def trace(*job: PyTree) -> jax.stages.Traced:
        with jax.set_mesh(mesh):
            return compiled.trace(copies, processes.put(job, split))

    return Spread(chunk * len(devices), evaluate, trace)

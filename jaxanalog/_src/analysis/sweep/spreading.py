"""Sharing out independent evaluations among JAX devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxanalog._src.base import checks
from jaxanalog._src.base.jax import processes, replicas

_AXIS = "chips"


def chosen(devices: Sequence[Any] | None, tree: Any) -> list[Any] | None:
    """Return the devices to use, or None to leave arrays that are sharded where they are."""
    if devices is None:
        arrays = [a for a in jax.tree.leaves(tree) if isinstance(a, jax.Array)]
        is_placed = not jax.sharding.get_abstract_mesh().empty
        is_placed |= any(a.committed and not a.is_fully_replicated for a in arrays)
        return None if is_placed or jax.local_device_count() == 1 else jax.local_devices()
    example = "a JAX device, from jax.devices()"
    found = checks.several(
        "devices", devices, each=checks.instance, kind=jax.Device, example=example
    )
    return None if found == (jax.local_devices()[0],) else list(dict.fromkeys(found))


class Spread(NamedTuple):
    """A function that is mapped over jobs.

    Attributes:
        size: How many jobs go at once.
        evaluate: Returns their results, from arrays whose first axis has that size.
        trace: Returns the traced function, for such arrays.
    """

    size: int
    evaluate: Callable[..., Any]
    trace: Callable[..., Any]


def over(
    devices: list[Any] | None, jobs: int, chunk: int, one: Callable[..., Any], shared: tuple
) -> Spread:
    """Return what maps `one(*shared, *job)` over so many jobs."""

    def mapped(shared: tuple, *job: Any) -> Any:
        return jax.vmap(functools.partial(one, *shared))(*job)

    if devices is None:
        alone = jax.jit(mapped)
        return Spread(
            min(chunk, jobs), *(functools.partial(f, shared) for f in (alone, alone.trace))
        )
    chunk = min(chunk, -(-jobs // len(devices)))
    if all(device.process_index == jax.process_index() for device in devices):
        devices = devices[: -(-jobs // chunk)]
    mesh = Mesh(np.array(devices), (_AXIS,))
    whole, split = (NamedSharding(mesh, spec) for spec in (PartitionSpec(), PartitionSpec(_AXIS)))

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(whole.spec, split.spec), out_specs=whole.spec, check_vma=False
    )
    def compiled(shared: tuple, job: tuple) -> Any:
        with replicas.independent_chips():  # So a chip's noise does not depend on its device.
            return lax.all_gather(mapped(shared, *job), _AXIS, tiled=True)

    copies = processes.put(shared, whole)

    def evaluate(*job: Any) -> Any:
        with jax.set_mesh(mesh):
            return jax.device_get(compiled(copies, processes.put(job, split)))

    def trace(*job: Any) -> Any:
        with jax.set_mesh(mesh):
            return compiled.trace(copies, processes.put(job, split))

    return Spread(chunk * len(devices), evaluate, trace)

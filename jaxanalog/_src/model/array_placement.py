"""Keeping new arrays on the JAX devices of the ones that they go with."""

from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxanalog._src.base import checks


def _sharding(array: Any) -> Any:
    """Return where an array has been put, or None if JAX is free to choose."""
    is_put = isinstance(array, Array) and not checks.is_traced(array) and array.committed
    return array.sharding if is_put else None


def like(old: Any, new: Any) -> Any:
    """Return `new` with the type and the sharding of `old`."""
    new, sharding = jax.numpy.asarray(new, old.dtype), _sharding(old)
    return new if sharding is None else jax.device_put(new, sharding)


def beside(kernel: Any, tree: Any) -> Any:
    """Return small arrays with a copy on each of a kernel's devices."""
    sharding = _sharding(kernel)
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return tree if sharding is None else jax.device_put(tree, sharding)

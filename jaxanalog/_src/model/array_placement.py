"""Keeping new arrays on the JAX devices of the ones that they go with."""

from typing import TypeVar

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from jaxanalog._src.base import checks

T = TypeVar("T")


def _sharding(array: Array) -> Sharding | None:
    """Return where an array has been put, or None if JAX is free to choose."""
    is_put = isinstance(array, Array) and not checks.is_traced(array) and array.committed
    return array.sharding if is_put else None


def like(old: Array, new: ArrayLike) -> Array:
    """Return `new` with the type and the sharding of `old`."""
    array, sharding = jax.numpy.asarray(new, old.dtype), _sharding(old)
    return array if sharding is None else jax.device_put(array, sharding)


def beside(kernel: Array, tree: T) -> T:
    """Return small arrays with a copy on each of the JAX devices that hold a kernel."""
    sharding = _sharding(kernel)
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return tree if sharding is None else jax.device_put(tree, sharding)

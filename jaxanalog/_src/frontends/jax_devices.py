"""Asking and changing which JAX device simulates a model."""

from typing import TypeVar

import jax

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.front_end import Destination, front_end_of
from jaxanalog._src.model.programming import named

M = TypeVar("M")


def to_device(model: M, device: Destination) -> M:
    """Return the whole model, with its programming and its streams, on a JAX device or a sharding.

    >>> import jax.numpy as jnp, jaxanalog as ja
    >>> tile = ja.models.to_device(ja.tile.init(None, jnp.eye(2)), jax.devices("cpu")[0])
    >>> ja.models.device(tile).platform
    'cpu'
    """
    if not isinstance(device, jax.Device | jax.sharding.Sharding):
        raise TypeError(
            f"device is {checks.describe(device)}; use one of jax.devices(), or a sharding"
        )
    return front_end_of(model).moved(model, device)


def device(model: PyTree) -> jax.Device:
    """Return the JAX device that holds a model's tiles. It is an error if they are on several.

    >>> import jax.numpy as jnp, jaxanalog as ja
    >>> ja.models.device(ja.tile.init(None, jnp.eye(2))) == jax.devices()[0]
    True
    """
    first_layers: dict[jax.Device, str] = {}
    for path, crossbar in front_end_of(model).crossbars(model).items():
        if checks.is_traced(crossbar.kernel):
            raise TypeError(f"{named(path)} is traced, and so on no device; ask outside jit")
        # An array that was never put anywhere follows the kernel.
        arrays = [a for a in jax.tree.leaves(crossbar) if getattr(a, "committed", False)]
        for array in arrays or [jax.numpy.asarray(crossbar.kernel)]:
            for jax_device in array.devices():
                first_layers.setdefault(jax_device, named(path))
    if len(first_layers) > 1:
        places = ", ".join(f"{path} on {jax_device}" for jax_device, path in first_layers.items())
        raise ValueError(f"model is on several devices ({places}); use ja.models.to_device first")
    return next(iter(first_layers))

"""The JAX device that simulates a model."""

from typing import Any, TypeVar

import jax

from jaxanalog._src.base import checks
from jaxanalog._src.frontends.adapters import adapter_of, is_nnx
from jaxanalog._src.model.programming import named

M = TypeVar("M")


def to_device(model: M, device: Any) -> M:
    """Return the whole model, with its programming and its streams, on a device or a sharding."""
    kind = jax.Device | jax.sharding.Sharding
    checks.instance("device", device, kind=kind, example="one of jax.devices(), or a sharding")  # type: ignore[arg-type]
    adapter = adapter_of(model)
    return adapter.moved(model, device) if is_nnx(model) else jax.device_put(model, device)


def device(model: Any) -> Any:
    """Return the JAX device that holds the tiles. It is an error if they are on several."""
    holders: dict[Any, str] = {}
    for path, crossbar in adapter_of(model).crossbars(model).items():
        if checks.is_traced(crossbar.kernel):
            raise TypeError(f"{named(path)} is traced, and so on no device; ask outside jit")
        # An array that was never put anywhere follows the kernel.
        arrays = [a for a in jax.tree.leaves(crossbar) if getattr(a, "committed", False)]
        for array in arrays or [jax.numpy.asarray(crossbar.kernel)]:
            for one in array.devices():
                holders.setdefault(one, named(path))
    if len(holders) > 1:
        places = ", ".join(f"{path} on {one}" for one, path in holders.items())
        raise ValueError(f"model is on several devices ({places}); use ja.models.to_device first")
    return next(iter(holders))

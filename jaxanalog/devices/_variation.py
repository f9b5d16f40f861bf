"""Device-to-device variation."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxanalog import _random

Spread = Callable[[float | None, str], Array]


def spreads(seed: Array, shape: tuple[int, ...]) -> Spread:
    """Return `spread(size, name)`, which gives each name its own normal draws of that size."""

    def spread(size: float | None, name: str) -> Array:
        zeros = jnp.zeros(shape, jnp.float32)
        return size * _random.normal_like(_random.fork(seed, name), zeros) if size else zeros

    return spread

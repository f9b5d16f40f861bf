"""Device-to-device variation."""

import zlib

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.base import prng


def spreads(seed: Array, shape: tuple[int, ...], **sizes: float | None) -> dict[str, Array]:
    """Return normal draws of each size. A name's draws do not depend on the other names.

    One run of the generator serves them all, since each run adds to the compile time.
    """
    drawn = dict.fromkeys(sizes, jnp.zeros(shape, jnp.float32))
    if names := [name for name, size in sizes.items() if size]:
        streams = np.array([zlib.crc32(name.encode()) for name in names], np.uint32)
        streams = streams.reshape(-1, *(1 for _ in shape))
        normals = prng.normal(seed, prng.counters(shape)[None], streams)
        drawn |= {name: (sizes[name] or 0) * row for name, row in zip(names, normals, strict=True)}
    return drawn

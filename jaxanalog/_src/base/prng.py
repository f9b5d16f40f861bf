"""Counter-based random numbers that XLA fuses into the code that uses them.

The generator is JAX's own, Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random
numbers: as easy as 1, 2, 3", SC 2011). On a CPU `jax.random` runs its rounds in a loop that
does not fuse; here they are unrolled. A draw is a pure function of a seed and two counters,
so a draw for a cell or a pulse slot can be made wherever it is needed.
"""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base import checks

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def seeds(key: Array, *shape: int) -> Array:
    """Return independent seeds, each two words, from a key of any PRNG implementation."""
    key = checks.key("key", key)
    if str(jax.random.key_impl(key)) != "threefry2x32":
        return jax.random.bits(key, (*shape, 2), jnp.uint32)
    # These are the bits of `jax.random.bits`. XLA does not repeat a reduction in each of its users.
    a, b = threefry(jax.random.key_data(key), 0, counters((*shape, 2)))
    is_first = lax.broadcasted_iota(jnp.int32, (2, *a.shape), 0) == 0
    return jnp.where(is_first, (a ^ b)[None], 0).sum(0, dtype=jnp.uint32)


def counters(shape: tuple[int, ...]) -> Array:
    """Number the elements of an array of this shape."""
    if math.prod(shape) >= 2**31:
        raise ValueError(f"an array of shape {shape} has 2**31 elements or more; split the work")
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


@jax.jit
def threefry(seed: Array, first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    """Return two random words for each pair of (broadcast) counters."""
    schedule = (seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY)
    a, b = jnp.broadcast_arrays(jnp.uint32(first) + seed[0], jnp.uint32(second) + seed[1])
    for injection in range(1, 6):
        for r in _ROTATIONS[:4] if injection % 2 else _ROTATIONS[4:]:
            a = a + b
            b = ((b << np.uint32(r)) | (b >> np.uint32(32 - r))) ^ a
        a = a + schedule[injection % 3]
        b = b + schedule[(injection + 1) % 3] + np.uint32(injection)
    return a, b


def stream(seed: Array, first: ArrayLike, second: ArrayLike = 0) -> Array:
    """Return the seed at an offset from a random one.

    Threefry's streams are independent for any distinct seeds, so no hashing is needed. Offsets
    add up: the callers that share a seed must keep their sums distinct.
    """
    return seed + jnp.stack([jnp.uint32(first), jnp.uint32(second)])


def fork(seed: Array, *labels: str | ArrayLike) -> Array:
    """Return the seed of one part of a computation, for parts that nest too deeply for offsets.

    Seeds only have to differ, so one round of invertible mixing for each label is enough.
    """
    a, b = seed[0], seed[1]
    for label in labels:
        number = np.uint32(zlib.crc32(label.encode())) if isinstance(label, str) else label
        b = (b ^ (a + jnp.uint32(number))) * np.uint32(0x85EBCA6B)
        b = b ^ (b >> np.uint32(16))
        a = (a + b) * np.uint32(0xC2B2AE35)
    return jnp.stack([a, b])


def as_key(seed: Array) -> Array:
    """Return a seed as a key, for users' functions."""
    key: Array = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return key


def to_floats(words: Array) -> Array:
    """Return 32-bit words as pairs of floats, which `jax.grad` accepts in its arguments."""
    return jnp.concatenate([words >> 16, words & 0xFFFF], -1).astype(jnp.float32)


def from_floats(floats: Array) -> Array:
    """Return the 32-bit words that `to_floats` has stored as pairs of floats."""
    high, low = jnp.split(jnp.uint32(floats), 2, -1)
    return high << 16 | low


def normal_like(seed: Array, like: Array) -> Array:
    """Return a standard normal draw for each element of an array."""
    return normal(seed, counters(like.shape), 0)


def uniform_like(seed: Array, like: Array | np.ndarray) -> Array:
    """Return a uniform draw in [0, 1) for each element of an array."""
    return uniform(seed, counters(like.shape), 0)


def uniform_pair(seed: Array, first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    """Return two independent uniform draws in [0, 1), for the price of one."""
    a, b = (jnp.float32(jnp.int32(word >> 8)) * 2.0**-24 for word in threefry(seed, first, second))
    return a, b


def uniform(seed: Array, first: ArrayLike, second: ArrayLike) -> Array:
    """Return uniform draws in [0, 1)."""
    return uniform_pair(seed, first, second)[0]


def _radius(word: Array) -> Array:
    """Return the Box-Muller radius `sqrt(-2 log u)`, for the uniform draw `u` in a word."""
    level = ((word >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31
    return jnp.sqrt(-2 * jnp.log(level))


def _angle(word: Array) -> Array:
    """Return a random word as an angle between -pi/2 and pi/2."""
    return lax.bitcast_convert_type(word, jnp.int32).astype(jnp.float32) * (math.pi * 2.0**-32)


def normal(seed: Array, first: ArrayLike, second: ArrayLike) -> Array:
    """Return standard normal draws, by the Box-Muller transform. They reach 6.6 sigma."""
    a, b = threefry(seed, first, second)
    # This Pade approximant gives the sine to float32 precision, and unlike `jnp.sin` it
    # vectorises on a CPU. XLA does not repeat a division, so ending with one also stops it from
    # running the generator again for each user of the result.
    angle = _angle(b)
    t = angle * angle
    top = angle * (1 + t * (-2363 / 18183 + t * (12671 / 4363920)))
    bottom = 1 + t * (445 / 12122 + t * (601 / 872784 + t * (121 / 16662240)))
    return _radius(a) * top / bottom


def normal_pair(seed: Array, first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    """Return two independent normal draws, for the price of one if both go into one array."""
    a, b = threefry(seed, first, second)
    # `p / q` is a Pade approximant of the tangent, which gives the doubled angle's sine and cosine.
    angle = _angle(b)
    t = angle * angle
    p = angle * (1 + t * (-5 / 39 + t * (2 / 715 - t * (1 / 135135))))
    q = 1 + t * (-6 / 13 + t * (10 / 429 - t * (4 / 19305)))
    scale = _radius(a) * (1 / (p * p + q * q))
    return scale * (2 * p * q), scale * (q * q - p * p)

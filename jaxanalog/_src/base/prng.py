"""Counter-based random numbers that XLA fuses into the code that uses them.

The generator is JAX's own, Threefry-2x32 (Salmon et al., "Parallel random numbers: as easy as
1, 2, 3", SC 2011). On a CPU `jax.random` runs its rounds in a loop that does not fuse; here they
are unrolled. A draw is a pure function of a seed and two counters, so a draw for a cell or a
pulse slot can be made wherever it is needed.

Draws have JAX's 20 rounds, and must keep their bits: a checkpoint stores only the seed of a chip's
periphery. The noise of reads and pulses is drawn anew at each step, and has `QUICK` rounds.
"""

import functools
import math
import zlib
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base import checks

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_FULL, QUICK = 20, 13
"""JAX's number of rounds, and the fewest with which Salmon et al. found no statistical flaw."""


def seeds(key: Array, *shape: int) -> Array:
    """Return independent seeds, each two words, from a key of any PRNG implementation."""
    return cast(Array, _seeds(checks.key("key", key), shape))


@functools.partial(jax.jit, static_argnums=1)
def _seeds(key: Array, shape: tuple[int, ...]) -> Array:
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


@functools.partial(jax.jit, static_argnums=3)
def threefry(
    seed: Array, first: ArrayLike, second: ArrayLike, rounds: int = _FULL
) -> tuple[Array, Array]:
    """Return two random words for each pair of (broadcast) counters."""
    schedule = (seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY)
    a, b = jnp.broadcast_arrays(jnp.uint32(first) + seed[0], jnp.uint32(second) + seed[1])
    for number in range(rounds):
        r, (injection, is_between) = _ROTATIONS[number % 8], divmod(number + 1, 4)
        a = a + b
        b = ((b << np.uint32(r)) | (b >> np.uint32(32 - r))) ^ a
        if not is_between:
            a = a + schedule[injection % 3]
            b = b + (schedule[(injection + 1) % 3] + np.uint32(injection))
    return a, b


def stream(seed: Array, first: ArrayLike, second: ArrayLike = 0) -> Array:
    """Return the seed at an offset from a random one.

    Threefry's streams are independent for any distinct seeds, so no hashing is needed. Offsets
    add up: the callers that share a seed must keep their sums distinct.
    """
    return seed + jnp.stack([jnp.uint32(first), jnp.uint32(second)])


def label(name: str) -> np.uint32:
    """Return the number that stands for a name in `fork`."""
    return np.uint32(zlib.crc32(name.encode()))


def fork(seed: Array, *labels: str | ArrayLike) -> Array:
    """Return the seed of one part of a computation, for parts that nest too deeply for offsets.

    Seeds only have to differ, so one round of invertible mixing for each label is enough.
    """
    numbers = (label(given) if isinstance(given, str) else given for given in labels)
    return cast(Array, _forked(seed, *(np.uint32(n) if isinstance(n, int) else n for n in numbers)))


@jax.jit
def _forked(seed: Array, *numbers: Array) -> Array:
    a, b = seed[0], seed[1]
    for number in numbers:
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


def uniform_pair(
    seed: Array, first: ArrayLike, second: ArrayLike, rounds: int = _FULL
) -> tuple[Array, Array]:
    """Return two independent uniform draws in [0, 1), for the price of one."""
    words = threefry(seed, first, second, rounds)
    a, b = (jnp.float32(jnp.int32(word >> 8)) * 2.0**-24 for word in words)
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


def noise(seed: Array, first: ArrayLike, second: ArrayLike) -> Array:
    """Return standard normal draws for one read or one write. They reach 6.3 sigma."""
    return as_normal(threefry(seed, first, second, QUICK)[0])


def as_normal(word: Array) -> Array:
    """Return the normal quantile of a random word, within 3e-5 of its value.

    The lowest bit is the sign, and the others give the tail's probability `p`. Both polynomials are
    least-squares fits. A float's bits already are its logarithm, but for a small bulge.
    """
    bits = lax.bitcast_convert_type(jnp.float32(jnp.int32(word >> 1)) + 0.5, jnp.int32)
    f = jnp.float32(bits & 2**23 - 1) * 2.0**-23
    bulge = 0.44250168 + f * (-0.27516645 + f * (0.18057648 + f * (f * 0.025125574 - 0.094255837)))
    s = jnp.sqrt(jnp.float32((159 << 23) - bits) * 2.0**-23 - f * (1 - f) * bulge) - 1
    top = s * (1.7372241 + s * (1.4808021 + s * 0.27174073))  # `s` is `sqrt(-log2 p) - 1`.
    return jnp.where(word & 1 == 1, top, -top) / (1 + s * (1.044505 + s * 0.23026354))

"""Array operations that the reads and the pulse engine share, in forms that XLA runs well."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, dtypes, lax

from jaxanalog._src.base.jax import loops

WORD = 32
"""Bits in a word of packed flags or pulse slots."""

_RUN = 32
"""The longest axis that XLA reduces with vector instructions on a CPU."""

T = TypeVar("T")
PyTree = Any
"""A pytree of the user's own, such as a model, its parameters or a batch."""


def map_arrays(function: Callable[..., object], tree: T, *others: object) -> T:
    """Return `jax.tree.map(function, tree, *others)`, which has the type of `tree`."""
    return cast(T, jax.tree.map(function, tree, *others))


def is_float(leaf: object) -> bool:
    """Return whether a leaf can have a gradient, unlike an integer, a boolean or a key."""
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def is_key(leaf: object) -> bool:
    """Return whether a leaf holds typed PRNG keys."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, dtypes.prng_key)


def abs_max(x: Array, axis: int) -> Array:
    """Return the largest magnitude along an axis, or NaN if there is one.

    `jnp.max` can drop a NaN on a CPU. Magnitudes sort as their bits do, NaN last.
    """
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    size = x.shape[axis]
    if axis in (-1, x.ndim - 1) and _RUN < size <= _RUN**2 and not jax.typeof(x).sharding.spec[-1]:
        # On a CPU, XLA reduces a longer axis without vector instructions. The last run overlaps.
        starts = (min(start, size - _RUN) for start in range(0, size, _RUN))
        bits = functools.reduce(jnp.maximum, (bits[..., s : s + _RUN] for s in starts))
    return lax.bitcast_convert_type(bits.max(axis), x.dtype)


@jax.custom_jvp
def root(x: Array) -> Array:
    """Return the square root, whose derivative at 0 counts as 0."""
    return jnp.sqrt(x)


root.defjvps(lambda dx, y, x: dx * jnp.where(y > 0, 0.5 / jnp.where(y > 0, y, 1), 0))


def when(condition: Array, change: Callable[[T], T], state: T) -> T:
    """Return `change(state)` if the condition holds. Unlike `lax.cond`, this updates in place."""
    return loops.fori_loop(0, jnp.int32(condition), lambda _, state: change(state), state)


def after(a: Array, other: Array) -> Array:
    """Return `a`, in a way that XLA cannot compute before the matrix `other`, of equal length.

    On a CPU, XLA drops an optimization barrier before it merges and orders operations.
    """
    bits = lax.stop_gradient(other[:, 0]).astype(jnp.float32).view(jnp.uint32)
    return jnp.where(lax.expand_dims(count_bits(bits) > WORD, range(1, a.ndim)), 0, a)


def choose(condition: Array, new: T, old: T) -> T:
    """Return `where(condition, new, old)` for each leaf of the condition's rank, or else `old`."""

    def pick(new: Array, old: Array) -> Array:
        return jnp.where(condition, new, old) if old.ndim == condition.ndim else old

    return map_arrays(pick, new, old)


def divided(a: Array, size: int) -> tuple[Array, Array]:
    """Return `divmod(a, size)` for indices, without the work that negative numbers need."""
    divisor = jnp.full_like(a, size)
    return lax.div(a, divisor), lax.rem(a, divisor)


def count_bits(words: Array) -> Array:
    """Return the number of set bits in each word."""
    return lax.population_count(words.astype(jnp.int32))  # Triton counts only signed words.


def pack_bits(flags: Array, axis: int) -> Array:
    """Pack an axis of up to 32 flags into words, the first flag lowest."""
    position = lax.broadcasted_iota(jnp.uint32, flags.shape, axis)
    return (flags.astype(jnp.uint32) << position).sum(axis, dtype=jnp.uint32)


def pack_flags(flags: Array) -> Array:
    """Pack a vector of flags of any length into words."""
    return pack_bits(jnp.pad(flags, (0, -len(flags) % WORD)).reshape(-1, WORD), axis=1)


class SetBits(NamedTuple):
    """The set bits of a vector of words, to be visited a fixed number at a time.

    Unlike `jnp.nonzero`, this works on 32 flags at once.

    Attributes:
        words: The packed flags, `[words]`.
        ends: The number of set bits up to the end of each word, `[words]`.
    """

    words: Array
    ends: Array

    @classmethod
    def of(cls, words: Array) -> "SetBits":
        """Return the set bits of a vector of words."""
        return cls(words, jnp.cumsum(count_bits(words), dtype=jnp.int32))

    @property
    def total(self) -> Array:
        """The number of set bits."""
        return self.ends[-1]

    def take(self, start: Array | int, size: int) -> tuple[Array, Array]:
        """Return the positions of set bits `start` to `start + size`, and which of them exist.

        The positions of bits that do not exist lie past the last word.
        """
        rank = start + jnp.arange(size, dtype=jnp.int32)
        index = owners(self.ends, start, size)
        word = self.words.at[index].get(mode="clip")
        before = rank - self.ends.at[index].get(mode="clip") + count_bits(word)

        def is_passed(bits: Array) -> Array:
            return count_bits(word[None] << (WORD - bits).astype(jnp.uint32)) <= before[None]

        bit = jnp.zeros_like(index)[None]
        for jump in (16, 8, 4):
            bit += jump * is_passed(bit + jump)
        # The search ends in a sum, or XLA would repeat it in every gather that uses its result.
        last = jnp.arange(4, dtype=jnp.int32)[:, None]
        steps = jnp.where(last == 0, index[None] * WORD + bit, is_passed(bit + last))
        return steps.sum(0, dtype=jnp.int32), rank < self.total


def owners(ends: Array, start: Array | int, size: int) -> Array:
    """Return the segment of each item from `start` to `start + size`, given the segments' ends."""
    items = start + jnp.arange(size, dtype=jnp.int32)
    if len(ends) <= 256:
        return (ends[:, None] <= items[None]).sum(0, dtype=jnp.int32)
    if len(ends) > 8 * size:
        return jnp.searchsorted(ends, items, side="right").astype(jnp.int32)
    closing = jnp.zeros(size, jnp.int32).at[jnp.maximum(ends - start, 0)].add(1, mode="drop")
    return jnp.cumsum(closing, dtype=jnp.int32)

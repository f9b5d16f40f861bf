"""Numbers that tell arrays apart, so that one key can give other noise for other arrays.

A fingerprint is a few sums with pseudo-random weights. Their last bits are dropped before they seed
anything. A recomputed, compiled or split program rounds in its own way, and so nearly always still
gets the same noise. Arrays that differ by under about 1e-4 of their norm can count as the same.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base import prng
from jaxanalog._src.base.jax.jaxprs import Lanes, Marker

_SAMPLE = 32
"""The most entries along each axis that `of_sample` looks at."""
_ODD = np.uint32(0x9E3779B1)


def _weights(numbers: Array, label: int) -> Array:
    """Return a pseudo-random weight between -1 and 1 for each whole number."""
    mixed = (numbers + np.uint32(0x3C6EF372 * (label + 1))) * _ODD
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
    return lax.bitcast_convert_type(mixed, jnp.int32).astype(jnp.float32) * 2.0**-31


@jax.jit
def of(a: Array, first_row: ArrayLike = 0) -> Array:
    """Return the fingerprint of an array: two weighted sums of all its entries.

    The fingerprints of the parts of a split batch add up to that of the whole batch.
    `first_row` is the place in the whole batch at which this part starts.
    """
    rows = _weights(prng.counters(a.shape[:1]) + jnp.uint32(first_row), 0)
    # On a CPU a product is several times as fast as a sum.
    merged = jnp.tensordot(rows, lax.stop_gradient(a).astype(jnp.float32), 1, precision="highest")
    columns = _weights(prng.counters((2, *merged.shape)), 1)
    return (merged[None] * columns).sum(range(1, a.ndim))


@jax.jit
def of_sample(a: Array) -> Array:
    """Return a cheap fingerprint: one weighted sum of entries spread evenly through an array."""
    strides = [max(-(-size // _SAMPLE), 1) for size in a.shape]
    part = lax.slice(lax.stop_gradient(a), (0,) * a.ndim, a.shape, strides).astype(jnp.float32)
    return (part * _weights(prng.counters(part.shape), 2)).sum()


@functools.partial(jax.jit, static_argnames="digits")
def word(sums: Array, digits: int = 11) -> Array:
    """Return one 32-bit word for a fingerprint, from the first `digits` bits of each sum."""
    dropped = 23 - digits
    bits = lax.bitcast_convert_type(sums, jnp.uint32) + np.uint32(1 << (dropped - 1))
    return ((bits >> dropped) * (1 + prng.counters(sums.shape) * _ODD)).sum(dtype=jnp.uint32)


def _label_lanes(size: int, operands: Sequence[Array], axes: Sequence[int | None]) -> Lanes:
    """Give other labels to the lanes of a `vmap`, unless each lane has its own seed already."""
    (label, seed_word), (axis, seed_axis) = operands, axes
    if seed_axis is not None:
        seed_word = lax.index_in_dim(seed_word, 0, seed_axis, keepdims=False)
    elif axis is not None:
        label += lax.broadcasted_iota(jnp.uint32, label.shape, axis) * (_ODD + 2 * label.ndim)
    return (label, seed_word), axis


LABEL = Marker("label", _label_lanes)
"""Marks the word that tells a read from others with the same seed. Sweeps replace the word."""


@jax.jit
def forked(seed: Array, sums: Array) -> Array:
    """Return a new seed for the inputs whose fingerprint is `sums`.

    The lanes of a `vmap` that share the seed get different seeds, even for equal inputs.
    """
    return prng.fork(seed, LABEL(word(sums), seed[0]))

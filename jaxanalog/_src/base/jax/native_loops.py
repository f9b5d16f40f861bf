"""Loops that XLA compiles into one function of machine code, on a CPU.

XLA usually makes a kernel of each operation, and its runtime steps through them. A trip then costs
about a microsecond. Within one function it costs a few nanoseconds, and compiles faster too. XLA
does that by itself for the smallest loops, and marks them as "small calls". `native` sets the same
mark. It is a hint: a version of XLA that ignored it would give the same results, more slowly.

Such a function runs on one core. Operations on flat arrays of a few hundred elements become vector
instructions. Those on short axes are unrolled, and do not.
"""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxanalog._src.base.arrays import PyTree, count_bits
from jaxanalog._src.base.jax.jaxprs import ELEMENTWISE

T = TypeVar("T")

SUPPORTED = ELEMENTWISE | {
    *("concatenate", "cond", "dynamic_slice", "gather", "iota", "reduce_and", "reduce_or"),
    *("reshape", "rev", "scan", "slice", "split", "squeeze", "stack", "unstack", "while"),
}
"""The operations that a native function may hold. XLA may hand others to a library."""


def native(function: Callable[..., T], state: T, *arguments: PyTree) -> T:
    """Return the new state `function(state, *arguments)`, compiled as one function for a CPU.

    XLA aborts if a small call does not use one of its operands. So the call looks at each of them.
    It also lies behind a barrier and in a branch, or XLA would move constants into it, and merge
    equal operands.
    """

    @jax.jit
    def native_loop(state: T, *arguments: PyTree) -> T:
        firsts = (jnp.float32(a.ravel()[0]) for a in jax.tree.leaves((state, arguments)))
        bits = functools.reduce(jnp.bitwise_xor, (first.view(jnp.uint32) for first in firsts))
        return repeat(count_bits(bits) <= 32, lambda _, state: function(state, *arguments), state)

    def marked(*operands: PyTree) -> T:
        (first, *rest), structure = jax.tree.flatten(native_loop(*operands))
        first = set_xla_metadata(first, xla_cpu_small_call=True, inlineable=False)  # On its call.
        return cast(T, jax.tree.unflatten(structure, [first, *rest]))

    operands = lax.optimization_barrier((state, *arguments))
    return cast(T, lax.cond(always(), marked, lambda state, *_: state, *operands))


def always() -> Array:
    """Return True in a way that XLA does not see through, since it does not work out loops.

    A branch on it stays. On a CPU nothing else keeps the operations on its two sides from fusing.
    """
    return jnp.greater(for_each_bit(jnp.uint32(5), jnp.add, jnp.int32(0)), 0)


def part(a: Array, start: Array | int, size: int) -> Array:
    """Return so many elements of a flat array. `start` is clamped so that they exist."""
    return lax.dynamic_slice(a, (start,), (size,), allow_negative_indices=False)


def with_part(a: Array, start: Array | int, new: Array) -> Array:
    """Return a flat array with `new` in place of its elements from `start` on."""
    return lax.dynamic_update_slice(a, new, (start,), allow_negative_indices=False)


def entry(a: Array, index: Array | int) -> Array:
    """Return one element of a flat array."""
    return part(a, index, 1)[0]


def with_entry(a: Array, index: Array | int, new: Array) -> Array:
    """Return a flat array with one element replaced."""
    return with_part(a, index, new.astype(a.dtype)[None])


def repeat(count: Array | int, body: Callable[[Array, T], T], start: T) -> T:
    """Return the state after `body(i, state)` for each `int32` `i` below `count`."""
    return cast(T, lax.fori_loop(jnp.int32(0), jnp.int32(count), body, start))


def first_where(holds: Callable[[Array], Array], start: Array, end: Array | int) -> Array:
    """Return the first index from `start` on at which something holds, or else `end`."""
    return lax.while_loop(lambda i: (i < end) & ~holds(i), lambda i: i + 1, start)


def for_each_bit(word: Array, body: Callable[[Array, T], T], start: T) -> T:
    """Return the state after `body(place, state)` for each set bit of a word, the lowest first."""

    def trip(carry: tuple[Array, T]) -> tuple[Array, T]:
        word, state = carry
        return word & word - 1, body(count_bits(~word & word - 1), state)

    return lax.while_loop(lambda carry: carry[0] != 0, trip, (word, start))[1]

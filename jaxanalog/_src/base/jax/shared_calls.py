"""Calls on arrays of equal shapes that share one compiled program.

XLA compiles each call of a function anew, even under an inner `jax.jit`. It compiles a loop's body
once. So alike calls become the trips of a loop, at the price of a copy of their arrays.
"""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree, map_arrays

T = TypeVar("T")

_FEWEST = 4
"""The fewest calls for which a loop saves enough time in the compiler."""
_MOST_BYTES = 2**21
"""The largest arguments of one call. Copying larger ones at each step would soon cost more."""


def shared(function: Callable[..., T], calls: Mapping[str, tuple[PyTree, ...]]) -> dict[str, T]:
    """Return `function(*arguments)` by name, for those of the calls that are worth sharing."""
    groups: dict[Hashable, list[str]] = collections.defaultdict(list)
    for name, arguments in calls.items():
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple(map(jax.typeof, leaves))
        is_small = sum(a.size * a.dtype.itemsize for a in types) <= _MOST_BYTES
        if is_small and any(map(checks.is_traced, leaves)):  # Outside jit they share a program.
            groups[structure, types].append(name)
    results = {}
    for names in groups.values():
        if len(names) >= _FEWEST:
            stacked = map_arrays(lambda *a: jnp.stack(a), *(calls[name] for name in names))
            leaves, structure = jax.tree.flatten(lax.map(lambda one: function(*one), stacked))
            for name, *own in zip(names, *map(jnp.unstack, leaves), strict=True):
                results[name] = jax.tree.unflatten(structure, own)
    return results

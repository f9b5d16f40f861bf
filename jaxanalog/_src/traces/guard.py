"""A part of a pytree that makes `jax.tree.map` refuse arithmetic on it, and say what to do instead.

JAX refuses arithmetic on a PRNG key, and prints the key's type when it does. So a guard holds a
key, of a type whose name is the remedy.
"""

import functools
from collections.abc import Hashable, Iterable
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import random as prng

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import is_key

_METHODS = ("conj", "conjugate", "sum", "mean", "std", "var", "max", "min", "clip", "round")


@functools.cache
def _key_type(remedy: str) -> Hashable:
    """Return a PRNG implementation like JAX's usual one, whose keys' type prints as `remedy`."""
    usual = prng.threefry_prng_impl
    parts = ("key_shape", "seed", "split", "random_bits", "fold_in")
    options = {name: getattr(usual, name) for name in parts}
    return prng.define_prng_impl(**options, name=f"jaxanalog_{len(remedy)}", tag=remedy)


@functools.cache
def _refusing_array(remedy: str) -> type:
    """Return an array class whose methods raise `remedy`, which a key's do only under jit."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise TypeError(remedy)

    members = dict.fromkeys(_METHODS, refuse) | dict.fromkeys(("real", "imag"), property(refuse))
    return type("Guarded", (np.ndarray,), members)


@jax.tree_util.register_pytree_node_class
class Guard:
    """A pytree of two leaves that refuse arithmetic: an empty array, and then a key.

    Both leaves start with the axes of any stacked layers.
    """

    def __init__(self, remedy: str, leaves: Iterable[object]) -> None:
        self._remedy, self._leaves = remedy, tuple(leaves)

    @classmethod
    def of(cls, remedy: str, stack: tuple[int, ...] = ()) -> "Guard":
        """Return a guard whose errors hold the text `remedy`."""
        key = jax.random.wrap_key_data(jnp.zeros((*stack, 2), jnp.uint32), impl=_key_type(remedy))
        return cls(remedy, (jnp.zeros((*stack, 0), bool), key))

    def tree_flatten(self) -> tuple[tuple[object, object], str]:
        empty, key = self._leaves
        if isinstance(key, jax.Array) and is_key(key) and not checks.is_traced(key):
            empty = np.zeros((*key.shape, 0), bool).view(_refusing_array(self._remedy))
        return (empty, key), self._remedy

    @classmethod
    def tree_unflatten(cls, remedy: str, leaves: Iterable[object]) -> "Guard":
        return cls(remedy, leaves)


def naming(remedy: str) -> type:
    """Return a metaclass that prints `remedy` with a class, as JAX does when structures differ."""
    return type("Naming", (type,), {"__repr__": lambda cls: f"<class '{cls.__name__}': {remedy}>"})

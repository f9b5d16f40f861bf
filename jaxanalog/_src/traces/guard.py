"""A part of a pytree that makes `jax.tree.map` refuse arithmetic on it, and say what to do instead.

JAX refuses arithmetic on a PRNG key, and prints the key's type when it does. So a guard holds a
key, of a type whose name is the remedy.
"""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import random as prng

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import is_key

_METHODS = ("conj", "conjugate", "sum", "mean", "std", "var", "max", "min", "clip", "round")


@functools.cache
def _key_type(remedy: str) -> Any:
    usual = prng.threefry_prng_impl
    parts = ("key_shape", "seed", "split", "random_bits", "fold_in")
    options = {name: getattr(usual, name) for name in parts}
    return prng.define_prng_impl(**options, name=f"jaxanalog_{len(remedy)}", tag=remedy)


@functools.cache
def _refusing_array(remedy: str) -> type:
    """Return a kind of array whose methods raise. Outside jit, those of a key name no remedy."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(remedy)

    members = dict.fromkeys(_METHODS, refuse) | dict.fromkeys(("real", "imag"), property(refuse))
    return type("Guarded", (np.ndarray,), members)


@jax.tree_util.register_pytree_node_class
class Guard:
    """An empty array, and then the key. Both start with the axes of any stacked layers."""

    def __init__(self, remedy: str, leaves: Any) -> None:
        self._remedy, self._leaves = remedy, tuple(leaves)

    @classmethod
    def of(cls, remedy: str, stack: tuple[int, ...] = ()) -> "Guard":
        """Return one whose errors hold this text."""
        key = jax.random.wrap_key_data(jnp.zeros((*stack, 2), jnp.uint32), impl=_key_type(remedy))
        return cls(remedy, (jnp.zeros((*stack, 0), bool), key))

    def tree_flatten(self) -> tuple[tuple, str]:
        empty, key = self._leaves
        if isinstance(key, jax.Array) and is_key(key) and not checks.is_traced(key):
            empty = np.zeros((*key.shape, 0), bool).view(_refusing_array(self._remedy))
        return (empty, key), self._remedy

    @classmethod
    def tree_unflatten(cls, remedy: str, leaves: Any) -> "Guard":
        return cls(remedy, leaves)


def naming(remedy: str) -> type:
    """Return a metaclass for a guarded pytree. JAX prints its class when structures differ."""
    return type("Naming", (type,), {"__repr__": lambda cls: f"<class '{cls.__name__}': {remedy}>"})

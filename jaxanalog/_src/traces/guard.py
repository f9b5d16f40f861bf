"""Pytrees on which `jax.tree.map` refuses arithmetic, and says what to do instead.

JAX refuses arithmetic on a PRNG key, and prints the key's type when it does. So a `Guard` holds a
key, of a type whose name is the remedy. A `Trace` has a guard, and so has a `Change`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import random as prng
from numpy.typing import DTypeLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree, is_key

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


_REMEDY = (
    "this update is what the devices have done, so nothing may alter it; end the chain with the"
    " in-memory optimizer, and use ja.traces.scale before it, or ja.traces.dense to read it"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Change(metaclass=naming(_REMEDY)):  # type: ignore[metaclass]
    """An in-memory optimizer's update of one kernel, which later transformations must not alter.

    A change can be read, and added to the kernel, as its array can. A map over its leaves raises.
    """

    _guard: Guard
    array: Array

    @classmethod
    def of(cls, array: Array) -> "Change":
        """Return the change that adds `array` to a kernel."""
        return cls(Guard.of(_REMEDY), array)

    def __repr__(self) -> str:
        return f"Change({self.array!r})"

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name == "array":
            raise AttributeError(name)
        return getattr(self.array, name)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)

    def __jax_array__(self) -> Array:
        return self.array


def _on_the_array(
    function: Callable[..., object], is_second: bool = False
) -> Callable[..., object]:
    """Return a method that calls `function` with a change's array as one operand."""

    def method(self: Change, *others: object) -> object:
        return function(*others, self.array) if is_second else function(self.array, *others)

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Change, f"__r{_name}__", _on_the_array(getattr(operator, _name), is_second=True))
for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs", "getitem"):
    setattr(Change, f"__{_name}__", _on_the_array(getattr(operator, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Change, f"__{_name}__", _on_the_array(getattr(operator, _name)))


def is_change(node: object) -> bool:
    """Return whether a node of a pytree is a `Change`."""
    return isinstance(node, Change)


def refuse_changes(tree: PyTree) -> None:
    """Refuse a tree that holds a `Change`."""
    if any(map(is_change, jax.tree.leaves(tree, is_leaf=is_change))):
        raise TypeError(_REMEDY)


def plain(tree: PyTree) -> PyTree:
    """Return a tree with the array in place of each `Change`."""
    return jax.tree.map(lambda a: a.array if is_change(a) else a, tree, is_leaf=is_change)

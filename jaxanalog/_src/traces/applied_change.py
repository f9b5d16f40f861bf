"""The update of a parameter whose devices have already moved."""

import dataclasses
import operator
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.traces.guard import Guard, naming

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

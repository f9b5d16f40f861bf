"""Tracing a user's function, whose arguments may have leaves that are not arrays."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.tree_util import PyTreeDef

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import jaxprs
from jaxanalog._src.base.jax.jaxprs import Program

_ARRAY = object()


def is_array(leaf: object) -> bool:
    """Return whether a leaf is an array or a NumPy scalar, or stands for one."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def is_from_torch(value: object) -> bool:
    """Return whether a value's class is PyTorch's, or derives from one that is."""
    return any(kind.__module__.partition(".")[0] == "torch" for kind in type(value).__mro__)


class Signature(NamedTuple):
    """What is static about a call's arguments.

    Attributes:
        structure: The tree of the arguments.
        leaves: Each leaf with its type, since 1 and True compare equal, or `_ARRAY` for an array.
    """

    structure: PyTreeDef
    leaves: tuple[tuple[type, Hashable], ...]

    @classmethod
    def of(cls, arguments: PyTree) -> tuple["Signature", list[Array]]:
        """Return the signature of some arguments, and their arrays."""
        leaves, structure = jax.tree.flatten(arguments)
        leaves = [a.numpy(force=True) if is_from_torch(a) and is_array(a) else a for a in leaves]
        for leaf in leaves:
            if not is_array(leaf) and not isinstance(leaf, Hashable):
                raise TypeError(
                    f"an argument holds {checks.describe(leaf)}; use arrays, pytrees of them, or"
                    " values that can be hashed"
                )
        static = tuple((object, _ARRAY) if is_array(a) else (type(a), a) for a in leaves)
        return cls(structure, static), list(filter(is_array, leaves))

    def filled(self, arrays: Sequence[object]) -> PyTree:
        """Return the arguments, with these arrays."""
        supply = iter(arrays)
        leaves = [next(supply) if leaf is _ARRAY else leaf for _, leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


class TracedFunction:
    """A function `f(params, *args, **kwargs)`, which is traced once for each kind of arguments.

    `keywords` are those that it is known to take, even if its signature does not name them.
    """

    def __init__(self, function: Callable[..., PyTree], keywords: Collection[str] = ()) -> None:
        self.function, self._keywords = function, frozenset(keywords)
        self._jitted = jax.jit(functools.partial(_call, function), static_argnums=0)

    def takes(self, keyword: str, arguments: int) -> bool:
        """Return whether the function takes a keyword, after `params` and so many arguments.

        One that a partial has bound keeps that value, and so is not taken.
        """
        if isinstance(self.function, functools.partial) and keyword in self.function.keywords:
            return False
        try:
            signature = inspect.signature(self.function)
            signature.bind_partial(*[None] * (1 + arguments), **{keyword: None})
        except (TypeError, ValueError):
            return False
        return keyword in signature.parameters or keyword in self._keywords

    def trace(self, signature: Signature, arrays: Sequence[object]) -> tuple[Program, PyTreeDef]:
        """Return the program of a call on `(params, args, kwargs)`, and the tree of its results."""
        try:
            traced = self._jitted.trace(signature, arrays)
        except (
            jax.errors.ConcretizationTypeError,
            jax.errors.TracerArrayConversionError,
            jax.errors.TracerIntegerConversionError,
            jax.errors.NonConcreteBooleanIndexError,
        ) as error:
            raise ValueError(
                "function has Python control flow, or a shape, that depends on the data; write it"
                " with jax.lax.cond, jax.lax.while_loop or jnp.where, so that it works under"
                f" jax.jit. JAX says: {str(error).splitlines()[0]}"
            ) from error
        return jaxprs.Program.of(traced.jaxpr), traced.out_tree


def _call(function: Callable[..., PyTree], signature: Signature, arrays: list[Array]) -> PyTree:
    params, args, kwargs = signature.filled(arrays)
    return function(params, *args, **kwargs)

"""Tracing a user's function, whose arguments may have leaves that are not arrays."""

import functools
from collections.abc import Callable, Hashable, Sequence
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
        for leaf in leaves:
            if type(leaf).__module__.startswith("torch") and is_array(leaf):
                raise TypeError("an argument is a torch.Tensor; pass tensor.numpy() to JAX")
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
    """A function `f(params, *args, **kwargs)`, which is traced once for each kind of arguments."""

    def __init__(self, function: Callable[..., PyTree]) -> None:
        self.function = function
        self._jitted = jax.jit(functools.partial(_call, function), static_argnums=0)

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

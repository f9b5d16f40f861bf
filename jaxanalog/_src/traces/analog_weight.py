"""The mark that tells gradients and optimizers that a parameter lives on tiles."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.traces.applied_change import plain


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AnalogWeight:
    """A pytree around one array, which marks it as analog.

    `ja.tile` and the Linen layers store their kernels in this form. `ja.grad` gives each one a
    `Trace`, and the in-memory optimizers write it with pulses. `weight[...]` is the array.

    >>> weight = AnalogWeight(jnp.ones((3, 2)))
    >>> weight.shape, float(weight[0, 0])
    ((3, 2), 1.0)
    """

    value: PyTree
    # The state of a Linen layer that travels with its kernel, by stored name.
    _held: dict[str, PyTree] | None = dataclasses.field(default=None, repr=False)
    # The layer's `Placement`, and its `TileConfig` before any `configure`. Both are classes of
    # `read`, which this room cannot import.
    _placement: Any = dataclasses.field(default=None, repr=False, metadata={"static": True})
    _first_tile: Any = dataclasses.field(default=None, repr=False, metadata={"static": True})

    is_analog = True

    @property
    def _array(self) -> jax.Array:
        (array,) = jax.tree.leaves(plain(self.value))  # Linen may put sharding names in between.
        return cast(jax.Array, array)

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self._array.shape

    @property
    def dtype(self) -> np.dtype:
        """The array's type."""
        return self._array.dtype

    def __getitem__(self, index: object) -> jax.Array:
        return self._array[index]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        if self._placement is not None:  # Or a digital layer would read it, and skip the tiles.
            raise TypeError(
                "an analog weight is being used digitally; run it with its analog layer, or the"
                " module that convert returned, and write weight[...] for its array"
            )
        return jnp.asarray(self._array)


def is_analog(node: object) -> bool:
    """Return whether a node of a pytree is an analog parameter.

    The mark is a class attribute, so that a front end's own parameter type can carry it.
    """
    return getattr(type(node), "is_analog", False) is True

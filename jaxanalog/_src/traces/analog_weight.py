"""The mark that tells gradients and optimizers that a parameter lives on tiles."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxanalog._src.traces.applied_change import plain


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AnalogWeight:
    """A pytree around one array, which marks it as analog.

    `ja.tile` and the Linen layers store their weights so. `weight[...]` is the array. The other
    fields are private: what the layer knows about its tiles, and what has been done to them since.
    """

    value: Any
    _held: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    _placement: Any = dataclasses.field(default=None, repr=False, metadata={"static": True})
    _first_tile: Any = dataclasses.field(default=None, repr=False, metadata={"static": True})

    is_analog = True

    @property
    def _array(self) -> Any:
        (array,) = jax.tree.leaves(plain(self.value))  # Linen may put sharding names in between.
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self._array.shape

    @property
    def dtype(self) -> np.dtype:
        """The array's type."""
        return self._array.dtype

    def __getitem__(self, index: Any) -> jax.Array:
        return self._array[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        if self._placement is not None:  # Or a digital layer would read it, and skip the tiles.
            raise TypeError(
                "an analog weight is being used digitally; run it with its analog layer, or the"
                " module that convert returned, and write weight[...] for its array"
            )
        return jnp.asarray(self._array)


def is_analog(node: Any) -> bool:
    """Return whether a node of a pytree is an analog parameter.

    The mark is a class attribute, so that an adapter's own parameter type can carry it.
    """
    return getattr(type(node), "is_analog", False) is True

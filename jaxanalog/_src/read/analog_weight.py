"""The mark that tells gradients and optimizers that a parameter lives on tiles."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.read.crossbar import Placement
from jaxanalog._src.read.tile_config import TileConfig
from jaxanalog._src.traces.guard import plain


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
    # `_held` keeps its name, which is a key in trees that users have stored. See `attachments_of`.
    _held: dict[str, PyTree] | None = dataclasses.field(default=None, repr=False)
    _placement: Placement | None = dataclasses.field(
        default=None, repr=False, metadata={"static": True}
    )
    _first_tile: TileConfig | None = dataclasses.field(
        default=None, repr=False, metadata={"static": True}
    )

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


def marked(value: PyTree, placement: Placement) -> AnalogWeight:
    """Return a layer's kernel or analog bias, marked with how it lies on tiles."""
    return AnalogWeight(value, _placement=placement)


def placement_of(node: object) -> Placement | None:
    """Return how a marked weight lies on tiles, or None for anything that belongs to no layer."""
    return node._placement if isinstance(node, AnalogWeight) else None


def layer_placement(kernel: AnalogWeight) -> Placement:
    """Return how a weight lies on tiles, where it is known to be a layer's kernel."""
    assert kernel._placement is not None
    return kernel._placement


def attachments_of(weight: AnalogWeight) -> dict[str, PyTree]:
    """Return the state of a Linen layer that travels with its kernel, by stored name."""
    return weight._held or {}


def with_attachments(weight: AnalogWeight, attachments: dict[str, PyTree]) -> AnalogWeight:
    """Return a Linen layer's kernel with other state travelling with it."""
    return dataclasses.replace(weight, _held=attachments or None)


def first_tile_of(weight: AnalogWeight) -> TileConfig | None:
    """Return the config that a Linen layer had before `configure` changed it, if it has."""
    return weight._first_tile

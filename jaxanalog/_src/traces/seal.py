"""Noticing what a `jax.tree.map` over a trace's floats alone has done to it.

Such a map passes the guard by. Halving the floats halves both the inputs and the errors, and so
gives a quarter of the gradient. The seal's floats go through the same map, and show it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import checks, fingerprints
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.traces.layer_inputs import is_on_host
from jaxanalog._src.traces.row_batches import Rows

_EXTREMES = np.float32([[2.0**100, 2.0**-60]])


class Seal(NamedTuple):
    """Numbers in the shape of the stack. XLA folds them away where nothing has touched them.

    Attributes:
        one: 1 at first, and then the factor of a scaling.
        extremes: Two numbers that any clipping or pruning changes. They have two more axes, and so
            also show a map that picks out matrices.
        own: A number from 1 to 2 that depends on the rows, and so shows a sum of two traces.
        bits: The first bits of `own`.
    """

    one: Array
    extremes: Array
    own: Array
    bits: Array

    @classmethod
    def of(cls, rows: Rows) -> "Seal":
        """Return the seal of rows as they are."""
        arrays = [a for a in (rows.inputs.values, rows.d) if not is_on_host(a)]
        bits = jnp.broadcast_to(meshes.automatic(_own_bits, arrays), rows.stack)
        one = jnp.ones(rows.stack, jnp.float32)
        extremes = jnp.broadcast_to(_EXTREMES, (*rows.stack, *_EXTREMES.shape))
        return cls(one, extremes, lax.bitcast_convert_type(bits, jnp.float32), bits)

    def opened(self, rows: Rows, remedy: str) -> Rows:
        """Return the rows with a scaling left on their errors alone.

        Any other change is refused, or if it is traced gives NaN.
        """
        is_whole, is_scaled = _states(self)
        if not checks.is_traced(is_whole) and is_whole.all():
            return rows
        is_right = is_whole if is_on_host(rows) else is_whole | is_scaled
        if checks.is_anywhere(~is_right):
            raise TypeError(f"a map over a trace's floats has spoilt it; {remedy}")
        factor = jnp.where(is_right, jnp.where(self.one == 0, 1, self.one), jnp.nan)

        def divided(a: Array, by: Array) -> Array:
            by = lax.expand_dims(by, range(by.ndim, a.ndim)).astype(a.dtype)
            return a if is_on_host(a) else a / by

        inputs, mask = jax.tree.map(lambda a: divided(a, factor), (rows.inputs, rows.mask))
        d = divided(rows.d, jnp.where(is_right, 1.0, jnp.nan))
        return dataclasses.replace(rows, inputs=inputs, d=d, mask=mask)


@jax.jit
def _own_bits(arrays: list[Array]) -> Array:
    words = [fingerprints.word(fingerprints.of_sample(a), digits=22) for a in arrays]
    return jnp.uint32(0x3F800000) | (sum(words, jnp.uint32(0)) * jnp.uint32(0x9E3779B1)) >> 9


def _states(seal: Seal) -> tuple[Array, Array]:
    """Return whether a seal is as it was made, and whether it has only been scaled."""
    one, extremes, own = (jnp.asarray(a, jnp.float32) for a in seal[:3])
    expected = one[..., None, None] * jnp.broadcast_to(_EXTREMES, extremes.shape)
    is_even = jnp.isclose(extremes, expected, 1e-6, 0).all((-2, -1))
    is_whole = (one == 1) & is_even & (lax.bitcast_convert_type(own, jnp.uint32) == seal.bits)
    first = lax.bitcast_convert_type(seal.bits, jnp.float32)
    return is_whole, is_even & jnp.isclose(own, one * first, 1e-6, 0)

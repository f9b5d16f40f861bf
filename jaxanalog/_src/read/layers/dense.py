"""From rows of inputs to a layer's outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base.jax import meshes
from jaxanalog._src.read.calls import Caller
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.product import product
from jaxanalog._src.traces.layer_inputs import Unfold


class Weights(NamedTuple):
    """A layer's parameters, and how they are read.

    Attributes:
        crossbar: What lies on the tiles.
        bias: The bias, whether it is analog or not. Flattened, it runs through the columns.
        caller: The call's mode and keys.
    """

    crossbar: Crossbar
    bias: Array | None
    dtype: Any
    promote_dtype: Callable[..., Any]
    precision: lax.PrecisionLike
    caller: Caller
    mask: Array | None = None
    out_dtype: Any = None

    def apply(self, x: Array, samples: int, unfold: Unfold | None = None) -> Array:
        """Return `[rows, n_out]` for `[rows, groups, n_in]`, which come from so many samples.

        With `unfold`, `x` is the images whose patches are the rows.
        """
        # The types are those of the Flax twin, but the tiles hold the parameters unrounded.
        crossbar = self.crossbar
        x, kernel, bias = self.promote_dtype((x, crossbar.kernel, self.bias), dtype=self.dtype)
        y = product(
            self.caller,
            x,
            crossbar,
            samples=samples,
            mask=self.mask,
            precision=self.precision,
            unfold=unfold,
        )
        y = y.astype(self.out_dtype or jnp.result_type(x, kernel))
        return y if bias is None or crossbar.placement.has_bias else y + bias.reshape(1, -1)


def check_features(shape: tuple[int, ...], features: int | None, spatial_axes: int = 0) -> None:
    """Refuse inputs with too few axes, or with other than `features` in the last one."""
    if len(shape) <= spatial_axes or not shape[-1] or features not in (None, shape[-1]):
        axes = ["...", *["size"] * spatial_axes, str(features or "features")]
        raise ValueError(f"inputs has shape {shape}; this layer takes [{', '.join(axes)}]")


def dense(inputs: ArrayLike, weights: Weights) -> Array:
    """Apply a dense layer to the last axis."""
    x = jnp.asarray(inputs)
    check_features(x.shape, len(weights.crossbar.kernel))
    y = weights.apply(meshes.merged(x, x.ndim - 1, 0, 1), len(x) if x.ndim > 1 else 1)
    return meshes.unmerged(y, x, x.ndim - 1)

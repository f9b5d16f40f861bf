"""NNX layers whose products run on tiles."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxanalog import _checks
from jaxanalog._crossbar.config import TileConfig
from jaxanalog._layers.conv import Window, conv
from jaxanalog._layers.dense import dense
from jaxanalog.nnx._on_tiles import OnTiles


def _check_arguments(in_features: int, out_features: int, hook: str, kwargs: dict) -> None:
    _checks.integer("in_features", in_features, at_least=1)
    _checks.integer("out_features", out_features, at_least=1)
    if hook in kwargs:
        raise TypeError(f"{hook} is given, but the tiles make this layer's product; leave it out")


def _placed(y: Array, sharding: Any) -> Array:
    return y if sharding is None else jax.sharding.reshard(y, sharding)


class AnalogLinear(OnTiles, nnx.Linear):
    """`nnx.Linear` on tiles. It takes the same arguments, but for `dot_general`.

    Args:
        tile: The periphery and size of the tiles.
        rngs: A noisy tile takes a stream of its own from "noise", or else from the default one.

    >>> import jax.numpy as jnp, jaxanalog as ja
    >>> layer = ja.nnx.AnalogLinear(784, 10, tile=ja.presets.training_tile, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((32, 784))).shape
    (32, 10)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        tile: TileConfig = TileConfig(),
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        _check_arguments(in_features, out_features, "dot_general", kwargs)
        super().__init__(in_features, out_features, rngs=rngs, **kwargs)
        self._put_on_tiles(tile, rngs)

    def __call__(
        self, inputs: ArrayLike, out_sharding: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Apply the layer to the last axis. `rngs` replaces its own stream for this call."""
        key, weights = self._operands(rngs)
        return _placed(dense(key, inputs, weights), out_sharding)


class AnalogConv(OnTiles, nnx.Conv):
    """`nnx.Conv` on tiles. It takes the same arguments, but for `conv_general_dilated`.

    Each patch is one read, and each feature group has tiles of its own.

    Args:
        tile: The periphery and size of the tiles.
        rngs: A noisy tile takes a stream of its own from "noise", or else from the default one.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        tile: TileConfig = TileConfig(),
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        _check_arguments(in_features, out_features, "conv_general_dilated", kwargs)
        geometry = {"kernel_size": kernel_size, "strides": strides, **kwargs}
        Window.of(geometry).kernel_shape(in_features, out_features)
        super().__init__(in_features, out_features, kernel_size, strides, rngs=rngs, **kwargs)
        self._put_on_tiles(tile, rngs)

    def __call__(
        self, inputs: ArrayLike, out_sharding: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Apply the layer to `[..., *size, features]`. `rngs` replaces its stream for this call."""
        key, weights = self._operands(rngs)
        return _placed(conv(key, inputs, weights, Window.of(vars(self))), out_sharding)

"""The analog Linen layers other than `AnalogDense`."""

import dataclasses

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.frontends.linen.linen_dense import AnalogDense, check_arguments, on_tiles
from jaxanalog._src.read.convolution import Window
from jaxanalog._src.read.tile_config import TileConfig


class AnalogDenseGeneral(nn.DenseGeneral):
    """`nn.DenseGeneral` on tiles. Each entry along a batch axis has tiles of its own.

    It takes Flax's arguments except the `dot_general` hooks, and the `tile` of `AnalogDense`.

    >>> import jax, jax.numpy as jnp, jaxanalog as ja
    >>> layer, x = ja.linen.AnalogDenseGeneral((2, 3)), jnp.ones((5, 4))
    >>> jax.eval_shape(layer.init_with_output, jax.random.key(0), x)[0].shape
    (5, 2, 3)
    """

    tile: TileConfig = dataclasses.field(default=TileConfig(), kw_only=True)

    def __post_init__(self) -> None:
        check_arguments(self, self.features)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Apply the layer."""
        return on_tiles(self, self.tile, (inputs,), {})


class AnalogEinsum(nn.Einsum):
    """`nn.Einsum` on tiles, whose rows are the summed axes.

    An axis that both operands and the result have, such as heads or experts, has tiles of its own
    for each entry. It takes Flax's arguments, and the `tile` of `AnalogDense`.

    >>> import jax, jax.numpy as jnp, jaxanalog as ja
    >>> layer, x = ja.linen.AnalogEinsum((2, 4, 3), "bhd,hdk->bhk"), jnp.ones((5, 2, 4))
    >>> jax.eval_shape(layer.init_with_output, jax.random.key(0), x)[0].shape
    (5, 2, 3)
    """

    tile: TileConfig = dataclasses.field(default=TileConfig(), kw_only=True)

    def __post_init__(self) -> None:
        check_arguments(self, self.shape)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike, einsum_str: str | None = None) -> Array:
        """Apply the layer."""
        return on_tiles(self, self.tile, (inputs, einsum_str), {})


class AnalogConv(nn.Conv):
    """`nn.Conv` on tiles. Each patch is one read, and each feature group has tiles of its own.

    It takes Flax's arguments except the `conv_general_dilated` hooks, and `AnalogDense`'s `tile`.

    >>> import jax, jax.numpy as jnp, jaxanalog as ja
    >>> layer, x = ja.linen.AnalogConv(4, (3, 3)), jnp.ones((1, 8, 8, 2))
    >>> jax.eval_shape(layer.init_with_output, jax.random.key(0), x)[0].shape
    (1, 8, 8, 4)
    """

    tile: TileConfig = dataclasses.field(default=TileConfig(), kw_only=True)

    def __post_init__(self) -> None:
        check_arguments(self, [self.features])
        Window.of(vars(self))
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Apply the layer to `[..., *size, features]`."""
        return on_tiles(self, self.tile, (inputs,), {})


class AnalogConvTranspose(nn.ConvTranspose):
    """`nn.ConvTranspose` on tiles. It takes Flax's arguments, and the `tile` of `AnalogDense`.

    The input is spread out with zeros, and each output position is one read of a patch of that.

    >>> import jax, jax.numpy as jnp, jaxanalog as ja
    >>> layer, x = ja.linen.AnalogConvTranspose(4, (3, 3), (2, 2)), jnp.ones((1, 8, 8, 2))
    >>> jax.eval_shape(layer.init_with_output, jax.random.key(0), x)[0].shape
    (1, 16, 16, 4)
    """

    tile: TileConfig = dataclasses.field(default=TileConfig(), kw_only=True)

    def __post_init__(self) -> None:
        check_arguments(self, [self.features])
        Window.transposed(vars(self))
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Apply the layer to `[..., *size, features]`."""
        return on_tiles(self, self.tile, (inputs,), {})


LAYERS = (AnalogDense, AnalogDenseGeneral, AnalogEinsum, AnalogConv, AnalogConvTranspose)

"""Linen layers whose products run on tiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.frontends.linen.layer_kinds import refuse_hooks
from jaxanalog._src.frontends.linen.linen_base import on_tiles
from jaxanalog._src.read.crossbar.tile_config import TileConfig, check_tile
from jaxanalog._src.read.layers.window import Window


def _tile() -> Any:
    return dataclasses.field(default=TileConfig(), kw_only=True)


def _check_arguments(layer: Any, sizes: Any) -> None:
    check_tile("tile", layer.tile)
    for size in sizes if isinstance(sizes, Sequence) else [sizes]:
        checks.integer("features", size, at_least=1)
    refuse_hooks(layer)


class AnalogDense(nn.Dense):
    """`nn.Dense` on tiles. It takes the same arguments, but for the `dot_general` hooks.

    The kernel is stored in a `ja.AnalogWeight`. A noisy tile needs the RNG stream "noise". Weight
    noise is on exactly when the stream "weight_noise" is given.

    Attributes:
        tile: The periphery and size of the tiles.

    >>> import jax, jax.numpy as jnp, jaxanalog as ja
    >>> layer, x = ja.linen.AnalogDense(10, tile=ja.presets.training_tile), jnp.ones((32, 784))
    >>> variables = layer.init(jax.random.key(0), x)
    >>> layer.apply(variables, x, rngs={"noise": jax.random.key(1)}).shape
    (32, 10)
    """

    tile: TileConfig = _tile()

    def __post_init__(self) -> None:
        _check_arguments(self, [self.features])
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Apply the layer to the last axis."""
        return on_tiles(self, self.tile, (inputs,), {})


class AnalogDenseGeneral(nn.DenseGeneral):
    """`nn.DenseGeneral` on tiles, as `AnalogDense`. Each batch entry has tiles of its own."""

    tile: TileConfig = _tile()

    def __post_init__(self) -> None:
        _check_arguments(self, self.features)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Apply the layer."""
        return on_tiles(self, self.tile, (inputs,), {})


class AnalogEinsum(nn.Einsum):
    """`nn.Einsum` on tiles, as `AnalogDense`.

    The summed axes are the rows. An axis that both operands and the result have, such as heads or
    experts, has tiles of its own for each entry.
    """

    tile: TileConfig = _tile()

    def __post_init__(self) -> None:
        _check_arguments(self, self.shape)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike, einsum_str: str | None = None) -> Array:
        """Apply the layer."""
        return on_tiles(self, self.tile, (inputs, einsum_str), {})


class AnalogConv(nn.Conv):
    """`nn.Conv` on tiles, as `AnalogDense`, without the `conv_general_dilated` hooks.

    Each patch is one read, and each feature group has tiles of its own.
    """

    tile: TileConfig = _tile()

    def __post_init__(self) -> None:
        _check_arguments(self, [self.features])
        Window.of(vars(self))
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Apply the layer to `[..., *size, features]`."""
        return on_tiles(self, self.tile, (inputs,), {})


class AnalogConvTranspose(nn.ConvTranspose):
    """`nn.ConvTranspose` on tiles, as `AnalogDense`.

    Each output position is one read, of a patch of the input after it is spread out with zeros.
    """

    tile: TileConfig = _tile()

    def __post_init__(self) -> None:
        _check_arguments(self, [self.features])
        Window.transposed(vars(self))
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Apply the layer to `[..., *size, features]`."""
        return on_tiles(self, self.tile, (inputs,), {})


LAYERS = (AnalogDense, AnalogDenseGeneral, AnalogEinsum, AnalogConv, AnalogConvTranspose)

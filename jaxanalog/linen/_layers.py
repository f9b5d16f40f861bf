"""Linen layers whose products run on tiles."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxanalog import _checks
from jaxanalog._crossbar.config import TileConfig, check_tile
from jaxanalog._layers.conv import Window, conv
from jaxanalog._layers.dense import check_features, dense
from jaxanalog.linen._on_tiles import operands


class AnalogDense(nn.Dense):
    """`nn.Dense` on tiles. It takes the same arguments, but for the `dot_general` hooks.

    The kernel is stored in a `ja.AnalogWeight`. A noisy tile needs the RNG stream "noise". Weight
    noise is on exactly when the stream "weight_noise" is given.

    Attributes:
        tile: The periphery and size of the tiles.

    >>> import jaxanalog as ja
    >>> layer, x = ja.linen.AnalogDense(10, tile=ja.presets.training_tile), jnp.ones((32, 784))
    >>> variables = layer.init(jax.random.key(0), x)
    >>> layer.apply(variables, x, rngs={"noise": jax.random.key(1)}).shape
    (32, 10)
    """

    tile: TileConfig = dataclasses.field(default=TileConfig(), kw_only=True)

    def __post_init__(self) -> None:
        _check_arguments(self, "dot_general")
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Apply the layer to the last axis."""
        shape = (_in_features(self, inputs, 0, 1), self.features)
        key, weights = operands(self, shape, 1, None)
        return dense(key, inputs, weights)


class AnalogConv(nn.Conv):
    """`nn.Conv` on tiles. It takes the same arguments, but for the `conv_general_dilated` hooks.

    Each patch is one read, and each feature group has tiles of its own. The kernel is stored in
    a `ja.AnalogWeight`. A noisy tile needs the RNG stream "noise".

    Attributes:
        tile: The periphery and size of the tiles.
    """

    tile: TileConfig = dataclasses.field(default=TileConfig(), kw_only=True)

    def __post_init__(self) -> None:
        _check_arguments(self, "conv_general_dilated")
        Window.of(vars(self))
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Apply the layer to `[..., *size, features]`."""
        window = Window.of(vars(self))
        in_features = _in_features(self, inputs, len(window.size), window.groups)
        shape = window.kernel_shape(in_features, self.features)
        key, weights = operands(self, shape, window.groups, self.mask)
        return conv(key, inputs, weights, window)


_Layer = AnalogDense | AnalogConv


def _check_arguments(layer: _Layer, hook: str) -> None:
    check_tile("tile", layer.tile)
    _checks.integer("features", layer.features, at_least=1)
    for name in (hook, f"{hook}_cls"):
        if getattr(layer, name) is not None:
            raise TypeError(
                f"{name} is given, but the tiles make this layer's product; leave it out"
            )


def _in_features(layer: _Layer, inputs: ArrayLike, spatial_axes: int, groups: int) -> int:
    """Return the inputs' features, which must be those of the kernel if there is one."""
    shape = jnp.shape(inputs)
    stored: Any = layer.get_variable("params", "kernel")
    if isinstance(stored, Mapping):
        raise ValueError(
            "kernel is a stored programming; load it with flax.serialization.from_state_dict, into"
            " variables that are programmed into the same memory"
        )
    known = None if stored is None else jax.tree.leaves(stored)[0].shape[-2] * groups
    check_features(shape, known, spatial_axes)
    return shape[-1]

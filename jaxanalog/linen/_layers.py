"""Linen layers whose products run on tiles."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import serialization
from jax import Array
from jax.typing import ArrayLike

from jaxanalog import _checks
from jaxanalog._layers.conv import Window, conv
from jaxanalog._layers.dense import Weights, check_features, dense
from jaxanalog.optim._state import PulsedState
from jaxanalog.tile._settings import TileConfig, check_tile, needs_key
from jaxanalog.traces._paths import content
from jaxanalog.traces._weight import AnalogWeight

_STREAM = "noise"

# The mark is not stored, so that analog and digital models read each other's files.
serialization.register_serialization_state(
    AnalogWeight,
    lambda weight: serialization.to_state_dict(weight.value),
    lambda weight, state: AnalogWeight(serialization.from_state_dict(weight.value, state)),
)


def _arrays(state: PulsedState) -> dict[str, Any]:
    return {name: value for name, value in vars(state).items() if name != "rule"}


serialization.register_serialization_state(
    PulsedState,
    lambda state: serialization.to_state_dict(_arrays(state)),
    lambda state, stored: PulsedState(
        **serialization.from_state_dict(_arrays(state), stored), rule=state.rule
    ),
)


class AnalogDense(nn.Dense):
    """`nn.Dense` on tiles. It takes the same arguments, but for the `dot_general` hooks.

    The kernel is stored in a `ja.AnalogWeight`. A noisy tile needs the RNG stream "noise".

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
        return dense(_key(self), inputs, _weights(self, shape, None))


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
        return conv(_key(self), inputs, _weights(self, shape, self.mask), window)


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
    shape, stored = jnp.shape(inputs), content(layer.get_variable("params", "kernel"))
    check_features(shape, None if stored is None else stored.shape[-2] * groups, spatial_axes)
    return shape[-1]


def _key(layer: _Layer) -> Array | None:
    if not needs_key(layer.tile):
        return None
    if layer.has_rng(_STREAM):
        return layer.make_rng(_STREAM)
    if layer.is_initializing():  # Only the shapes matter.
        return jax.random.key(0)
    raise ValueError(
        f"{'/'.join(layer.path) or type(layer).__name__} has a noisy tile, and no RNG stream"
        f" {_STREAM!r}; pass rngs={{{_STREAM!r}: key}} to apply, and name it in the split_rngs of"
        " nn.scan, nn.vmap or nn.RNN"
    )


def _weights(layer: _Layer, shape: tuple[int, ...], mask: Any) -> Weights:
    def param(name: str, init: Callable[..., Any], shape: tuple[int, ...], analog: bool) -> Array:
        marked = (lambda *args: AnalogWeight(init(*args))) if analog else init
        return content(layer.param(name, marked, shape, layer.param_dtype))

    def promote_dtype(arrays: tuple, dtype: Any) -> Any:
        return layer.promote_dtype(*arrays, dtype=dtype)

    kernel, bias = param("kernel", layer.kernel_init, shape, True), None
    if layer.use_bias:
        bias = param("bias", layer.bias_init, shape[-1:], layer.tile.analog_bias)
    return Weights(kernel, bias, layer.tile, layer.dtype, promote_dtype, layer.precision, mask)

"""NNX layers whose products run on tiles."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.frontends.nnx.nnx_base import OnTiles
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.read.layers.conv import conv
from jaxanalog._src.read.layers.dense import dense
from jaxanalog._src.read.layers.einsum import Equation, einsum
from jaxanalog._src.read.layers.geometry import Geometry
from jaxanalog._src.read.layers.window import Window

_ATTEND = Equation.of("...d,vd->...v", (0, 0))


def _check_sizes(in_features: Any, out_features: Any) -> None:
    for name, sizes in {"in_features": in_features, "out_features": out_features}.items():
        for size in sizes if isinstance(sizes, Sequence) else [sizes]:
            checks.integer(name, size, at_least=1)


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

    _HOOKS: ClassVar = {"dot_general": lax.dot_general}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        tile: TileConfig = TileConfig(),
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        _check_sizes([in_features], [out_features])
        self._refuse_hooks(kwargs)
        super().__init__(in_features, out_features, rngs=rngs, **kwargs)
        self._put_on_tiles(tile, rngs)

    @staticmethod
    def _measure(layer: Any) -> Geometry:
        return Geometry.dense(layer.in_features, layer.out_features, layer.bias is not None)

    def __call__(
        self, inputs: ArrayLike, out_sharding: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Apply the layer to the last axis. `rngs` replaces its own stream for this call."""
        weights = self._weights(rngs)
        return _placed(dense(inputs, weights), out_sharding)


class AnalogLinearGeneral(OnTiles, nnx.LinearGeneral):
    """`nnx.LinearGeneral` on tiles, as `AnalogLinear`. Each batch entry has tiles of its own."""

    _HOOKS: ClassVar = {"dot_general": lax.dot_general, "dot_general_cls": None}

    def __init__(
        self,
        in_features: int | Sequence[int],
        out_features: int | Sequence[int],
        *,
        tile: TileConfig = TileConfig(),
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        _check_sizes(in_features, out_features)
        self._refuse_hooks(kwargs)
        super().__init__(in_features, out_features, rngs=rngs, **kwargs)
        self._put_on_tiles(tile, rngs)

    @staticmethod
    def _measure(layer: Any) -> Geometry:
        batch = tuple(layer.batch_axis.values())
        rank, outputs = len(batch) + len(layer.in_features), len(layer.out_features)
        equation = Equation.general(rank, range(len(batch), rank), range(len(batch)), outputs)
        shape = (*batch, *layer.in_features, *layer.out_features)
        return Geometry.einsum(equation, shape, layer.bias is not None)

    def __call__(
        self, inputs: ArrayLike, out_sharding: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Apply the layer. `rngs` replaces its own stream for this call."""
        axes = self.axis, tuple(self.batch_axis)
        equation = Equation.general(jnp.ndim(inputs), *axes, len(self.out_features))
        weights = self._weights(rngs)
        return _placed(einsum(inputs, weights, equation), out_sharding)


class AnalogEinsum(OnTiles, nnx.Einsum):
    """`nnx.Einsum` on tiles, as `AnalogLinear`, without `einsum_op`.

    The summed axes are the rows. An axis that both operands and the result have, such as heads or
    experts, has tiles of its own for each entry.
    """

    _HOOKS: ClassVar = {"einsum_op": jnp.einsum}

    def __init__(
        self,
        einsum_str: str,
        kernel_shape: Sequence[int],
        bias_shape: Sequence[int] | None = None,
        *,
        tile: TileConfig = TileConfig(),
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        self._refuse_hooks(kwargs)
        super().__init__(einsum_str, kernel_shape, bias_shape, rngs=rngs, **kwargs)
        self._put_on_tiles(tile, rngs)

    @staticmethod
    def _measure(layer: Any, einsum_str: str | None = None) -> Geometry:
        equation = Equation.of(einsum_str or layer.einsum_str, layer.kernel_shape)
        geometry = Geometry.einsum(equation, layer.kernel_shape, False)
        return geometry._replace(bias_shape=None if layer.bias is None else tuple(layer.bias_shape))

    def __call__(
        self,
        inputs: ArrayLike,
        einsum_str: str | None = None,
        out_sharding: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> Array:
        """Apply the layer. Another `einsum_str` must give the kernel's axes the same roles."""
        if einsum_str and self._measure(self, einsum_str) != self._geometry:
            raise ValueError(
                f"einsum_str is {einsum_str!r}, but the kernel lies on its tiles for"
                f" {self.einsum_str!r}; sum over the same axes, or use a layer for each"
            )
        equation = Equation.of(einsum_str or self.einsum_str, self.kernel_shape)
        weights = self._weights(rngs)
        return _placed(einsum(inputs, weights, equation), out_sharding)


class AnalogConv(OnTiles, nnx.Conv):
    """`nnx.Conv` on tiles, as `AnalogLinear`, without `conv_general_dilated`.

    Each patch is one read, and each feature group has tiles of its own.
    """

    _HOOKS: ClassVar = {"conv_general_dilated": lax.conv_general_dilated}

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
        _check_sizes([in_features], [out_features])
        self._refuse_hooks(kwargs)
        geometry = {"kernel_size": kernel_size, "strides": strides, **kwargs}
        Window.of(geometry).kernel_shape(in_features, out_features)
        super().__init__(in_features, out_features, kernel_size, strides, rngs=rngs, **kwargs)
        self._put_on_tiles(tile, rngs)

    @staticmethod
    def _measure(layer: Any) -> Geometry:
        sizes = layer.in_features, layer.out_features
        return Geometry.conv(Window.of(vars(layer)), *sizes, layer.bias is not None)

    def __call__(
        self, inputs: ArrayLike, out_sharding: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Apply the layer to `[..., *size, features]`. `rngs` replaces its stream for this call."""
        weights = self._weights(rngs)
        return _placed(conv(inputs, weights, Window.of(vars(self))), out_sharding)


class AnalogConvTranspose(OnTiles, nnx.ConvTranspose):
    """`nnx.ConvTranspose` on tiles, as `AnalogLinear`.

    Each output position is one read, of a patch of the input after it is spread out with zeros.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        tile: TileConfig = TileConfig(),
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        _check_sizes([in_features], [out_features])
        super().__init__(in_features, out_features, kernel_size, strides, rngs=rngs, **kwargs)
        self._put_on_tiles(tile, rngs)

    @staticmethod
    def _measure(layer: Any) -> Geometry:
        sizes = layer.in_features, layer.out_features
        return Geometry.conv(Window.transposed(vars(layer)), *sizes, layer.bias is not None)

    def __call__(self, inputs: ArrayLike, *, rngs: nnx.Rngs | None = None) -> Array:
        """Apply the layer to `[..., *size, features]`. `rngs` replaces its stream for this call."""
        weights = self._weights(rngs)
        return conv(inputs, weights, Window.transposed(vars(self)))


class AnalogEmbed(OnTiles, nnx.Embed):
    """`nnx.Embed` as a tied head: `attend` runs on tiles, and the lookup stays digital."""

    _KERNEL = "embedding"

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        tile: TileConfig = TileConfig(),
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_embeddings, features, rngs=rngs, **kwargs)
        self._put_on_tiles(tile, rngs)

    @staticmethod
    def _measure(layer: Any) -> Geometry:
        return Geometry.einsum(_ATTEND, (layer.num_embeddings, layer.features), False)

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        """Look up rows. They have their output scales, and so stay tied to the head's."""
        rows = super().__call__(inputs, *args, **kwargs)
        scale = self._crossbar().output_factors if "out_scale" in vars(self) else None
        return rows if scale is None else (rows * scale[inputs][..., None]).astype(rows.dtype)

    def attend(
        self, query: ArrayLike, out_sharding: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Return the product with each embedding. `rngs` replaces its stream for this call."""
        weights = self._weights(rngs)
        return _placed(einsum(query, weights, _ATTEND), out_sharding)


TWINS: dict[type, type[OnTiles]] = {
    nnx.Linear: AnalogLinear,
    nnx.LinearGeneral: AnalogLinearGeneral,
    nnx.Einsum: AnalogEinsum,
    nnx.Conv: AnalogConv,
    nnx.ConvTranspose: AnalogConvTranspose,
    nnx.Embed: AnalogEmbed,
}


def twin_of(module: Any) -> type | None:
    """Return the Flax layer that a module is, if that has an analog twin."""
    return next((twin for twin in TWINS if isinstance(module, twin)), None)

"""The analog NNX layers other than `AnalogLinear`, and the table of all layers' Flax twins."""

import contextlib
from collections.abc import Sequence
from typing import ClassVar, cast

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.nnx.nnx_linear import (
    AnalogLayer,
    AnalogLinear,
    OutSharding,
    check_sizes,
    is_on_tiles,
    resharded,
)
from jaxanalog._src.frontends.nnx.variables import Param
from jaxanalog._src.read.convolution import Window, conv
from jaxanalog._src.read.einsum import Equation, einsum
from jaxanalog._src.read.geometry import Geometry
from jaxanalog._src.read.tile_config import TileConfig

_ATTEND = Equation.of("...d,vd->...v", (0, 0))


class AnalogLinearGeneral(AnalogLayer, nnx.LinearGeneral):
    """`nnx.LinearGeneral` on tiles. Each entry along a batch axis has tiles of its own.

    It takes Flax's arguments except the `dot_general` hooks, and the `tile` of `AnalogLinear`.

    >>> import jaxanalog as ja
    >>> layer = ja.nnx.AnalogLinearGeneral(4, (2, 3), rngs=nnx.Rngs(0))
    >>> nnx.eval_shape(lambda layer: layer(jnp.ones((5, 4))), layer).shape
    (5, 2, 3)
    """

    _HOOKS: ClassVar = {"dot_general": lax.dot_general, "dot_general_cls": None}

    def __init__(
        self,
        in_features: int | Sequence[int],
        out_features: int | Sequence[int],
        *,
        tile: TileConfig = TileConfig(),
        rngs: nnx.Rngs,
        **kwargs: object,
    ) -> None:
        check_sizes(in_features, out_features)
        self._refuse_hooks(kwargs)
        super().__init__(in_features, out_features, rngs=rngs, **kwargs)  # type: ignore[arg-type]
        self._init_tiles(tile, rngs)

    def _measure(self) -> Geometry:
        batch = tuple(self.batch_axis.values())
        rank, outputs = len(batch) + len(self.in_features), len(self.out_features)
        equation = Equation.general(rank, range(len(batch), rank), range(len(batch)), outputs)
        shape = (*batch, *self.in_features, *self.out_features)
        return Geometry.einsum(equation, shape, self.bias is not None)

    def __call__(
        self, inputs: ArrayLike, out_sharding: OutSharding = None, *, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Apply the layer. `rngs` replaces its stream for this call."""
        axes = self.axis, tuple(self.batch_axis)
        equation = Equation.general(jnp.ndim(inputs), *axes, len(self.out_features))
        return resharded(einsum(inputs, self._weights(rngs), equation), out_sharding)


class AnalogEinsum(AnalogLayer, nnx.Einsum):
    """`nnx.Einsum` on tiles, whose rows are the summed axes.

    An axis that both operands and the result have, such as heads or experts, has tiles of its own
    for each entry. It takes Flax's arguments except `einsum_op`, and the `tile` of `AnalogLinear`.

    >>> import jaxanalog as ja
    >>> layer = ja.nnx.AnalogEinsum("bhd,hdk->bhk", (2, 4, 3), rngs=nnx.Rngs(0))
    >>> len(ja.models.tiles(layer))
    2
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
        **kwargs: object,
    ) -> None:
        self._refuse_hooks(kwargs)
        super().__init__(einsum_str, kernel_shape, bias_shape, rngs=rngs, **kwargs)  # type: ignore[arg-type]
        self._init_tiles(tile, rngs)

    def _measure(self, einsum_str: str | None = None) -> Geometry:
        equation = Equation.of(einsum_str or self.einsum_str, self.kernel_shape)
        geometry = Geometry.einsum(equation, self.kernel_shape, False)
        has_bias = self.bias is not None
        return geometry._replace(bias_shape=tuple(self.bias_shape or ()) if has_bias else None)

    def __call__(
        self,
        inputs: ArrayLike,
        einsum_str: str | None = None,
        out_sharding: OutSharding = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> Array:
        """Apply the layer. Another `einsum_str` must give the kernel's axes the same roles."""
        if einsum_str and self._measure(einsum_str) != self._geometry:
            raise ValueError(
                f"einsum_str is {einsum_str!r}, but the kernel lies on its tiles for"
                f" {self.einsum_str!r}; sum over the same axes, or use a layer for each"
            )
        equation = Equation.of(einsum_str or self.einsum_str, self.kernel_shape)
        return resharded(einsum(inputs, self._weights(rngs), equation), out_sharding)


class AnalogConv(AnalogLayer, nnx.Conv):
    """`nnx.Conv` on tiles. Each patch is one read, and each feature group has tiles of its own.

    It takes Flax's arguments except `conv_general_dilated`, and the `tile` of `AnalogLinear`.

    >>> import jaxanalog as ja
    >>> layer = ja.nnx.AnalogConv(2, 4, (3, 3), rngs=nnx.Rngs(0))
    >>> ja.models.tiles(layer)["tile_0_0"].weights.shape
    (18, 4)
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
        **kwargs: object,
    ) -> None:
        check_sizes([in_features], [out_features])
        self._refuse_hooks(kwargs)
        geometry = {"kernel_size": kernel_size, "strides": strides, **kwargs}
        Window.of(geometry).kernel_shape(in_features, out_features)
        super().__init__(in_features, out_features, kernel_size, strides, rngs=rngs, **kwargs)  # type: ignore[arg-type]
        self._init_tiles(tile, rngs)

    def _measure(self) -> Geometry:
        sizes = self.in_features, self.out_features
        return Geometry.conv(Window.of(vars(self)), *sizes, self.bias is not None)

    def __call__(
        self, inputs: ArrayLike, out_sharding: OutSharding = None, *, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Apply the layer to `[..., *size, features]`. `rngs` replaces its stream for this call."""
        return resharded(conv(inputs, self._weights(rngs), Window.of(vars(self))), out_sharding)


class AnalogConvTranspose(AnalogLayer, nnx.ConvTranspose):
    """`nnx.ConvTranspose` on tiles. It takes Flax's arguments, and the `tile` of `AnalogLinear`.

    The input is spread out with zeros, and each output position is one read of a patch of that.

    >>> import jaxanalog as ja
    >>> layer = ja.nnx.AnalogConvTranspose(2, 4, (3, 3), strides=(2, 2), rngs=nnx.Rngs(0))
    >>> ja.models.tiles(layer)["tile_0_0"].weights.shape
    (18, 4)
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
        **kwargs: object,
    ) -> None:
        check_sizes([in_features], [out_features])
        super().__init__(in_features, out_features, kernel_size, strides, rngs=rngs, **kwargs)  # type: ignore[arg-type]
        self._init_tiles(tile, rngs)

    def _measure(self) -> Geometry:
        sizes = self.in_features, self.out_features
        return Geometry.conv(Window.transposed(vars(self)), *sizes, self.bias is not None)

    def __call__(self, inputs: ArrayLike, *, rngs: nnx.Rngs | None = None) -> Array:
        """Apply the layer to `[..., *size, features]`. `rngs` replaces its stream for this call."""
        return conv(inputs, self._weights(rngs), Window.transposed(vars(self)))


class AnalogEmbed(AnalogLayer, nnx.Embed):
    """`nnx.Embed` as a tied head: `attend` runs on tiles, and the lookup stays digital.

    It takes Flax's arguments, and the `tile` of `AnalogLinear`.

    >>> import jaxanalog as ja
    >>> layer = ja.nnx.AnalogEmbed(10, 4, rngs=nnx.Rngs(0))
    >>> ja.models.tiles(layer)["tile_0_0"].weights.shape
    (4, 10)
    """

    _KERNEL = "embedding"

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        tile: TileConfig = TileConfig(),
        rngs: nnx.Rngs,
        **kwargs: object,
    ) -> None:
        super().__init__(num_embeddings, features, rngs=rngs, **kwargs)  # type: ignore[arg-type]
        self._init_tiles(tile, rngs)

    def _measure(self) -> Geometry:
        return Geometry.einsum(_ATTEND, (self.num_embeddings, self.features), False)

    def __call__(self, inputs: Array, *args: OutSharding, **kwargs: OutSharding) -> Array:
        """Look up embeddings, with what the head has learned, so that they stay tied to it."""
        rows = super().__call__(inputs, *args, **kwargs)
        if self.tile.learned_clip or self.tile.adapter_rank:
            return jnp.take(self._crossbar().folded()[0], inputs, 0).astype(rows.dtype)
        scale = self._crossbar().output_factors if "out_scale" in vars(self) else None
        return rows if scale is None else (rows * scale[inputs][..., None]).astype(rows.dtype)

    def attend(
        self, query: ArrayLike, out_sharding: OutSharding = None, *, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Return the product with each embedding. `rngs` replaces its stream for this call."""
        return resharded(einsum(query, self._weights(rngs), _ATTEND), out_sharding)


class AnalogRNN(nnx.RNN):
    """`nnx.RNN` around a cell that has analog layers. It takes the arguments of `nnx.RNN`.

    Each layer keeps one draw of weight noise over the sequence. Read noise is new at each step.

    >>> import jaxanalog as ja
    >>> cell = ja.nnx.convert(nnx.SimpleCell(4, 3, rngs=nnx.Rngs(0)), ja.TileConfig())
    >>> list(ja.models.layers(ja.nnx.AnalogRNN(cell)))
    ['cell/dense_h', 'cell/dense_i']
    """

    def __call__(self, inputs: Array, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Run the cell over a sequence."""
        with contextlib.ExitStack() as stack:
            for layer in filter(is_on_tiles, (node for _, node in nnx.iter_graph(self.cell))):
                stack.enter_context(layer._in_sequence(jnp.asarray(inputs)))
            return super().__call__(inputs, *args, **kwargs)


TWINS: dict[type, type[AnalogLayer]] = {
    nnx.Linear: AnalogLinear,
    nnx.LinearGeneral: AnalogLinearGeneral,
    nnx.Einsum: AnalogEinsum,
    nnx.Conv: AnalogConv,
    nnx.ConvTranspose: AnalogConvTranspose,
    nnx.Embed: AnalogEmbed,
}
"""The analog class of each Flax layer that has one. The Flax layer is that class's twin."""


def twin_of(module: object) -> type | None:
    """Return the Flax layer in `TWINS` of which a module is an instance, or None."""
    return next((twin for twin in TWINS if isinstance(module, twin)), None)


def kernel_of(layer: nnx.Module, twin: type) -> Param:
    """Return the kernel of an instance of `twin`, whether that is analog or digital."""
    kernel: Param = getattr(layer, TWINS[twin]._KERNEL)
    return kernel


def geometry_of(layer: nnx.Module, twin: type) -> Geometry:
    """Return the geometry of an instance of `twin`, whether that is analog or digital."""
    return TWINS[twin]._measure(cast(AnalogLayer, layer))

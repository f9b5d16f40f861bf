"""What a layer's kind and arguments say about its kernel, whichever tiles it gets."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxanalog._src.base.layout import Axes
from jaxanalog._src.read.convolution import Window
from jaxanalog._src.read.crossbar import Placement
from jaxanalog._src.read.einsum import Equation
from jaxanalog._src.read.tile_config import TileConfig, check_tile


class Geometry(NamedTuple):
    """The shapes of one layer's kernel and bias, without the axes of any stack.

    Attributes:
        shape: The kernel's shape.
        bias_shape: The bias's shape, or None if there is no bias.
        groups: The number of feature groups.
        axes: Which of the kernel's axes are rows and columns, or None for the usual ones.
        has_bias_in_order: Whether the bias runs through the columns in their order.
        window: Where a convolution takes its patches.
    """

    shape: tuple[int, ...]
    bias_shape: tuple[int, ...] | None
    groups: int = 1
    axes: Axes | None = None
    has_bias_in_order: bool = True
    window: Window | None = None

    @classmethod
    def dense(cls, n_in: int, n_out: int, use_bias: bool) -> "Geometry":
        """Return the geometry of a dense layer."""
        return cls((n_in, n_out), (n_out,) if use_bias else None)

    @classmethod
    def conv(cls, window: Window, n_in: int, n_out: int, use_bias: bool) -> "Geometry":
        """Return the geometry of a convolution."""
        shape, bias = window.kernel_shape(n_in, n_out), (n_out,) if use_bias else None
        return cls(shape, bias, window.groups, window.axes, window=window)

    @classmethod
    def einsum(cls, equation: Equation, shape: Sequence[int], use_bias: bool) -> "Geometry":
        """Return the geometry of an einsum, or of a general dense layer."""
        bias = equation.bias_shape(shape) if use_bias else None
        return cls(
            tuple(shape), bias, equation.groups(shape), equation.axes, equation.has_bias_in_order
        )

    def on(self, tile: TileConfig) -> Placement:
        """Return the kernel's placement on such tiles."""
        has_bias = check_tile("tile", tile).analog_bias and self.bias_shape is not None
        if has_bias and not self.has_bias_in_order:
            raise ValueError(
                "analog_bias is True, but the outputs of einsum_str have a new axis before one that"
                " the inputs share with the kernel; put the shared axes first, or set it to False"
            )
        axes = None if self.axes == Axes.usual(len(self.shape)) else self.axes
        bias_shape = self.bias_shape if has_bias and len(self.bias_shape or ()) != 1 else None
        return Placement(tile, self.shape, self.groups, has_bias, None, axes, bias_shape)

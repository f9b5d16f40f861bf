"""A convolution as a matrix product: each patch of the input is one row for the tiles.

A row runs through the kernel's axes in their stored order, positions first and channels last. A
transposed convolution is an ordinary one on an input that is spread out with zeros.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.layout import Axes
from jaxanalog._src.read.product import Weights, check_features

_DEEP = 8
"""From so many features on, patches are gathered, which is then faster than slicing."""
_PADDINGS = ("VALID", "SAME", "SAME_LOWER", "CIRCULAR", "REFLECT", "CAUSAL")
_Padding = str | Sequence[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Window:
    """Where a convolution takes its patches. Every tuple has an entry for each spatial axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: _Padding
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int
    is_transposed: bool = False
    is_flipped: bool = False

    @classmethod
    def of(cls, arguments: Mapping[str, object]) -> "Window":
        """Check and read the arguments that Flax's convolutions have in common."""
        size = arguments["kernel_size"]
        rank = len(size) if isinstance(size, Sequence) else 1

        def per_axis(name: str) -> tuple[int, ...]:
            value = arguments.get(name)
            values = (
                value if isinstance(value, Sequence) else [1 if value is None else value] * rank
            )
            if len(values) != rank:
                raise ValueError(f"{name} is {value}; give one number, or {rank}, like the kernel")
            return tuple(checks.integer(name, v, at_least=1) for v in values)

        return cls(
            per_axis("kernel_size"),
            per_axis("strides"),
            _padding(arguments.get("padding", "SAME"), rank),
            per_axis("input_dilation"),
            per_axis("kernel_dilation"),
            checks.integer(
                "feature_group_count", arguments.get("feature_group_count", 1), at_least=1
            ),
        )

    @property
    def extent(self) -> tuple[int, ...]:
        """The size of the dilated kernel."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.kernel_dilation, strict=True))

    def kernel_shape(self, in_features: int, out_features: int) -> tuple[int, ...]:
        """Return the shape of the kernel."""
        if in_features % self.groups or out_features % self.groups:
            raise ValueError(
                f"feature_group_count is {self.groups}; use a number that divides both the"
                f" {in_features} input features and the {out_features} output features"
            )
        features = (in_features // self.groups, out_features)
        return (*self.size, *(features[::-1] if self.is_flipped else features))

    @classmethod
    def transposed(cls, arguments: Mapping[str, object]) -> "Window":
        """Check and read the arguments of Flax's transposed convolutions."""
        shared = ("kernel_size", "strides", "padding", "kernel_dilation")
        window = cls.of({name: arguments[name] for name in shared if name in arguments})
        padding: _Padding = window.padding
        if isinstance(padding, str):
            checks.choice("padding", padding, options=("VALID", "SAME", "CIRCULAR"))
        if isinstance(padding, str) and padding != "CIRCULAR":
            sizes = zip(window.extent, window.strides, strict=True)
            padding = tuple(_spread_padding(padding, *pair) for pair in sizes)
        return dataclasses.replace(
            window,
            strides=(1,) * len(window.size),
            padding=padding,
            input_dilation=window.strides,
            is_transposed=True,
            is_flipped=bool(arguments.get("transpose_kernel")),
        )

    @property
    def axes(self) -> Axes | None:
        """The kernel's rows and columns, if they are not the usual ones."""
        rank = len(self.size)
        return Axes((*range(rank), rank + 1), (rank,)) if self.is_flipped else None

    def positions(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """Return the size of the output, for an input of this size."""
        image = jax.ShapeDtypeStruct((1, *size, self.groups), jnp.float32)
        return tuple(_patches.eval_shape(image, self).shape[1:-2])

    def __call__(self, images: Array) -> Array:
        """Return the patches `[rows, groups, n_in]` of images `[batch, *size, features]`."""
        return lax.collapse(_patches(images, self), 0, len(self.size) + 1)

    def to_reverse(self, images: Array) -> Array:
        """Return the rows as a call does, with a faster gradient and no forward-mode derivative."""
        return lax.collapse(_patches(images, self, True), 0, len(self.size) + 1)


def _spread_padding(name: str, extent: int, stride: int) -> tuple[int, int]:
    """Return the padding that gives `n * stride` outputs, or for "VALID" all there are."""
    if name == "VALID":
        return extent - 1, max(extent, stride) - 1
    low = min(extent - 1, (extent + stride - 1) // 2)
    return low, extent + stride - 2 - low


def _wrapped(x: Array, window: Window) -> Array:
    """Spread `x` over a ring, so that each output of a circular transposed convolution is one read.

    Flax centres the outputs of "VALID" on the ring, and rounds the other way for a flipped kernel.
    """
    for axis, (extent, stride) in enumerate(zip(window.extent, window.input_dilation, strict=True)):
        spread = [
            (0, stride - 1, stride - 1) if i == axis + 1 else (0, 0, 0) for i in range(x.ndim)
        ]
        x = lax.pad(x, jnp.zeros((), x.dtype), spread)
        ring = x.shape[axis + 1]
        shift = (-max(extent - stride, 0) % (2 * ring) + (not window.is_flipped)) // 2
        places = (np.arange(ring + extent - 1) - shift - extent + 1) % ring
        x = jnp.take(x, places, axis + 1, mode="clip")
    return x


def _padding(padding: object, rank: int) -> _Padding:
    """Check a layer's `padding`, and return it as a name or as a pair for each axis."""
    if isinstance(padding, str):
        if padding.upper() == "CAUSAL" and rank != 1:
            raise ValueError(f"padding is 'CAUSAL' on {rank} axes; use it on one, or give numbers")
        return checks.choice("padding", padding.upper(), options=_PADDINGS)
    axes = padding if isinstance(padding, Sequence) else [padding] * rank
    pairs = [tuple(p) if isinstance(p, Sequence) else (p, p) for p in axes]
    if len(pairs) != rank or any(
        len(p) != 2 or not all(isinstance(n, int) for n in p) for p in pairs
    ):
        raise ValueError(
            f"padding is {padding}; give a name, a number, or {rank} (low, high) pairs"
        )
    return tuple(pairs)


def _pad(x: Array, window: Window) -> Array:
    """Pad and dilate `[batch, *size, features]` as Flax and `lax.conv_general_dilated` do."""
    padding: _Padding = window.padding
    if window.is_transposed and padding == "CIRCULAR":
        return _wrapped(x, window)
    if isinstance(padding, str) and padding in ("CIRCULAR", "REFLECT", "CAUSAL"):
        pads = [
            (k - 1, 0) if padding == "CAUSAL" else ((k - 1) // 2, k // 2) for k in window.extent
        ]
        mode = {"CIRCULAR": "wrap", "REFLECT": "reflect", "CAUSAL": "constant"}[padding]
        x, padding = jnp.pad(x, [(0, 0), *pads, (0, 0)], mode), "VALID"
    if isinstance(padding, str):
        if set(window.input_dilation) - {1}:
            raise ValueError(
                f"padding is {window.padding!r} with input_dilation {window.input_dilation};"
                " give the padding as numbers"
            )
        padding = lax.padtype_to_pads(x.shape[1:-1], window.extent, window.strides, padding)
    spatial = [
        (low, high, d - 1) for (low, high), d in zip(padding, window.input_dilation, strict=True)
    ]
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _patches(x: Array, window: Window, is_to_reverse: bool = False) -> Array:
    """Return the images' patches, `[batch, *positions, groups, n_in]`."""
    shape, x = x.shape, _pad(x, window)
    if any(size < extent for size, extent in zip(x.shape[1:-1], window.extent, strict=True)):
        raise ValueError(
            f"inputs has size {shape[1:-1]}, smaller than the kernel's {window.extent};"
            " use larger inputs, or more padding"
        )
    is_deep = window.groups == 1 and x.shape[-1] >= _DEEP and x.size > 0
    return (
        (_folding if is_to_reverse else _gathered)(x.shape, window, x)
        if is_deep
        else _sliced(window, x)
    )


def _sliced(window: Window, x: Array) -> Array:
    """Cut a padded image into patches by slicing one axis at a time, the last first."""
    x = x.reshape(*x.shape[:-1], window.groups, x.shape[-1] // window.groups)
    for axis in reversed(range(len(window.size))):
        reach = x.shape[axis + 1] - window.extent[axis] + 1
        starts = range(0, window.extent[axis], window.kernel_dilation[axis])
        taps = [lax.slice_in_dim(x, s, s + reach, window.strides[axis], axis + 1) for s in starts]
        x = jnp.concatenate(taps[::-1] if window.is_flipped else taps, axis=-1)
    return x


def _gathered(shape: tuple[int, ...], window: Window, x: Array) -> Array:
    """Cut a padded image into patches by copying whole pixels."""
    pixels = jnp.arange(math.prod(shape[1:-1]), dtype=jnp.int32).reshape(1, *shape[1:-1], 1)
    index = _sliced(window, pixels)[0]
    # With an index for each image, XLA writes the patches in their order, and need not transpose.
    each = jnp.broadcast_to(index.reshape(1, -1, 1), (len(x), index.size, 1))
    taken = jnp.take_along_axis(lax.collapse(x, 1, x.ndim - 1), each, 1, mode="promise_in_bounds")
    return taken.reshape(len(x), *index.shape[:-1], index.shape[-1] * shape[-1])


def _fold(shape: tuple[int, ...], window: Window, _: None, d: Array) -> tuple[Array]:
    """Add up the taps in place. JAX's own gradient would scatter them, or pad a copy of each."""
    for axis, size in enumerate(window.size, 1):
        taps = jnp.split(d, size, -1)[:: -1 if window.is_flipped else 1]
        pads = [(0, 0, (window.strides[axis - 1] - 1) * (i == axis)) for i in range(d.ndim)]
        first, *rest = (lax.pad(tap, d.dtype.type(0), pads) for tap in taps)
        length = first.shape[axis]
        d = jnp.pad(first, [(0, (shape[axis] - length) * (i == axis)) for i in range(d.ndim)])
        for number, tap in enumerate(rest, 1):
            start = number * window.kernel_dilation[axis - 1]
            tap += lax.slice_in_dim(d, start, start + length, axis=axis)
            d = lax.dynamic_update_slice_in_dim(d, tap, start, axis)
    return (d.reshape(shape),)


_folding = jax.custom_vjp(_gathered, nondiff_argnums=(0, 1))
_folding.defvjp(lambda shape, window, x: (_gathered(shape, window, x), None), _fold)


def conv(inputs: ArrayLike, weights: Weights, window: Window) -> Array:
    """Apply a convolution to `[..., *size, features]`."""
    x, rank = jnp.asarray(inputs), len(window.size)
    features = weights.crossbar.kernel.shape[-1 if window.is_flipped else -2] * window.groups
    check_features(x.shape, features, rank)
    return _on_images(x, weights, window, window)


def local_conv(inputs: ArrayLike, weights: Weights, window: Window) -> Array:
    """Apply a convolution in which each position has its own weights, and so its own tiles."""
    return _on_images(jnp.asarray(inputs), weights, window, _ByPosition(window))


@dataclasses.dataclass(frozen=True)
class _ByPosition:
    """Makes an image one row, with a group for each patch, in which the channels come first."""

    window: Window

    def __call__(self, images: Array) -> Array:
        taps, positions = math.prod(self.window.size), self.window.positions(images.shape[1:-1])
        x = self.window(images).reshape(len(images), math.prod(positions), taps, images.shape[-1])
        return x.swapaxes(2, 3).reshape(*x.shape[:2], taps * images.shape[-1])


def _on_images(x: Array, weights: Weights, window: Window, unfold: Window | _ByPosition) -> Array:
    shape, rank = weights.crossbar.kernel.shape, len(window.size)
    if weights.mask is not None:
        mask = jnp.asarray(weights.mask)
        if mask.shape != shape:
            raise ValueError(f"mask has shape {mask.shape}; use the kernel's, {shape}")
        weights = weights._replace(mask=mask)
    count, positions = x.ndim - rank - 1, window.positions(x.shape[-rank - 1 : -1])
    images = meshes.merged(x, count, *[1] * (rank + 1))
    y = weights.apply(images, len(images), unfold)
    if isinstance(unfold, Window):
        return meshes.unmerged(y, x, count, *positions)
    return meshes.unmerged(y, x, count).reshape(*x.shape[:count], *positions, shape[-1])

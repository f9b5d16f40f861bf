"""A convolution as a matrix product: each patch of the input is one row for the tiles.

A row runs through the kernel's axes in their stored order, positions first and channels last.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog import _checks
from jaxanalog._layers.dense import Weights, check_features

_PADDINGS = ("VALID", "SAME", "SAME_LOWER", "CIRCULAR", "REFLECT", "CAUSAL")


@dataclasses.dataclass(frozen=True)
class Window:
    """Where a convolution takes its patches. Every tuple has an entry for each spatial axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | tuple[tuple[int, int], ...]
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Window":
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
            return tuple(_checks.integer(name, v, at_least=1) for v in values)

        return cls(
            per_axis("kernel_size"),
            per_axis("strides"),
            _padding(arguments.get("padding", "SAME"), rank),
            per_axis("input_dilation"),
            per_axis("kernel_dilation"),
            _checks.integer(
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
        return (*self.size, in_features // self.groups, out_features)


def _padding(padding: Any, rank: int) -> str | tuple[tuple[int, int], ...]:
    if isinstance(padding, str):
        if padding.upper() == "CAUSAL" and rank != 1:
            raise ValueError(f"padding is 'CAUSAL' on {rank} axes; use it on one, or give numbers")
        return _checks.choice("padding", padding.upper(), options=_PADDINGS)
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
    padding: Any = window.padding
    if padding in ("CIRCULAR", "REFLECT", "CAUSAL"):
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


@functools.partial(jax.jit, static_argnums=1)
def _patches(x: Array, window: Window) -> Array:
    """Return `[batch, *positions, groups, n_in]`, by slicing one axis at a time, the last first."""
    shape, x = x.shape, _pad(x, window)
    x = x.reshape(*x.shape[:-1], window.groups, x.shape[-1] // window.groups)
    for axis in reversed(range(len(window.size))):
        reach = x.shape[axis + 1] - window.extent[axis] + 1
        if reach < 1:
            raise ValueError(
                f"inputs has size {shape[1:-1]}, smaller than the kernel's {window.extent};"
                " use larger inputs, or more padding"
            )
        starts = range(0, window.extent[axis], window.kernel_dilation[axis])
        taps = [lax.slice_in_dim(x, s, s + reach, window.strides[axis], axis + 1) for s in starts]
        x = jnp.concatenate(taps, axis=-1)
    return x


def conv(key: Array | None, inputs: ArrayLike, weights: Weights, window: Window) -> Array:
    """Apply a convolution to `[..., *size, features]`."""
    x, kernel, rank = jnp.asarray(inputs), weights.crossbar.kernel, len(window.size)
    check_features(x.shape, kernel.shape[-2] * window.groups, rank)
    if weights.mask is not None:
        mask = jnp.asarray(weights.mask)
        if mask.shape != kernel.shape:
            raise ValueError(f"mask has shape {mask.shape}; use the kernel's, {kernel.shape}")
        weights = weights._replace(mask=mask)
    batch = x.shape[: -rank - 1]
    patches = _patches(x.reshape(math.prod(batch), *x.shape[-rank - 1 :]), window)
    y = weights.apply(key, lax.collapse(patches, 0, rank + 1), len(patches))
    return y.reshape(*batch, *patches.shape[1:-2], y.shape[-1])

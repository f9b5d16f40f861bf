"""Convolutions on tiles."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base.jax import meshes
from jaxanalog._src.read.layers.dense import Weights, check_features
from jaxanalog._src.read.layers.window import Window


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

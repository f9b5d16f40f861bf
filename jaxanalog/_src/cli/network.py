"""The digital networks that a config describes."""

import itertools

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.cli import user_code
from jaxanalog._src.cli.experiment import Model


def network(
    model: Model, shape: tuple[int, ...], classes: int, **options: PyTree
) -> nnx.Module | linen.Module:
    """Return a network for inputs of this shape. `options`, with `rngs`, go to every layer."""
    if model.factory is None:
        return (ResNet if model.resnet_depth else Network)(model, shape, classes, **options)
    offered = {"rngs": options["rngs"], "input_shape": shape, "classes": classes}
    module = user_code.call("model.factory", model.factory, **offered)
    if not isinstance(module, nnx.Module | linen.Module):
        raise TypeError(f"model.factory returns {checks.describe(module)}; return a Flax module")
    return module


def max_pool(x: Array) -> Array:
    """Return `nnx.max_pool` over 2x2, with a gradient that is many times as fast on a CPU.

    Of equal values, which converters often give, the first gets the gradient.
    """
    n, height, width, features = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2].reshape(
        n, height // 2, 2, width // 2, 2, features
    )
    for axis in (4, 2):
        first, second = jnp.unstack(x, axis=axis)
        x = jnp.where((first >= second) | jnp.isnan(first), first, second)
    return x


class Network(nnx.Module):
    """An MLP or a LeNet."""

    def __init__(
        self, model: Model, shape: tuple[int, ...], classes: int, **options: PyTree
    ) -> None:
        height, width, features = shape
        size = model.kernel_size
        self.activation = model.activation
        self.convs: nnx.List[nnx.Conv] = nnx.List()
        for channels in model.channels:
            height, width = (height - size + 1) // 2, (width - size + 1) // 2
            if min(height, width) < 1:
                raise ValueError(
                    f"model.channels is {list(model.channels)}, which leaves nothing of images of"
                    f" size {shape[:2]}; use fewer layers or a smaller model.kernel_size"
                )
            self.convs.append(
                nnx.Conv(features, channels, (size, size), padding="VALID", **options)
            )
            features = channels
        sizes = [height * width * features, *model.hidden, classes]
        self.denses = nnx.List(nnx.Linear(*pair, **options) for pair in itertools.pairwise(sizes))

    def __call__(self, images: Array) -> Array:
        """Return the logits."""
        activation, x = getattr(jax.nn, self.activation), images
        for conv in self.convs:
            x = max_pool(activation(conv(x)))
        x = x.reshape(len(x), -1)
        *hidden, last = self.denses
        for dense in hidden:
            x = activation(dense(x))
        return last(x)


class _Normed(nnx.Module):
    """A 3x3 convolution and its batch normalisation."""

    def __init__(self, n_in: int, n_out: int, stride: int, **options: PyTree) -> None:
        self.conv = nnx.Conv(n_in, n_out, (3, 3), stride, padding=1, use_bias=False, **options)
        self.norm = nnx.BatchNorm(n_out, momentum=0.9, rngs=options["rngs"])

    def __call__(self, x: Array) -> Array:
        normed: Array = self.norm(self.conv(x))
        return normed


class _Block(nnx.Module):
    """A residual block. One that doubles the channels halves the image, and pads its shortcut."""

    def __init__(self, n_in: int, n_out: int, **options: PyTree) -> None:
        self.stride = n_out // n_in
        self.first = _Normed(n_in, n_out, self.stride, **options)
        self.second = _Normed(n_out, n_out, 1, **options)

    def __call__(self, x: Array) -> Array:
        y, x = self.second(nnx.relu(self.first(x))), x[:, :: self.stride, :: self.stride]
        return nnx.relu(y + jnp.pad(x, [*[(0, 0)] * 3, (0, y.shape[-1] - x.shape[-1])]))


class ResNet(nnx.Module):
    """The network for CIFAR-10 of He et al., CVPR 2016: three stages of 16, 32 and 64 channels."""

    def __init__(
        self, model: Model, shape: tuple[int, ...], classes: int, **options: PyTree
    ) -> None:
        widths = [16, *(n for n in (16, 32, 64) for _ in range((model.resnet_depth or 0) // 6))]
        self.stem = _Normed(shape[-1], 16, 1, **options)
        self.blocks = nnx.List(_Block(*pair, **options) for pair in itertools.pairwise(widths))
        self.head = nnx.Linear(64, classes, **options)

    def __call__(self, images: Array) -> Array:
        """Return the logits."""
        x = nnx.relu(self.stem(images))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))

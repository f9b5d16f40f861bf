"""ATen's core operations for layers: products, convolutions, pooling and normalisation.

Each function has ATen's name and arguments. Weights reach their products unchanged, or by views
that `ja.convert` follows.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.frontends.torch.aten_arrays import Operation
from jaxanalog._src.read.attention import dot_product_attention

_EXACT = lax.Precision.HIGHEST
Sizes = Sequence[int]


def _each(values: Sizes | int, rank: int) -> list[int]:
    """Return a setting for each of so many axes. PyTorch lets one number stand for all."""
    return [int(value) for value in np.broadcast_to(values, rank)]


def _by_channel(a: Array, x: Array) -> Array:
    return a.reshape(1, -1, *[1] * (x.ndim - 2))


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())), _EXACT)
    return y if bias is None else y + bias


def _addmm(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    y = jnp.matmul(a, b, precision=_EXACT)
    y = y if alpha == 1 else alpha * y
    return y + (bias if beta == 1 else beta * bias) if beta else y


def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    rank, size = x.ndim - 2, weight.shape[2:]
    stride, padding, dilation, extra = (
        _each(a, rank) for a in (stride, padding, dilation, output_padding)
    )
    pads, spread = [(pad, pad) for pad in padding], [1] * rank
    if transposed:  # It is a convolution of the spread-out input with the mirrored kernel.
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(lax.collapse(by_group, 0, 2), tuple(range(2, x.ndim)))
        lows = [d * (k - 1) - pad for d, k, pad in zip(dilation, size, padding, strict=True)]
        pads = [(low, low + more) for low, more in zip(lows, extra, strict=True)]
        stride, spread = spread, stride
    y = lax.conv_general_dilated(
        x, weight, stride, pads, spread, dilation, feature_group_count=groups, precision=_EXACT
    )
    return y if bias is None else y + _by_channel(bias, y)


def _embedding(weight: Array, indices: Array, padding_idx: int = -1, *options: bool) -> Array:
    rows = weight.at[indices].get(mode="fill", wrap_negative_indices=False)
    if padding_idx < 0:
        return rows
    return jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)


def attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    is_cached: bool = False,
) -> Array:
    """PyTorch's `scaled_dot_product_attention`, whose arrays are `[..., heads, tokens, size]`."""
    if dropout_p:
        raise ValueError(
            f"module has attention with dropout_p={dropout_p} in evaluation; make it 0"
        )
    outer = jnp.broadcast_shapes(*(a.shape[:-3] for a in (query, key, value)))

    def four_axes(a: Array) -> Array:
        a = a.reshape((1,) * (3 - a.ndim) + a.shape)
        if len(outer) > 1:
            a = jnp.broadcast_to(a, outer + a.shape[-3:])
        return a.reshape(-1, *a.shape[-3:])

    q, k, v = (four_axes(a).swapaxes(1, 2) for a in (query, key, value))
    q, k, v = (jnp.broadcast_to(a, (math.prod(outer), *a.shape[1:])) for a in (q, k, v))
    mask = None if attn_mask is None else four_axes(attn_mask)
    bias, mask = (None, mask) if mask is None or mask.dtype == bool else (mask, None)
    y = dot_product_attention(
        q, k, v, bias, mask, scale=scale, is_causal=is_causal, is_cached=is_cached
    )
    return y.swapaxes(1, 2).reshape(*outer, *query.shape[-3:-1], value.shape[-1])


def _wide(x: Array) -> Array:
    """Return an array in at least single precision, in which PyTorch works out such layers."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _standardised(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    """Return the standardised array, its mean, and one over its standard deviation."""
    mean = _wide(x).mean(axes, keepdims=True)
    factor = lax.rsqrt(((x - mean) ** 2).mean(axes, keepdims=True) + eps)
    return (x - mean) * factor, mean, factor


@jax.jit
def _affine(y: Array, weight: Array | None, bias: Array | None) -> Array:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _channel_affine(y: Array, weight: Array | None, bias: Array | None) -> Array:
    scaled: Array = _affine(y, *(a if a is None else _by_channel(a, y) for a in (weight, bias)))
    return scaled


def _layer_norm(
    x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, ...]:
    y, *statistics = _standardised(x, tuple(range(-len(shape), 0)), eps)
    return _affine(y, weight, bias), *statistics


def _group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    n: int,
    c: int,
    size: int,
    groups: int,
    eps: float,
) -> tuple[Array, ...]:
    y, mean, factor = _standardised(x.reshape(n, groups, -1), (2,), eps)
    return _channel_affine(y.reshape(x.shape), weight, bias), mean[..., 0], factor[..., 0]


def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    var: Array,
    momentum: float,
    eps: float,
) -> tuple[Array]:
    y = (x - _by_channel(_wide(mean), x)) * _by_channel(lax.rsqrt(_wide(var) + eps), x)
    return (_channel_affine(y, weight, bias),)


def _batch_norm_without_statistics(
    x: Array, weight: Array | None, bias: Array | None, training: bool, momentum: float, eps: float
) -> tuple[Array]:
    return (_channel_affine(_standardised(x, (0, *range(2, x.ndim)), eps)[0], weight, bias),)


def _pooled(
    x: Array,
    is_max: bool,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Array:
    """Return the maximum or the sum of each window. All settings have an entry for each axis."""
    lead, pads = x.ndim - len(size), []
    for length, k, step, pad, d in zip(
        x.shape[lead:], size, stride, padding, dilation, strict=True
    ):
        over = (d * (k - 1) + 1 - length - 2 * pad) % step * ceil_mode
        last = length + 2 * pad + over - d * (k - 1) - 1  # A window must start before the padding.
        pads.append((pad, pad + over * (last < length + pad)))
    start, join = (-jnp.inf, lax.max) if is_max else (0.0, lax.add)
    window, steps, gaps = ((1,) * lead + tuple(a) for a in (size, stride, dilation))
    pooled: Array = lax.reduce_window(
        _wide(x), start, join, window, steps, [(0, 0)] * lead + pads, window_dilation=gaps
    )
    return pooled


def _max_pool(
    rank: int,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    ceil_mode: bool = False,
) -> tuple[Array]:
    settings = (_each(a, rank) for a in (size, stride or size, padding, dilation))
    return (_pooled(x, True, *settings, ceil_mode),)  # type: ignore[call-arg, arg-type]


def _average_pool(
    rank: int,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    size, stride, pads = (_each(a, rank) for a in (size, stride or size, padding))
    total = _pooled(x, False, size, stride, pads, [1] * rank, ceil_mode)
    count = np.ones(())
    for length, outputs, k, step, pad in zip(
        x.shape[-rank:], total.shape[-rank:], size, stride, pads, strict=True
    ):
        starts, edge = np.arange(outputs) * step - pad, pad * count_include_pad
        count = np.multiply.outer(
            count, np.minimum(starts + k, length + edge) - np.maximum(starts, -edge)
        )
    return total / (divisor_override or jnp.asarray(count, total.dtype))


def _adaptive_pool(reduce: Operation, x: Array, output_size: Sizes) -> Array:
    for axis, count in enumerate(output_size, x.ndim - len(output_size)):
        length = x.shape[axis]
        ends = ((i * length // count, -(-(i + 1) * length // count)) for i in range(count))
        x = jnp.stack([reduce(lax.slice_in_dim(x, *pair, axis=axis), axis) for pair in ends], axis)
    return x


def _resized(
    x: Array, size: Sizes | None, factors: Sequence[float] | None, corners: bool | None = None
) -> Array:
    """Resample the spatial axes: linearly, or if `corners` is None by the nearest entry."""
    for number, length in enumerate(x.shape[2:]):
        count = size[number] if size else int(length * (factors or ())[number])
        if count == length:
            continue
        step, places = 1 / factors[number] if factors else length / count, np.arange(count)
        if corners is None:
            x = jnp.take(x, np.minimum(np.int32(places * np.float32(step)), length - 1), number + 2)
            continue
        at = places * (length - 1) / max(count - 1, 1) if corners else (places + 0.5) * step - 0.5
        low, share = np.divmod(at.clip(0, length - 1), 1)
        below, above = (jnp.take(x, np.int32(low) + i, number + 2, mode="clip") for i in (0, 1))
        x = below + (above - below) * np.float32(share).reshape(-1, *[1] * (x.ndim - number - 3))
    return x


@functools.partial(jax.jit, static_argnames="approximate")
def _gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(_wide(x), approximate == "tanh")


LAYERS: dict[str, Operation] = {
    "linear": _linear,
    "addmm": _addmm,
    **dict.fromkeys(("mm", "bmm"), functools.partial(jnp.matmul, precision=_EXACT)),
    **dict.fromkeys(("mv", "dot"), functools.partial(jnp.matmul, precision=_EXACT)),
    "convolution": _convolution,
    "embedding": _embedding,
    "scaled_dot_product_attention": attention,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit": _batch_norm_without_statistics,
    **{f"max_pool{n}d_with_indices": functools.partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d": functools.partial(_average_pool, n) for n in (1, 2, 3)},
    **dict.fromkeys(
        ("adaptive_avg_pool1d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
        functools.partial(_adaptive_pool, jnp.mean),
    ),
    **{f"adaptive_max_pool{n}d": lambda x, size: (_adaptive_pool(jnp.max, x, size),) for n in "23"},
    **{f"upsample_nearest{n}d": _resized for n in "123"},
    **dict.fromkeys(
        ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
        lambda x, size, corners, factors: _resized(x, size, factors, corners),
    ),
    "gelu": _gelu,
    "_softmax": lambda x, dim, half_to_float: jax.nn.softmax(_wide(x), dim),
    "_log_softmax": lambda x, dim, half_to_float: jax.nn.log_softmax(_wide(x), dim),
}

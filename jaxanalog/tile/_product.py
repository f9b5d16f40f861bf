"""The differentiable analog product, which every layer goes through."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog import _random
from jaxanalog._layout import Layout
from jaxanalog._reads.periphery import read
from jaxanalog.tile._settings import TileConfig, layout_of, needs_key
from jaxanalog.traces._outer import outer
from jaxanalog.traces._rows import dense


def read_seeds(key: Array | None, tile: TileConfig) -> Array:
    """Return a seed for the forward pass and one for the backward pass."""
    if key is None and not needs_key(tile):
        return jnp.zeros((2, 2), jnp.uint32)
    return _random.seeds(key, 2)  # type: ignore[arg-type]


def working_dtype(*arrays: Array) -> jnp.dtype:
    """Return the type in which a read is simulated: float32, unless an operand is wider."""
    dtype = functools.reduce(jnp.promote_types, [a.dtype for a in arrays], jnp.dtype("float32"))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"a tile got {dtype} values; pass the real and imaginary parts apart")
    return dtype


def product(
    key: Array | None,
    x: Array,
    kernel: Array,
    tile: TileConfig,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    precision: lax.PrecisionLike = None,
) -> Array:
    """Return the analog product of rows and a kernel, with an analog backward pass.

    Args:
        key: The key for both passes. A tile without noise needs none.
        x: Inputs, `[rows, groups, n_in]`.
        kernel: Weights, whose last axis is the outputs of all groups and whose others are `n_in`.
        tile: The periphery and the size of the tiles.
        bias: An analog bias, `[n_out]`.
        mask: A factor on the kernel, of its shape.
        precision: That of the matrix products. None means the highest, never TF32.

    Returns:
        Outputs, `[rows, n_out]`, in the working type.
    """
    chex.assert_rank(x, 3)
    dtype = working_dtype(x, kernel)
    x, kernel, bias, mask = jax.tree.map(lambda a: jnp.asarray(a, dtype), (x, kernel, bias, mask))
    precision = lax.Precision.HIGHEST if precision is None else precision
    return _product(tile, precision, read_seeds(key, tile), x, kernel, bias, mask)


def _array(
    tile: TileConfig, groups: int, kernel: Array, bias: Array | None, mask: Array | None
) -> tuple[Array, Layout]:
    """Return the matrix that lies on the tiles, and how."""
    w = (kernel if mask is None else kernel * mask).reshape(-1, kernel.shape[-1])
    if bias is not None:
        w = jnp.concatenate([w, bias[None]])
    return w, layout_of(tile, w.shape, groups)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(
    tile: TileConfig,
    precision: lax.PrecisionLike,
    seeds: Array,
    x: Array,
    kernel: Array,
    bias: Array | None,
    mask: Array | None,
) -> Array:
    w, layout = _array(tile, x.shape[1], kernel, bias, mask)
    if bias is not None:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    y = read(seeds[0], x, w, io=tile.forward, layout=layout, transposed=False, precision=precision)
    return lax.collapse(y, 1)


def _forward(tile: TileConfig, precision: lax.PrecisionLike, *operands: Array) -> tuple:
    return _product(tile, precision, *operands), operands


def _backward(tile: TileConfig, precision: lax.PrecisionLike, operands: tuple, d: Array) -> tuple:
    seeds, x, kernel, bias, mask = operands
    w, layout = _array(tile, x.shape[1], kernel, bias, mask)
    errors = layout.by_group(d)
    d_x = read(
        seeds[1], errors, w, io=tile.backward, layout=layout, transposed=True, precision=precision
    )
    d_bias = d_mask = None
    if bias is not None:
        d_bias = outer(jnp.ones_like(x[..., :1]), d, None, layout.of_bias(), precision)
        d_x, layout = d_x[..., :-1], layout.without_bias(kernel.shape)
    layout = dataclasses.replace(layout, shape=kernel.shape)
    if mask is not None:
        d_mask = kernel * dense(x, d, None, layout, precision)
    return None, d_x, outer(x, d, mask, layout, precision), d_bias, d_mask


_product.defvjp(_forward, _backward)

"""What a layer does digitally around its tiles: input scales, learned clipping and an adapter."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.jax import name_scopes
from jaxanalog._src.read import passes
from jaxanalog._src.read.crossbar import Crossbar


def around(
    read: Callable[[Array, Crossbar], Array], x: Array, crossbar: Crossbar, mask: Array | None
) -> Array:
    """Return a layer's outputs for `x[rows, groups, n_in]`. `read` makes the tiles' product."""
    if mask is not None and (crossbar.adapter_up is not None or crossbar.weight_clip is not None):
        raise ValueError(
            "mask is given, which adapter_rank and learned_clip would ignore; leave one out"
        )
    tiles, inputs = without_adapter(crossbar), scaled(crossbar, x)
    if (shares := tiles.clip_shares) is None or tiles.programming is not None:
        y = read(inputs, tiles)
    else:
        tiles = replace(tiles.with_matrix(tiles.matrix), weight_clip=None)
        y = read(inputs, tiles)
        y = _with_error_in_proportion(y, _exact(inputs, tiles), shares)
    if crossbar.adapter_down is None or crossbar.adapter_up is None:
        return y
    hidden = jnp.einsum("rgi,gik->rgk", x, crossbar.adapter_down)
    return y + lax.collapse(jnp.einsum("rgk,gko->rgo", hidden, crossbar.adapter_up), 1)


def without_adapter(crossbar: Crossbar) -> Crossbar:
    """Return the part of a layer that is on tiles. Beside an adapter, that part is frozen."""
    if crossbar.adapter_up is None:
        return crossbar
    frozen = crossbar.kernel, crossbar.bias, crossbar.weight_clip
    kernel, bias, clip = lax.stop_gradient(frozen)
    return replace(
        crossbar, kernel=kernel, bias=bias, weight_clip=clip, adapter_down=None, adapter_up=None
    )


def scaled(crossbar: Crossbar, x: Array) -> Array:
    """Return `x[rows, groups, n_in]` divided by any input scales."""
    scale = crossbar.input_scale
    return x if scale is None else x / lax.stop_gradient(scale)[None]


def kernel_factors(crossbar: Crossbar) -> Array | None:
    """Return the input scale of each weight, in the kernel's shape, or None if there is none."""
    factors = crossbar.row_factors
    return None if factors is None else crossbar.placement.kernel_layout.from_matrix(factors)


@name_scopes.simulation
def _exact(x: Array, crossbar: Crossbar) -> Array:
    """Return the product without the errors that grow with a column's scale."""
    x, crossbar = lax.stop_gradient((x, replace(crossbar, observer=None)))
    placement, limit = crossbar.placement, passes.limits(crossbar)
    if limit is not None:
        edge = placement.kernel_layout.inputs.repeat(limit, -1)[None]
        x = jnp.clip(x, -edge, edge)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, placement.has_bias)), constant_values=1)
    y = lax.collapse(jnp.einsum("rgi,igo->rgo", x, placement.layout.by_group(crossbar.matrix)), 1)
    return y if crossbar.output_factors is None else y * crossbar.output_factors[None]


def _with_error_in_proportion(y: Array, exact: Array, shares: Array) -> Array:
    """Return `y`, with the derivative that its analog error has if it is in proportion to `shares`.

    The backward pass of the tiles sees only the clipped weights, and would never lower a clip.
    """
    still = lax.stop_gradient(shares)
    return y + ((shares - still) / still)[None] * lax.stop_gradient(y - exact)

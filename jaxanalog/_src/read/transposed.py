"""Reading a layer's tiles from their output side: `d @ w.T`.

That is the backward pass of a bare tile, and the second use of a weight that is tied to its own
transpose, as in an autoencoder.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.jax import meshes
from jaxanalog._src.read import digital_helpers, passes, programmed_layer, tracing_modes, wires
from jaxanalog._src.read.crossbar import Crossbar
from jaxanalog._src.read.io_config import IO
from jaxanalog._src.read.passes import Call, Seeds
from jaxanalog._src.read.product import (
    Caller,
    call_seeds,
    draws_weight_noise,
    outlined,
    prepared,
    seeds_for_errors,
)
from jaxanalog._src.traces.row_batches import Inputs, outer

_Read = Callable[[Call, Seeds, Crossbar, Array], Array]


def two_way(crossbar: Crossbar) -> Crossbar:
    """Return the crossbar with an ideal backward periphery replaced by the forward one."""
    tile, io = crossbar.placement.tile, crossbar.placement.tile.forward
    if tile.backward != IO() or io == IO():
        return crossbar
    if tile.slicing and tile.slicing.offset_column:
        raise ValueError("slicing.offset_column serves one direction alone; use pairs for both")
    if tile.adc_range or (tile.slicing and tile.slicing.adc_scales):
        raise ValueError(
            f"{'adc_range' if tile.adc_range else 'slicing.adc_scales'} sets the ADCs of one"
            " direction alone; to read the transpose, give the tile a backward=ja.IO(...) with a"
            " bound of its own"
        )
    if (tile.input_range or tile.weight_scaling or tile.out_scale) and not io.input_scaling:
        io = io.replace(input_scaling="abs_max")
    values = crossbar.overrides or {}
    mirrored = {k.replace("forward.", "backward."): v for k, v in values.items()}
    return replace(
        crossbar.with_tile(tile.replace(backward=io)), overrides=values | mirrored or None
    )


def _read(call: Call, seeds: Seeds, crossbar: Crossbar, d: Array) -> Array:
    seeds = seeds_for_errors(seeds, crossbar, d)
    z: Array = passes.backward(call, seeds, crossbar, None, d, None)
    return z


def backward(
    caller: Caller, d: Array, crossbar: Crossbar, samples: int, read: _Read = _read
) -> Array:
    """Return `[rows, groups, n_in]` for `d[rows, n_out]`, through the backward periphery."""
    down, up = crossbar.adapter_down, crossbar.adapter_up
    crossbar = digital_helpers.without_adapter(crossbar)
    is_noisy = draws_weight_noise(caller, crossbar)
    programmed_layer.check_current(caller.name, crossbar)
    seeds = call_seeds(caller, crossbar, d, is_noisy)
    if crossbar.weight_clip is not None and crossbar.programming is None:
        crossbar = replace(crossbar.with_matrix(crossbar.matrix), weight_clip=None)
    call, crossbar, d = prepared(crossbar, d, is_noisy, samples)
    rows = d if crossbar.output_factors is None else d * crossbar.output_factors[None]
    z = meshes.automatic(functools.partial(read, call), seeds, crossbar, rows)
    wires.check_solved(crossbar.tile_in_call.wires, False, z, rows, crossbar.kernel)
    z = digital_helpers.scaled(crossbar, z)
    if down is None or up is None:
        return z
    return z + jnp.einsum("rgo,gko,gik->rgi", crossbar.placement.layout.by_group(d), up, down)


def transposed_product(caller: Caller, x: Array, crossbar: Crossbar, samples: int) -> Array:
    """Return a network's `x[rows, n_out] @ w.T`, whose gradient has rows for pulses."""
    layout = crossbar.placement.kernel_layout
    shape = (len(x), layout.groups, layout.n_in)
    if tracing_modes.outlining.value:
        return outlined(jnp.broadcast_to(x[:, :1, None], shape))
    if observer := crossbar.observer:  # It counts the rows, and takes zeros for padding.
        observer.hook(observer.number, replace(crossbar, observer=None), None, jnp.zeros(shape))
    crossbar = crossbar.with_tile(crossbar.tile_in_call)
    errors = crossbar.placement.tile.backward

    def read(call: Call, seeds: Seeds, crossbar: Crossbar, x: Array) -> Array:
        rest = lax.stop_gradient(replace(crossbar, kernel=None))  # type: ignore[arg-type]
        return _transposed(call, errors, seeds, rest, x, crossbar.kernel)

    is_plain = tracing_modes.differentiating.value
    return backward(caller, x, two_way(crossbar), samples, _read if is_plain else read)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _transposed(
    call: Call, errors: IO, seeds: Seeds, rest: Crossbar, x: Array, kernel: Array
) -> Array:
    return _read(call, seeds, replace(rest, kernel=kernel), x)


def _transposed_forward(
    call: Call, errors: IO, seeds: Seeds, rest: Crossbar, x: Array, kernel: Array
) -> tuple[Array, tuple[Seeds, Crossbar, Array]]:
    crossbar = replace(rest, kernel=kernel)
    return _read(call, seeds, crossbar, x), (seeds, crossbar, x)


def _transposed_backward(
    call: Call, errors: IO, residuals: tuple[Seeds, Crossbar, Array], d: Array
) -> tuple[None, None, Array, Array]:
    """Send the errors forward through the tiles, with the converters that `errors` describes."""
    seeds, crossbar, x = residuals
    unranged = {"input_range": None, "adc_range": None}
    tile = crossbar.placement.tile.replace(forward=errors, block_clipped_errors=False, **unranged)
    for_errors = replace(crossbar.with_tile(tile), overrides=None, **unranged)  # type: ignore[arg-type]
    d_x = passes.forward(call, seeds, for_errors, None, d)[0]
    factors, layout = digital_helpers.kernel_factors(crossbar), crossbar.placement.kernel_layout
    return None, None, d_x, outer(Inputs(d), x, factors, layout, call.precision)


_transposed.defvjp(_transposed_forward, _transposed_backward)

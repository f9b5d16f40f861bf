"""The arrays that one read meets: with its draw of weight noise, its mask and its wires."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base.overrides import overridden
from jaxanalog._src.hardware.memories.custom import CustomMemory
from jaxanalog._src.read.converters.io_config import IO, dac
from jaxanalog._src.read.converters.line_reads import BACKWARD, FORWARD
from jaxanalog._src.read.converters.single_read import Wiring
from jaxanalog._src.read.crossbar import programmed_layer, slicing, wires
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.crossbar.weight_encoding import Span
from jaxanalog._src.read.crossbar.weight_noise import perturbed

_IDEAL = CustomMemory()


def mask_matrix(crossbar: Crossbar, mask: Array) -> Array:
    """Return a kernel's mask as a matrix, with ones for an analog bias."""
    bias = None if crossbar.bias is None else jnp.ones_like(crossbar.bias)
    return dataclasses.replace(crossbar, kernel=mask, bias=bias).matrix


def noisy(seed: Array, crossbar: Crossbar, w: Array) -> Array:
    """Return tiled weights with one draw of weight noise."""
    placement, noise = crossbar.placement, crossbar.tile.weight_noise
    assert noise is not None
    if noise.memory:
        memory = slicing.memory_of(placement.tile.slicing, noise.memory, placement.wide_layout)
        noise = overridden(noise, {"memory": memory})
    spares = noise.spare_bias and placement.has_bias
    return perturbed(seed, noise, w, placement.wide_layout, crossbar.is_scaled, spares)


def for_periphery(
    crossbar: Crossbar,
    mask: Array | None,
    w: Array,
    is_forward: bool,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
) -> tuple[Array, Wiring]:
    """Return the weights and the wiring as `read_tiles` takes them, from tiled weights."""
    tile, layout = crossbar.placement.tile, crossbar.placement.wide_layout
    sliced, worth = tile.slicing, None
    w, circuit = _wired(crossbar, _masked(crossbar, mask, w), is_forward)
    if sliced:  # Outputs come in digits.
        worth = slicing.by_tile(np.subtract(sliced.levels, 1), layout, 2 if is_forward else 1)
    w = w.transpose(FORWARD if is_forward else BACKWARD)
    if sliced and circuit is None and (tile.forward if is_forward else tile.backward) == IO():
        w, worth = slicing.in_digits(w, worth), None
    if is_forward:
        sides = layout.inputs, layout.outputs
        fixed = crossbar.periphery_seed("forward"), crossbar.adc_shares
    else:
        sides = layout.outputs, layout.inputs
        fixed = crossbar.periphery_seed("backward"), None
    is_gated = bool(is_forward and tile.wires and tile.wires.gated)
    return w, Wiring(*sides, precision, *fixed, worth, circuit, is_gated)


def _masked(crossbar: Crossbar, mask: Array | None, w: Array) -> Array:
    if mask is None:
        return w
    tile = crossbar.placement.tile
    if tile.wires:
        raise ValueError(
            "mask is given, but the wires couple all of a tile's devices; multiply the kernel by"
            " the mask and leave that out, or set wires=None"
        )
    factor = crossbar.placement.layout.to_tiles(mask_matrix(crossbar, mask))
    return slicing.masked(tile.slicing, w, factor) if tile.slicing else w * factor


def _wired(
    crossbar: Crossbar, w: Array, is_forward: bool
) -> tuple[Array, Callable[[Array], Array] | None]:
    """Return the weights behind linear wires, or else the function that solves for each input."""
    tile, layout = crossbar.tile, crossbar.placement.wide_layout
    if tile.wires is None or (crossbar.programming is not None and wires.is_linear(tile.wires)):
        return w, None
    if crossbar.programming is not None:
        memory, (span, _) = crossbar.memory, programmed_layer.span_of(crossbar)
        g = jax.vmap(layout.to_tiles)(crossbar.programming.conductances).astype(w.dtype)
    else:
        ideal = overridden(_IDEAL, {"g_max": tile.wires.g_max})
        memory = slicing.memory_of(tile.slicing, ideal, layout)
        span = Span.of(memory, w, layout, crossbar.is_scaled)
        g = span.targets(memory, w)
    if not wires.needs_each_input(tile.wires, is_forward):
        solved = wires.effective(tile.wires, g, layout)
        return w + (span.weights(memory, solved) - span.weights(memory, g)), None
    bound = dac(tile.forward if is_forward else tile.backward).bound
    facts = tile.wires, memory, span, g, layout, is_forward, bound
    return w, functools.partial(wires.deviation, *facts)

"""The forward and the backward pass of one layer, around the periphery of each of its tiles."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import prng
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.layout import Layout, Split
from jaxanalog._src.read import cost_events
from jaxanalog._src.read.converters.input_scaling import peaks, to_dac
from jaxanalog._src.read.converters.io_config import IO
from jaxanalog._src.read.converters.line_reads import FORWARD
from jaxanalog._src.read.converters.periphery import Reading, read_tiles, still_clipped
from jaxanalog._src.read.converters.single_read import Read
from jaxanalog._src.read.crossbar import effective_weights, input_ranges, programmed_layer, slicing
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.crossbar.tile_config import TileConfig


@dataclasses.dataclass(frozen=True)
class Call:
    """What is static about one call.

    Attributes:
        precision: That of the matrix products.
        draws: The draws of weight noise, which share the rows equally, or 0 for none.
        replicas: The number of replicas whose gradients are added up.
    """

    precision: lax.PrecisionLike = lax.Precision.HIGHEST
    draws: int = 0
    replicas: int = 1


class Seeds(NamedTuple):
    """The sources of one call's noise.

    Attributes:
        forward: The seed of the forward reads.
        backward: That of the backward reads, before it is forked for their errors.
        weights: That of the weight noise.
        is_training: Whether the weight noise acts, if that is known only as the call runs.
    """

    forward: Array
    backward: Array
    weights: Array
    is_training: Array | None = None


def _is_digital(call: Call, crossbar: Crossbar, io: IO) -> bool:
    tile = crossbar.placement.tile
    is_plain = not (call.draws or tile.input_range or tile.block_clipped_errors)
    is_plain &= not (tile.slicing or tile.wires)
    return tile.bypass or (io == IO() and is_plain and crossbar.programming is None)


def _digital(equation: str, call: Call, crossbar: Crossbar, mask: Array | None, a: Array) -> Array:
    layout, w = crossbar.placement.layout, crossbar.matrix
    w = w if mask is None else w * effective_weights.mask_matrix(crossbar, mask)
    return jnp.einsum(equation, a, layout.by_group(w), precision=call.precision)


def _on_tiles(a: Array, split: Split) -> Array:
    """Turn `[rows, groups, lines]` into `[groups, source tiles, 1, rows, lines]`."""
    return split.apply(a, 2).transpose(1, 2, 0, 3)[:, :, None]


def _summed(y: Array, split: Split) -> Array:
    """Add up the source tiles' outputs, into `[rows, groups, lines]`."""
    # On a CPU, XLA hands a reduction and its neighbours to a library that is slow on short axes.
    is_short = y.shape[1] <= 8 and meshes.mesh_of(y).size <= 1
    total = functools.reduce(jnp.add, jnp.unstack(y, axis=1)) if is_short else y.sum(1)
    return split.undo(total.transpose(2, 0, 1, 3), 2)


def limits(crossbar: Crossbar) -> Array | None:
    """Return the input ranges in force, `[groups, input tiles]`."""
    placement = crossbar.placement
    if not placement.tile.input_range or placement.tile.bypass:
        return None
    return input_ranges.in_force(crossbar.input_range, placement.layout, placement.has_bias)


def _input_lines(crossbar: Crossbar, x: Array) -> Array:
    x = jnp.pad(x, ((0, 0), (0, 0), (0, crossbar.placement.has_bias)), constant_values=1)
    return _on_tiles(x, crossbar.placement.layout.inputs)


def _inputs(crossbar: Crossbar, x: Array) -> tuple[Array, Array | int]:
    """Return the tiles' inputs, in units of their range, and that range."""
    x, limit = _input_lines(crossbar, x), limits(crossbar)
    if limit is None:
        return x, 1
    limit = limit[:, :, None, None, None].astype(x.dtype)
    return jnp.clip(x / limit, -1, 1), limit


def _through(
    is_forward: bool,
    seeds: Seeds,
    call: Call,
    crossbar: Crossbar,
    mask: Array | None,
    w: Array,
    rows: Array,
) -> Reading:
    """Read rows, each draw of weight noise on its share of them."""
    tile, seed = crossbar.tile, seeds.forward if is_forward else seeds.backward

    def one(seed: Array, draw: Array, rows: Array) -> Reading:
        new = effective_weights.noisy(draw, crossbar, w) if call.draws else w
        new = new if seeds.is_training is None else jnp.where(seeds.is_training, new, w)
        new, wiring = effective_weights.for_periphery(
            crossbar, mask, new, is_forward, call.precision
        )
        return read_tiles(seed, rows, new, tile.forward if is_forward else tile.backward, wiring)

    if call.draws <= 1:
        return one(seed, seeds.weights, rows)

    def sample(number: Array, rows: Array) -> Reading:
        return one(prng.fork(seed, number), prng.fork(seeds.weights, number), rows)

    rows = rows.reshape(*rows.shape[:3], call.draws, -1, rows.shape[4])
    readings = jax.vmap(sample, (0, 3), 3)(jnp.arange(call.draws), rows)
    return jax.tree.map(lambda a: lax.collapse(a, 3, 5), readings)


def _watches_clipping(tile: TileConfig) -> bool:
    return tile.block_clipped_errors or bool(tile.input_range and tile.input_range.min_unclipped)


def _at_bound(crossbar: Crossbar, reading: Reading) -> Array | None:
    io, shares = crossbar.tile.forward, crossbar.adc_shares
    if io.bit_serial == "digital" or crossbar.placement.tile.slicing:  # Outputs do not show it.
        return reading.clipped
    bound = 0.999 * io.adc_bound * (1 if io.out_gain is None else abs(io.out_gain))  # type: ignore[operator]
    return jnp.abs(reading.y) >= bound * (1 if shares is None else shares)


def _slice_unit(crossbar: Crossbar) -> Array:
    """Return the weight of a sliced one's unit, broadcasting against the tiles' outputs."""
    step, scale = crossbar.slice_step, crossbar.scale
    unit = step if scale is None else step * crossbar.placement.layout.spread(scale)
    return unit.transpose(FORWARD)


def _counted(crossbar: Crossbar, is_forward: bool, result: Array, repeats: Array | None) -> Array:
    """Return a pass's result, and report its events if the layer is being counted."""
    if (path := cost_events.path_of(crossbar.label)) is None or not len(result):
        return result
    tile, wide, rows = crossbar.placement.tile, crossbar.placement.wide_layout, len(result)
    layout = crossbar.placement.layout
    if tile.bypass:
        products = float(rows * layout.n_in * layout.n_out)
        return cost_events.reported(path, {"multiply_adds": products}, result)
    io, sides = (tile.forward, (wide.inputs, wide.outputs))
    if not is_forward:
        io, sides = tile.backward, sides[::-1]
    events = cost_events.of_reads(
        io, wide.groups, *sides, programmed_layer.devices_of(crossbar), rows, repeats
    )
    if io.input_scaling or (is_forward and tile.input_range):
        lines = layout.groups * layout.n_in if is_forward else layout.n_out
        events["digital_operations"] += float(rows * lines)
    return cost_events.reported(path, events, result)


@functools.partial(jax.jit, static_argnums=0)
@cost_events.simulation
def forward(
    call: Call, seeds: Seeds, crossbar: Crossbar, mask: Array | None, x: Array
) -> tuple[Array, Array | None]:
    """Return `[rows, n_out]` for `x[rows, groups, n_in]`, and if asked for which tiles' outputs
    are at their ADC's bound."""
    placement, wide = crossbar.placement, crossbar.placement.wide_layout
    if _is_digital(call, crossbar, placement.tile.forward) or not len(x):
        x = jnp.pad(x, ((0, 0), (0, 0), (0, placement.has_bias)), constant_values=1)
        y = lax.collapse(_digital("rgi,igo->rgo", call, crossbar, mask, x), 1)
        return _counted(crossbar, True, y, None), None
    (w, factor), (x, limit) = programmed_layer.weights_in_read(crossbar), _inputs(crossbar, x)
    reading = _through(True, seeds, call, crossbar, mask, w, x)
    clipped = _at_bound(crossbar, reading) if _watches_clipping(placement.tile) else None
    y = reading.y * (limit if factor is None else limit * wide.spread(factor).transpose(FORWARD))
    if placement.tile.slicing:
        y = slicing.summed(placement.tile.slicing, y) * _slice_unit(crossbar)
    y = lax.collapse(_summed(y, placement.layout.outputs), 1)
    return _counted(crossbar, True, y, reading.repeats), clipped


@functools.partial(jax.jit, static_argnums=0)
@cost_events.simulation
def backward(
    call: Call,
    seeds: Seeds,
    crossbar: Crossbar,
    mask: Array | None,
    d: Array,
    clipped: Array | None,
) -> Array:
    """Return `[rows, groups, n_in]` for `d[rows, n_out]`."""
    placement, layout, wide = (
        crossbar.placement,
        crossbar.placement.layout,
        crossbar.placement.wide_layout,
    )
    d, n_in, sliced = layout.by_group(d), layout.n_in - placement.has_bias, placement.tile.slicing
    if _is_digital(call, crossbar, placement.tile.backward) or not len(d):
        z = _digital("rgo,igo->rgi", call, crossbar, mask, d)[..., :n_in]
        return _counted(crossbar, False, z, None)
    (w, factor), d = programmed_layer.weights_in_read(crossbar), _on_tiles(d, layout.outputs)
    if sliced:
        scale = crossbar.scale
        d = d if scale is None else d * layout.spread(scale).transpose(FORWARD).swapaxes(1, 2)
        d = slicing.spread(sliced, d)
    if factor is not None:
        d *= wide.spread(factor).transpose(FORWARD).swapaxes(1, 2)
    if clipped is not None and placement.tile.block_clipped_errors:
        d = jnp.where(clipped.swapaxes(1, 2), 0, d)
    z, _, repeats = _through(False, seeds, call, crossbar, mask, w, d)
    if sliced:
        step = crossbar.slice_step.transpose(FORWARD)
        z = (slicing.weighed(sliced, z.swapaxes(1, 2)) * step).swapaxes(1, 2)
    return _counted(crossbar, False, _summed(z, layout.inputs)[..., :n_in], repeats)


def clipped_share(clipped: Array, layout: Layout) -> Array:
    """Return the share of outputs that `forward` found at the bound, `[groups, input tiles]`."""
    return clipped.mean((2, 3, 4), jnp.float32, where=layout.outputs.used[None, None, :, None])


def clipping(seed: Array, crossbar: Crossbar, mask: Array | None, x: Array) -> tuple[Array, Array]:
    """Return each row's share of inputs that clip, and of outputs that still do when kept."""
    layout, io = crossbar.placement.wide_layout, crossbar.tile.forward
    w, wiring = effective_weights.for_periphery(
        crossbar, mask, programmed_layer.weights_in_read(crossbar)[0], True
    )
    (v, limit), x = _inputs(crossbar, x), _input_lines(crossbar, x)
    is_large = jnp.abs(x) > (jnp.inf if limits(crossbar) is None else limit)
    if io.dac_bound is not None:
        is_large |= jnp.abs(to_dac(v, peaks(v, io), io)) > io.dac_bound
    inputs, outputs = (
        a.sum((0, 1, 2, 4)) for a in (is_large, still_clipped(seed, v, w, io, wiring))
    )
    return inputs / (layout.groups * layout.n_in), outputs / (
        len(layout.inputs.sizes) * layout.n_out
    )


@jax.jit
def adc_inputs(crossbar: Crossbar, mask: Array | None, x: Array) -> Array:
    """Return what reaches each ADC in a first read without output noise, `[rows, tiles, n_out]`.

    The rows are repeated for each of their conversions.
    """
    layout, io = crossbar.placement.wide_layout, crossbar.tile.forward
    w, wiring = effective_weights.for_periphery(
        crossbar, mask, programmed_layer.weights_in_read(crossbar)[0], True
    )
    read = Read(jnp.zeros(2, jnp.uint32), 0, io, wiring)
    x, _ = _inputs(crossbar, x)
    sums = read.currents(to_dac(x, peaks(x, io), io), w)
    u = jnp.concatenate([read.shaped(u) for _, u in sums], 3).transpose(3, 1, 0, 2, 4)
    return lax.collapse(layout.outputs.undo(u, 3), 2)

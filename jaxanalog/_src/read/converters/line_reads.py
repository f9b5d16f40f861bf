"""Reading the weights themselves, by driving one line at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base.layout import Layout, Split
from jaxanalog._src.read.converters.io_config import IO, couples_lines
from jaxanalog._src.read.converters.periphery import read_tiles
from jaxanalog._src.read.converters.single_read import Wiring
from jaxanalog._src.read.line_selection import INPUTS, Selection, across, split_of

FORWARD, BACKWARD = (2, 0, 3, 1, 4), (2, 3, 0, 4, 1)
"""The transpositions from `Layout.to_tiles` to `[groups, source tiles, target tiles, ...]`."""
UNDO = {FORWARD: (1, 3, 0, 2, 4), BACKWARD: (2, 4, 0, 1, 3)}


def read_lines(
    seed: Array,
    w: Array,
    lines: Selection,
    io: IO,
    layout: Layout,
    periphery: Array | None = None,
    adc_range: Any = None,
) -> Array:
    """Return `lines.take(w)` as the periphery measures it, with an input of 1 on each line.

    `periphery` and `adc_range` are those of `Wiring`.
    """
    source, target = split_of(layout, lines.axis), split_of(layout, across(lines.axis))
    order = FORWARD if lines.axis == INPUTS else BACKWARD
    if couples_lines(io):
        size = w.shape[lines.axis]
        index = jnp.arange(size)[None] if lines.index is None else lines.index
        x = jax.nn.one_hot(index, size, dtype=w.dtype)[None, :, None]
        wiring = Wiring(source, target, periphery=periphery, adc_range=adc_range)
        return read_tiles(seed, x, w.transpose(order), io, wiring).y.transpose(UNDO[order])
    # The other lines add nothing, so each line can stand in as a tile of its own.
    part = lines.take(w).transpose(order).swapaxes(2, 3)
    alone = lax.collapse(part, 1, 3)[:, :, :, None]
    x = jnp.ones((1, 1, 1, 1, 1), w.dtype)
    y = read_tiles(seed, x, alone, io, Wiring(Split((1,)), target, adc_range=adc_range)).y
    return y.reshape(part.shape).swapaxes(2, 3).transpose(UNDO[order])

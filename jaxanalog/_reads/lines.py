"""Reading the weights themselves, by driving one line at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._layout import Layout
from jaxanalog._lines import INPUTS, Selection, across, split_of
from jaxanalog._reads.config import IO, couples_lines
from jaxanalog._reads.periphery import read_tiles


def read_lines(seed: Array, w: Array, lines: Selection, io: IO, layout: Layout) -> Array:
    """Return `lines.take(w)` as the periphery measures it, with an input of 1 on each line."""
    if io == IO():
        return lines.take(w)
    target = split_of(layout, across(lines.axis))
    # The periphery's order is [groups, source tiles, target tiles, sources, targets].
    order, back = (2, 0, 3, 1, 4), (1, 3, 0, 2, 4)
    if lines.axis != INPUTS:
        order, back = (2, 3, 0, 4, 1), (2, 4, 0, 1, 3)
    if couples_lines(io):
        size = w.shape[lines.axis]
        index = jnp.arange(size)[None] if lines.index is None else lines.index
        x = jax.nn.one_hot(index, size, dtype=w.dtype)[None, :, None]
        y = read_tiles(seed, x, w.transpose(order), io, target, lax.Precision.HIGHEST)
        return y.transpose(back)
    # The other lines add nothing, so each line can stand in as a tile of its own.
    part = lines.take(w).transpose(order).swapaxes(2, 3)
    alone = lax.collapse(part, 1, 3)[:, :, :, None]
    x = jnp.ones((1, 1, 1, 1, 1), w.dtype)
    y = read_tiles(seed, x, alone, io, target, lax.Precision.HIGHEST)
    return y.reshape(part.shape).swapaxes(2, 3).transpose(back)

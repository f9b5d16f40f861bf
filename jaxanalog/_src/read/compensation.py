"""The digital gain that makes up for drift.

Source: Joshi et al., Nat. Commun. 11, 2473 (2020). Single reads are aihwkit 1.2's form of it.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import checks
from jaxanalog._src.base.layout import Layout, Split
from jaxanalog._src.base.overrides import overridden
from jaxanalog._src.read.crossbar import Crossbar
from jaxanalog._src.read.io_config import distorts
from jaxanalog._src.read.line_reads import INPUTS, Selection, read_lines

_FAINTEST = 1e-4
"""A mean reading below this counts as this, so that a column of zeros has a finite gain."""
_AVERAGED_OUT = (
    *("in_noise", "out_noise", "read_noise", "bit_serial"),
    *(f"{converter}_{size}" for converter in ("dac", "adc") for size in ("bits", "steps")),
)
"""What many dithered reads remove from the periphery."""


def gain(seeds: tuple[Array, Array], crossbar: Crossbar, start: Array, now: Array) -> Array:
    """Return the gain `[input tiles, n_out]` that brings the device weights `now` back to `start`.

    Both are tiled. `seeds` are those of their two readings.
    """
    method, layout = crossbar.memory.compensation, crossbar.placement.wide_layout
    if method is None:
        return jnp.ones((len(layout.inputs.sizes), layout.n_out), now.dtype)
    is_averaged = crossbar.memory.compensation_reads == "averaged"

    def read(part: tuple[Array, Array]) -> Array:
        # ADCs have their nominal bound: one calibrated for the data could clip a weight.
        lines, io = Selection.all(layout, INPUTS), crossbar.tile.forward
        io = overridden(io, dict.fromkeys(_AVERAGED_OUT)) if is_averaged else io
        fixed = crossbar.adc_shares if crossbar.adc_range is None else None  # The slices' own.
        return read_lines(*part, lines, io, layout, crossbar.periphery_seed("forward"), fixed)

    if method == "exact_reference":
        before, after = start, read((seeds[1], now))
    elif is_averaged and not distorts(crossbar.placement.tile.forward):
        before, after = start, now  # The periphery's gain is the same in both readings.
    else:  # One loop, so that the periphery is compiled once.
        before, after = lax.map(read, (jnp.stack(seeds), jnp.stack([start, now])))
    if callable(method):
        return layout.gather(_each_tile(method, before, after, layout))
    axes = (1,) if method == "per_column" else (1, 4)

    def level(reading: Array) -> Array:
        total = jnp.where(layout.used, jnp.abs(reading), 0).sum(axes, keepdims=True)
        count = jnp.maximum(layout.used.sum(axes, keepdims=True), 1)
        return jnp.maximum(total / count, _FAINTEST)

    return layout.gather(level(before) / level(after))


def _each_tile(
    function: Callable[[Array, Array], Array], before: Array, now: Array, layout: Layout
) -> Array:
    """Apply a user's function to each tile without its padding, tiles of one size at a time."""

    def one(before: Array, now: Array) -> Array:
        value = jnp.asarray(function(before, now), now.dtype)
        value = checks.result("compensation", value, now.shape[1:] if value.ndim else ())
        return jnp.broadcast_to(value, now.shape[1:])

    def runs(split: Split) -> list[tuple[slice, slice]]:
        places = [np.flatnonzero(np.equal(split.sizes, n)) for n in set(split.sizes)]
        return [(slice(p[0], p[-1] + 1), slice(split.sizes[p[0]])) for p in places]

    gains = jnp.ones_like(now[:, :1])
    over_tiles = jax.vmap(jax.vmap(jax.vmap(one, 1), 1))
    for (i, rows), (j, columns) in itertools.product(runs(layout.inputs), runs(layout.outputs)):
        part = over_tiles(before[i, rows, :, j, columns], now[i, rows, :, j, columns])
        gains = gains.at[i, 0, :, j, columns].set(part)
    return gains

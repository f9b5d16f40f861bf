"""`ja.summary`: finding a model's layers, and counting their tiles, reads and operations."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.analysis.costs.cost_table import Table, check_table
from jaxanalog._src.analysis.costs.counted import counted
from jaxanalog._src.analysis.summary.summary_table import Row, Summary
from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.text_table import naturally
from jaxanalog._src.frontends.adapters import network_of
from jaxanalog._src.model.calibration import observed
from jaxanalog._src.model.conversion import operation_counts
from jaxanalog._src.read.crossbar import Crossbar


def summary(
    model: PyTree,
    *args: PyTree,
    batch_size: int | None = None,
    costs: Table | None = None,
    **kwargs: PyTree,
) -> Summary:
    """Return a table of a model's layers and their tiles, with the shares that are analog.

    With example inputs the model is traced, and not run, to count its reads and multiply-adds. The
    counts are for the forward pass of one input, without the repeats of bound management.

    Args:
        model: An NNX module, or a Linen module.
        args: The arguments of a call; in Linen those of `apply`, which start with the variables.
        batch_size: The number of inputs in `args`; by default the length of the first array, or 1
            if that is a vector.
        costs: A cost table. A copy of the model is then run on the inputs, and the summary shows
            the energy, latency and area of one input.
        kwargs: Further keywords of the call. `method=` names a method other than `__call__`.

    >>> import jaxanalog as ja
    >>> from flax import nnx
    >>> model = ja.nnx.AnalogConv(64, 128, (3, 3), tile=ja.presets.training_tile, rngs=nnx.Rngs(0))
    >>> summary(model, jnp.ones((1, 8, 8, 64)))
    layer         shape  tiles  area used  reads per input  hardware
    (model)  3x3x64x128      2      14.1%               64  training_tile
    <BLANKLINE>
    Analog weights: 99.8% of 73,856 parameters. Tiles: 2.
    Analog operations: 100.0% of 4,718,592 multiply-adds an input.
    """
    network, args = network_of(model, args)
    crossbars, digital, parameters = network.inventory()
    reads: dict[str, float] = {}
    operations = analog = estimate = None
    if args or kwargs:
        size = _batch_size(batch_size, (args, kwargs))
        if costs is not None:
            run = counted(network.call)(network.model, *args, **kwargs)[1]
            estimate = check_table("costs", costs).estimate(run / size)
        marked = {p: observed(c, functools.partial(_mark, p)) for p, c in crossbars.items()}
        call, state = network.traceable(marked)
        counts = operation_counts.count(call, state, args, kwargs)
        reads = dict.fromkeys(crossbars, 0.0)
        for path, times, rows in counts.sites:
            reads[path] += times * rows / size
        operations = counts.operations / size
        analog = sum(
            reads[p] * _cells(c) for p, c in crossbars.items() if not c.placement.tile.bypass
        )
    elif batch_size is not None or costs is not None:
        given = f"batch_size is {batch_size}" if costs is None else "costs is given"
        raise ValueError(f"{given}, which needs example inputs; pass them")

    table = {path: Row(shape, math.prod(shape)) for path, shape in digital.items()}
    table |= {path: _row(crossbar, reads.get(path)) for path, crossbar in crossbars.items()}
    ordered = {path: table[path] for path in sorted(table, key=naturally)}
    return Summary(ordered, parameters, operations, analog, estimate)


def _mark(path: str, number: Array, crossbar: Crossbar, mask: Array | None, x: Array) -> Array:
    """Return a layer's rows of inputs, with a mark in the traced program that counts them."""
    return operation_counts.mark(path, len(x), x, number)


def _batch_size(given: int | None, examples: PyTree) -> int:
    if given is not None:
        return checks.integer("batch_size", given, at_least=1)
    shape: tuple[int, ...] = next(
        (a.shape for a in jax.tree.leaves(examples) if operation_counts.is_array(a)), ()
    )
    return max(shape[0], 1) if len(shape) > 1 else 1


def _cells(crossbar: Crossbar) -> int:
    """Return the number of weights that one layer of a stack has on its tiles."""
    return crossbar.placement.layout.n_in * crossbar.placement.layout.n_out


def _row(crossbar: Crossbar, reads: float | None) -> Row:
    placement, layers = crossbar.placement, math.prod(crossbar.stack)
    tile, layout = placement.tile, placement.layout
    if tile.bypass:
        return Row(crossbar.kernel.shape, jnp.size(crossbar.kernel))
    tile_size = (tile.max_inputs or layout.n_in) * (tile.max_outputs or layout.outputs.shape[1])
    area, weights = _cells(crossbar) / (layout.tiles * tile_size), layers * _cells(crossbar)
    tiles = layers * placement.wide_layout.tiles
    return Row(crossbar.kernel.shape, weights, tiles, area, reads, tile, placement.memory)

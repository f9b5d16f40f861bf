"""Working out a summary."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.analysis.costs.cost_table import Table, check_table
from jaxanalog._src.analysis.costs.counted import counted
from jaxanalog._src.analysis.summary.summary_table import Row, Summary
from jaxanalog._src.base import checks
from jaxanalog._src.base.text_table import naturally
from jaxanalog._src.frontends.adapters import is_nnx
from jaxanalog._src.model.calibration import observed
from jaxanalog._src.model.conversion import operation_counts
from jaxanalog._src.read.crossbar.layer_state import Crossbar


def summary(
    model: Any, *args: Any, batch_size: int | None = None, costs: Table | None = None, **kwargs: Any
) -> Summary:
    """Return a table of a model's layers and their tiles, with the shares that are analog.

    With example inputs the model is traced, and not run, to count its reads and operations. Both
    are those of the forward pass, without the repeats of bound management.

    Args:
        model: An NNX module, or a Linen module.
        args: The arguments of a call; in Linen those of `apply`, which start with the variables.
        batch_size: The number of inputs in them; by default the first array's first axis, or 1 for
            a vector.
        costs: A cost table. A copy of the model is then run on the inputs, and the table shows what
            its counts come to for one of them.
        kwargs: Further keywords of the call. `method=` names another one than `__call__`.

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
    if is_nnx(model):
        from jaxanalog._src.frontends.nnx.nnx_inventory import Inventory as OfModules

        inventory: Any = OfModules(model)
    else:
        from jaxanalog._src.frontends.linen.linen_inventory import Inventory as OfVariables

        inventory, args = OfVariables(model, *args[:1]), args[1:]
    crossbars, reads, operations, analog = inventory.crossbars, {}, None, None
    estimate = None
    if args or kwargs:
        size = _batch_size(batch_size, (args, kwargs))
        if costs is not None:
            run = counted(inventory.call)(inventory.subject, *args, **kwargs)[1]
            estimate = check_table("costs", costs).estimate(run / size)
        hooked = {p: observed(c, functools.partial(_mark, p)) for p, c in crossbars.items()}
        counts, reads = inventory.count(hooked, args, kwargs), dict.fromkeys(crossbars, 0.0)
        for path, times, rows in counts.sites:
            reads[path] += times * rows / size
        operations = counts.operations / size
        analog = sum(
            reads[p] * _cells(c) for p, c in crossbars.items() if not c.placement.tile.bypass
        )
    elif batch_size is not None or costs is not None:
        given = f"batch_size is {batch_size}" if costs is None else "costs is given"
        raise ValueError(f"{given}, which needs example inputs; pass them")

    table = {path: Row(shape, math.prod(shape)) for path, shape in inventory.digital.items()}
    table |= {path: _row(crossbar, reads.get(path)) for path, crossbar in crossbars.items()}
    ordered = {path: table[path] for path in sorted(table, key=naturally)}
    # A weight that several layers share lies on each one's tiles.
    return Summary(ordered, inventory.parameters + inventory.copies, operations, analog, estimate)


def _mark(path: str, number: Array, crossbar: Crossbar, mask: Any, x: Array) -> Array:
    return operation_counts.mark(path, len(x), x, number)


def _batch_size(given: int | None, examples: Any) -> int:
    if given is not None:
        return checks.integer("batch_size", given, at_least=1)
    shape: Any = next(
        (a.shape for a in jax.tree.leaves(examples) if operation_counts.is_array(a)), ()
    )
    return max(shape[0], 1) if len(shape) > 1 else 1


def _cells(crossbar: Crossbar) -> int:
    return crossbar.placement.layout.n_in * crossbar.placement.layout.n_out


def _row(crossbar: Crossbar, reads: float | None) -> Row:
    placement, layers = crossbar.placement, math.prod(crossbar.stack)
    tile, layout = placement.tile, placement.layout
    if tile.bypass:
        return Row(crossbar.kernel.shape, jnp.size(crossbar.kernel))
    tiles = layout.tiles
    size = (tile.max_inputs or layout.n_in) * (tile.max_outputs or layout.outputs.shape[1])
    area, weights = _cells(crossbar) / (tiles * size), layers * _cells(crossbar)
    tiles = layers * placement.wide_layout.tiles
    return Row(crossbar.kernel.shape, weights, tiles, area, reads, tile, placement.memory)

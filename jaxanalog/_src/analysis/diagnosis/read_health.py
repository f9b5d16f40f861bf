"""How much each layer's forward reads clip, and how large their errors are."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.analysis.diagnosis.write_health import Entries
from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import meshes, taps
from jaxanalog._src.frontends.front_end import Arguments, front_end_of
from jaxanalog._src.model.calibration import observed
from jaxanalog._src.read import passes
from jaxanalog._src.read.crossbar import Crossbar


def _sums(seed: Array, crossbar: Crossbar, mask: Array | None, x: Array) -> Array:
    """Return five sums over the rows `x` of one layer's read.

    They are the number of rows, the rows' shares of clipped inputs and of clipped outputs, the
    power of the exact product, and the power of the analog product's error.
    """
    seeds = passes.Seeds(seed, seed, seed)

    def read(crossbar: Crossbar) -> Array:
        y: Array = passes.forward(passes.Call(), seeds, crossbar, mask, x)[0]
        return y

    exact = read(crossbar.with_tile(crossbar.placement.tile.replace(bypass=True)))
    y = read(crossbar)
    powers = [(a**2).sum(1) for a in (exact, y - exact)]
    table = jnp.stack([jnp.ones(len(x)), *passes.clipping(seed, crossbar, mask, x), *powers])
    return table.sum(1, where=(x != 0).any((1, 2))[None])  # Rows of zeros are padding.


def _observe(
    path: str, seed: Array, number: Array, crossbar: Crossbar, mask: Array | None, x: Array
) -> Array:
    """Report the sums of a layer's read under its path, and return its inputs unchanged."""
    if not len(x) or crossbar.placement.tile.bypass:
        return x
    seed = prng.fork(seed, path, number.astype(jnp.int32))
    return x * taps.tap(path, number, meshes.automatic(_sums, seed, crossbar, mask, x))


def measured(
    model: PyTree, call: Callable[..., None], data: list[Arguments], key: Array
) -> Entries:
    """Run `call(model, key, *batch)` on each batch, and yield the health of the layers' reads.

    Each item has the layer's path, its number in its stack, and its entries of a diagnosis's row.
    """
    front_end = front_end_of(model)
    crossbars, seed = front_end.crossbars(model), prng.seeds(key)
    hooks = {path: functools.partial(_observe, path, seed) for path in crossbars}
    hooked = {path: observed(c, hooks[path], is_digital=False) for path, c in crossbars.items()}
    model = front_end.with_crossbars(model, hooked)
    totals = {path: np.zeros((math.prod(c.stack), 5)) for path, c in crossbars.items()}

    def record(sums: dict[str, Array], path: str, number: Array, new: Array) -> dict[str, Array]:
        return sums | {path: sums[path].at[number.astype(jnp.int32)].add(new.astype(jnp.float32))}

    @jax.jit
    def watch(*arguments: PyTree) -> dict[str, Array]:
        start = {path: jnp.zeros(total.shape, jnp.float32) for path, total in totals.items()}
        return taps.folded(record, start, call, *arguments)

    for number, batch in enumerate(data):
        for path, sums in watch(model, jax.random.fold_in(key, number), *batch).items():
            totals[path] += np.asarray(sums)
    if not any(total[:, 0].any() for total in totals.values()):
        raise ValueError("batches gave no analog layer an input other than 0; use real data")
    for path, total in totals.items():
        for number, (rows, inputs, outputs, signal, error) in enumerate(total):
            if rows:
                with np.errstate(divide="ignore"):
                    ratio = 10 * np.log10(signal / error) if error else np.inf
                entries = {"clipped_inputs": inputs / rows, "clipped_outputs": outputs / rows}
                yield path, number, entries | {"snr_db": ratio}

"""Operations that replace or export a network's arrays by name, the digital ones included."""

from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax import Array

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.front_end import Arguments, LayeredNetwork, front_end_of
from jaxanalog._src.model.calibration import as_batches
from jaxanalog._src.model.conversion.tile_rules import join
from jaxanalog._src.model.programming import rewritten
from jaxanalog._src.model.pytorch import state_dicts
from jaxanalog._src.model.pytorch.state_dicts import after_loading
from jaxanalog._src.model.pytorch.torch_layout import TorchLayout

Statistics = dict[str, tuple[Array, Array]]
"""Each normalisation layer's mean and variance, by its path."""


def from_torch(network: LayeredNetwork, source: object, layout: TorchLayout) -> PyTree:
    """Return the network's model with the arrays of a state dict, written into any programming."""
    described = network.describe()
    arrays, input_ranges = state_dicts.from_state_dict(described, source, layout)
    model = network.with_arrays(arrays)
    front_end = front_end_of(model)
    crossbars = front_end.crossbars(model, required=False)
    restarted = after_loading(crossbars, input_ranges, described.modules)
    return front_end.with_crossbars(model, rewritten(crossbars, restarted))


def to_torch(network: LayeredNetwork, layout: TorchLayout) -> dict[str, np.ndarray]:
    """Return a network's parameters and batch statistics as a state dict."""
    described = network.describe()
    arrays = {path: array[...] for path, array in described.arrays.items()}
    return state_dicts.to_state_dict(described._replace(arrays=arrays), layout)


def recalibrate_batch_norm(
    network: LayeredNetwork, batches: PyTree, measure: Callable[[int, Arguments], Statistics]
) -> PyTree:
    """Return the network's model with the batch statistics of all the batches together.

    `measure(number, batch)` gives each normalisation's mean and variance in one batch, by path.
    """
    data = as_batches(batches)
    pooled = _pooled(data, (measure(number, batch) for number, batch in enumerate(data)))
    arrays: dict[str, np.ndarray] = {}
    for path, (mean, variance) in pooled.items():
        arrays |= {join(path, "mean"): mean, join(path, "var"): variance}
    return network.with_arrays(arrays)


def _pooled(
    batches: list[Arguments], found: Iterable[Statistics]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the mean and the variance over all the batches, each weighted by its length."""
    weights = [(*np.shape(jax.tree.leaves(batch)[0]), 1)[0] for batch in batches]
    each = jax.device_get(list(found))
    result = {}
    for path in each[0]:
        means, variances = np.array([one[path] for one in each], np.float64).swapaxes(0, 1)
        mean = np.average(means, 0, weights)
        variance = np.average(variances + (means - mean) ** 2, 0, weights)
        result[path] = mean, variance
        if not np.isfinite([mean, variance]).all():
            raise ValueError("batches gave statistics that are not finite; remove NaN and infinity")
    return result

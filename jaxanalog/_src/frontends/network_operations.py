"""Operations that replace or export a network's arrays by name, the digital ones included."""

from collections.abc import Callable

import numpy as np

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.adapters import Arguments, Network, adapter_of
from jaxanalog._src.model import batch_norm
from jaxanalog._src.model.calibration import as_batches
from jaxanalog._src.model.conversion.tile_rules import join
from jaxanalog._src.model.programming import rewritten
from jaxanalog._src.model.pytorch import state_dicts
from jaxanalog._src.model.pytorch.loaded_layers import loaded
from jaxanalog._src.model.pytorch.torch_layout import TorchLayout


def from_torch(network: Network, source: object, layout: TorchLayout) -> PyTree:
    """Return the network's model with the arrays of a state dict, written into any programming."""
    described = network.describe()
    arrays, input_ranges = state_dicts.imported(described, source, layout)
    model = network.with_arrays(arrays)
    front_end = adapter_of(model)
    crossbars = front_end.crossbars(model, required=False)
    restarted = loaded(crossbars, input_ranges, described.modules)
    return front_end.with_crossbars(model, rewritten(crossbars, restarted))


def to_torch(network: Network, layout: TorchLayout) -> dict[str, np.ndarray]:
    """Return a network's parameters and batch statistics as a state dict."""
    described = network.describe()
    arrays = {path: array[...] for path, array in described.arrays.items()}
    return state_dicts.exported(described._replace(arrays=arrays), layout)


def recalibrate_batch_norm(
    network: Network, batches: PyTree, measure: Callable[[int, Arguments], batch_norm.Statistics]
) -> PyTree:
    """Return the network's model with the batch statistics of all the batches together.

    `measure(number, batch)` gives each normalisation's mean and variance in one batch, by path.
    """
    data = as_batches(batches)
    pooled = batch_norm.pooled(data, (measure(number, batch) for number, batch in enumerate(data)))
    arrays: dict[str, np.ndarray] = {}
    for path, (mean, variance) in pooled.items():
        arrays |= {join(path, "mean"): mean, join(path, "var"): variance}
    return network.with_arrays(arrays)

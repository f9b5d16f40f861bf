"""Refusing a network that cannot fit in memory, before any of it is made."""

from typing import Any

import jax
import psutil
from flax import nnx

from jaxanalog._src.cli.datasets import Dataset
from jaxanalog._src.cli.experiment import Experiment
from jaxanalog._src.cli.network import Network
from jaxanalog._src.cli.training import TEST_BATCH

_COPIES = 3
"""Every run has the first weights, those in training, and their gradients."""


def _capacity(device: Any) -> int:
    """Return the bytes of a device's memory. A CPU's is the host's."""
    return (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total


def check_fits(experiment: Experiment, data: Dataset, replicas: int) -> None:
    """Refuse `model.hidden` and `model.channels` if even a low estimate exceeds the memory."""
    model, shape = experiment.model, data.train.images.shape[1:]
    if model.factory or model.resnet_depth:
        return
    network = nnx.eval_shape(lambda: Network(model, shape, data.classes, rngs=nnx.Rngs(0)))
    weights = sum(a.size for a in jax.tree.leaves(nnx.state(network)))
    places = (shape[0] - model.kernel_size + 1) * (shape[1] - model.kernel_size + 1)
    widest = max([0, *model.hidden, *(places * n for n in model.channels[:1])])
    rows = max(experiment.training.batch_size, min(len(data.test.labels), TEST_BATCH)) // replicas
    needed, capacity = 4 * (_COPIES * weights + rows * widest), _capacity(jax.local_devices()[0])
    if needed > capacity:
        sizes = {name: list(getattr(model, name)) for name in ("channels", "hidden")}
        named = " and ".join(f"model.{name} is {own}" for name, own in sizes.items() if own)
        raise ValueError(
            f"{named or 'the model is one layer'}, which needs over {needed / 1e9:,.1f} GB, and"
            f" there are {capacity / 1e9:,.1f} GB; use smaller layers"
        )

"""Programming the trained networks into chips, and testing them as they drift."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jaxanalog as ja
from jaxanalog._runner.data import Dataset
from jaxanalog._runner.experiment import Experiment
from jaxanalog._runner.network import Network
from jaxanalog._runner.training import TEST_BATCH, network

_CALIBRATION_IMAGES = 2000


def _accuracy(chip: Network, images: Array, labels: Array) -> Array:
    logits = chip(images)
    return jnp.where(jnp.isfinite(logits).all(), jnp.mean(logits.argmax(-1) == labels), jnp.nan)


def _ready(experiment: Experiment, data: Dataset, trained: Network, is_analog: bool) -> Network:
    """Return a network on the tiles, calibrated but for the input ranges that it trained with."""
    tile, model = experiment.tile, nnx.clone(trained)
    if not is_analog:
        model = network(experiment, data, analog=True)
        nnx.update(model, nnx.to_pure_dict(nnx.state(trained, nnx.Param)))
        if tile.weight_scaling:  # Any stored scale was for other weights.
            model = ja.inference.configure(model, {"weight_scaling.initial": None})
    model.eval()
    method = experiment.deployment.calibration
    is_set = not tile.input_range or is_analog
    inputs, adc = None if is_set else method, method if tile.adc_range else None
    if method == "none" or not (inputs or adc):
        return model
    order = np.random.default_rng(experiment.seed).permutation(len(data.train.labels))
    parts = np.array_split(order[:_CALIBRATION_IMAGES], _CALIBRATION_IMAGES // TEST_BATCH)
    batches = [data.train.images[part] for part in parts]
    return ja.inference.calibrate(model, batches, inputs=inputs, adc=adc)


def deploy(experiment: Experiment, data: Dataset, networks: dict[str, Network]) -> ja.SweepTable:
    """Return each network's test accuracy at each time. All meet the same chips."""
    tables = {
        name: ja.sweep(
            _accuracy,
            _ready(experiment, data, trained, name == "analog"),
            experiment.memory,
            key=jax.random.fold_in(jax.random.key(experiment.seed), 1),
            chips=experiment.deployment.chips,
            seconds=experiment.deployment.seconds,
            data=data.test,
            batch_size=TEST_BATCH,
            chunk=1,
        )
        for name, trained in networks.items()
    }
    labels = {
        "network": [name for name, table in tables.items() for _ in range(len(table))],
        "seconds": [time for table in tables.values() for time in table.labels["seconds"]],
    }
    return ja.SweepTable(labels, np.concatenate([t.samples for t in tables.values()]), 0.95)

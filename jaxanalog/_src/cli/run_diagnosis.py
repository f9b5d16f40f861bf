"""The diagnosis of a run's analog network."""

from typing import Any

import jax
import numpy as np

import jaxanalog as ja
from jaxanalog._src.cli.datasets import Dataset
from jaxanalog._src.cli.experiment import Experiment
from jaxanalog._src.cli.learners import Learner, NnxNetwork
from jaxanalog._src.cli.training import TEST_BATCH


def diagnosis(experiment: Experiment, data: Dataset, learner: Learner) -> ja.Diagnosis:
    """Read some training images, and plan the pulses of one batch at the highest rate."""
    (images, labels), training = data.train, experiment.training
    order = np.random.default_rng(experiment.seed).permutation(len(labels))
    network, key = learner.network, jax.random.key(experiment.seed)
    options: dict[str, Any] = {} if isinstance(network, NnxNetwork) else {"apply": network.logits}
    if training.method == "in_memory":
        batch = order[: training.batch_size]
        options["grads"] = network.gradient(key, images[batch], labels[batch])
        options |= {"optimizer": learner.local_parts[1], "learning_rate": training.learning_rate}
    return ja.diagnose(network.state, images[order[:TEST_BATCH]], key=key, **options)

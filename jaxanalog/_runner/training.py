"""Training a network on tiles beside its digital twin."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

from jaxanalog._runner.data import Dataset, Examples, augmented
from jaxanalog._runner.experiment import Experiment
from jaxanalog._runner.learners import AnyNetwork, Learner, LinenNetwork, NnxNetwork
from jaxanalog._runner.network import network
from jaxanalog.optim import _algorithms
from jaxanalog.optim._hardware_aware import constrained

TEST_BATCH = 500


def accuracy(learner: Learner, examples: Examples) -> float:
    """Return the share of examples that are classified right, or NaN if an output is not finite."""
    n = len(examples.labels)
    size = min(n, TEST_BATCH)
    batches = (np.arange(start, start + size) % n for start in range(0, n, size))
    logits = np.concatenate([learner.predict(examples.images[batch]) for batch in batches])[:n]
    is_right = logits.argmax(-1) == examples.labels
    return float(is_right.mean()) if np.isfinite(logits).all() else np.nan


def _keys(experiment: Experiment) -> Array:
    """Return the keys of the weights, the read noise and the pulses."""
    return jax.random.split(jax.random.key(experiment.seed), 3)


def digital_network(experiment: Experiment, data: Dataset, **options: Any) -> AnyNetwork:
    """Return the experiment's digital model. `options` go to each of a built-in one's layers."""
    key, example = _keys(experiment)[0], data.train.images[:2]
    module = network(
        experiment.model, example.shape[1:], data.classes, rngs=nnx.Rngs(key), **options
    )
    try:
        own = (
            NnxNetwork(module)
            if isinstance(module, nnx.Module)
            else LinenNetwork.of(module, key, example)
        )
        found = jax.eval_shape(own.logits, own.evaluating().state, example)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"model.factory's module fails on inputs of shape {example.shape} ({error}); make it"
            " take one batch of the data"
        ) from None
    shape: Any = getattr(found, "shape", ())
    if len(shape) != 2 or shape[0] != len(example) or shape[1] < data.classes:
        raise ValueError(
            f"model.factory's module returns {found} for {len(example)} inputs; return the logits"
            f" of the {data.classes} classes"
        )
    return own


def on_tiles(experiment: Experiment, digital: AnyNetwork) -> Any:
    """Return a network on the experiment's tiles."""
    rules = [(path, None) for path in experiment.model.digital]
    try:
        return digital.converted(experiment.tile, rules, _keys(experiment)[1])
    except ValueError as error:
        raise ValueError(str(error).replace("rules[", "model.digital[")) from None


def optimizer(experiment: Experiment, steps: int, analog: bool) -> optax.GradientTransformation:
    """Return the optimizer of the analog network or of its twin, for a run of so many steps."""
    training = experiment.training
    rate: Any = training.learning_rate
    rate = optax.cosine_decay_schedule(rate, steps) if training.schedule == "cosine" else rate
    if analog and training.method == "in_memory":
        return _algorithms.optimizer(experiment.algorithm, rate, key=_keys(experiment)[2])
    tx = optax.adam(rate) if training.optimizer == "adam" else optax.sgd(rate, training.momentum)
    if training.weight_decay:
        decay = optax.add_decayed_weights(
            training.weight_decay, lambda params: jax.tree.map(lambda a: a.ndim > 1, params)
        )
        tx = optax.chain(decay, tx)
    return constrained(tx, experiment.hardware_aware) if analog else tx


class Comparison:
    """An analog network and its digital twin, which see the same batches."""

    def __init__(self, experiment: Experiment, data: Dataset) -> None:
        self._experiment, self._data = experiment, data
        size, available = experiment.training.batch_size, len(data.train.labels)
        if size > available:
            raise ValueError(f"training.batch_size is {size}; use at most the {available} images")
        self.steps_per_epoch = available // size
        if experiment.data.augment and data.train.images.ndim != 4:
            raise ValueError("data.augment needs images [n, height, width, channels]; leave it out")
        digital, steps = (
            digital_network(experiment, data),
            self.steps_per_epoch * experiment.training.epochs,
        )
        networks = {"analog": on_tiles(experiment, digital), "digital": digital}
        self.learners = {
            name: one.learner(optimizer(experiment, steps, name == "analog"), _keys(experiment)[1])
            for name, one in networks.items()
            if name == "digital" or experiment.training.method != "digital"
        }

    def epochs(self, on_step: Callable[[], object]) -> Iterator[dict[str, float]]:
        """Train, and yield each epoch's metrics. Images that fill no batch sit that epoch out."""
        training, (images, labels) = self._experiment.training, self._data.train
        rng = np.random.default_rng(self._experiment.seed)
        for epoch in range(1, training.epochs + 1):
            order = rng.permutation(len(labels))[: self.steps_per_epoch * training.batch_size]
            losses: dict[str, list[float]] = {name: [] for name in self.learners}
            for batch in order.reshape(self.steps_per_epoch, -1):
                x = (
                    augmented(rng, images[batch])
                    if self._experiment.data.augment
                    else images[batch]
                )
                for name, learner in self.learners.items():
                    loss = float(learner.step(x, labels[batch]))
                    losses[name].append(_finite(loss, f"the {name} loss", epoch))
                on_step()
            metrics: dict[str, float] = {"epoch": epoch}
            for name, learner in self.learners.items():
                share = _finite(accuracy(learner, self._data.test), f"the {name} output", epoch)
                metrics[f"{name}_train_loss"] = float(np.mean(losses[name]))
                metrics[f"{name}_test_accuracy"] = share
            yield metrics


def _finite(value: float, name: str, epoch: int) -> float:
    if not np.isfinite(value):
        raise FloatingPointError(
            f"{name} is {value} in epoch {epoch}; lower training.learning_rate, or scale the data"
        )
    return value

"""Training a network on tiles beside its digital twin."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxanalog as ja
from jaxanalog._runner.data import Dataset, Examples
from jaxanalog._runner.experiment import Experiment
from jaxanalog._runner.network import Network
from jaxanalog.optim import _algorithms
from jaxanalog.optim._hardware_aware import constrained

TEST_BATCH = 500


def train_step(model: Network, optimizer: nnx.Optimizer, images: Array, labels: Array) -> Array:
    """Take one step, and return the loss before it. Without analog layers this is plain Flax."""

    def loss_of(model: Network) -> Array:
        return optax.losses.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = ja.nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def _predict(model: Network, optimizer: nnx.Optimizer, images: Array) -> Array:
    model.eval()
    logits = model(images)
    return jnp.where(jnp.isfinite(logits).all(-1), logits.argmax(-1), -1)


class Learner:
    """A model and its optimizer, kept as a flat list of arrays that each call donates.

    `nnx.jit` would walk both objects in Python at every step.
    """

    def __init__(self, model: Network, optimizer: nnx.Optimizer) -> None:
        self._arrays, self._structure = jax.tree.flatten((model, optimizer))
        self.step, self._predict = self._compile(train_step), self._compile(_predict)

    def _compile(self, function: Callable[..., Array]) -> Callable[..., Array]:
        @jax.jit(donate_argnums=0)
        def pure(arrays: list[Array], *batch: Array) -> tuple[list[Array], Array]:
            objects = jax.tree.unflatten(self._structure, arrays)
            result = function(*objects, *batch)
            return jax.tree.leaves(objects), result

        def call(*batch: Any) -> Array:
            self._arrays, result = pure(self._arrays, *batch)
            return result

        return call

    @property
    def model(self) -> Network:
        """The model as it is now."""
        return jax.tree.unflatten(self._structure, self._arrays)[0]

    def accuracy(self, examples: Examples) -> float:
        """Return the share of examples that are classified right, or NaN if an output is."""
        n = len(examples.labels)
        size = min(n, TEST_BATCH)
        batches = (np.arange(start, start + size) % n for start in range(0, n, size))
        guesses = np.concatenate([self._predict(examples.images[batch]) for batch in batches])[:n]
        return float(np.mean(guesses == examples.labels)) if guesses.min() >= 0 else np.nan


def _keys(experiment: Experiment) -> Array:
    """Return the keys of the weights, the read noise and the pulses."""
    return jax.random.split(jax.random.key(experiment.seed), 3)


def network(experiment: Experiment, data: Dataset, analog: bool, **options: Any) -> Network:
    """Return the experiment's model, or its digital twin."""
    weights, noise, _ = _keys(experiment)
    tile, rngs = experiment.tile if analog else None, nnx.Rngs(params=weights, noise=noise)
    image_shape = data.train.images.shape[1:]
    return Network(experiment.model, image_shape, data.classes, tile, rngs=rngs, **options)


def build(
    experiment: Experiment, data: Dataset, analog: bool, **options: Any
) -> tuple[Network, nnx.Optimizer]:
    """Return that model with its optimizer."""
    model, training = network(experiment, data, analog, **options), experiment.training
    if not analog or training.method == "hardware_aware":
        tx = getattr(optax, training.optimizer)(training.learning_rate)
        tx = constrained(tx, experiment.hardware_aware) if analog else tx
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)
    tx = _algorithms.optimizer(
        experiment.algorithm, training.learning_rate, key=_keys(experiment)[2]
    )
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    return ja.optim.settle(model, optimizer.opt_state), optimizer


class Comparison:
    """An analog network and its digital twin, which see the same batches."""

    def __init__(self, experiment: Experiment, data: Dataset) -> None:
        self._experiment, self._data = experiment, data
        size, available = experiment.training.batch_size, len(data.train.labels)
        if size > available:
            raise ValueError(f"training.batch_size is {size}; use at most the {available} images")
        self.steps_per_epoch = available // size
        names = ["digital"] if experiment.training.method == "digital" else ["analog", "digital"]
        self.learners = {
            name: Learner(*build(experiment, data, name == "analog")) for name in names
        }

    def epochs(self, on_step: Callable[[], object]) -> Iterator[dict[str, float]]:
        """Train, and yield each epoch's metrics. Images that fill no batch sit that epoch out."""
        training, (images, labels) = self._experiment.training, self._data.train
        rng = np.random.default_rng(self._experiment.seed)
        for epoch in range(1, training.epochs + 1):
            order = rng.permutation(len(labels))[: self.steps_per_epoch * training.batch_size]
            losses: dict[str, list[float]] = {name: [] for name in self.learners}
            for batch in order.reshape(self.steps_per_epoch, -1):
                for name, learner in self.learners.items():
                    loss = float(learner.step(images[batch], labels[batch]))
                    losses[name].append(_finite(loss, f"the {name} loss", epoch))
                on_step()
            metrics: dict[str, float] = {"epoch": epoch}
            for name, learner in self.learners.items():
                accuracy = _finite(learner.accuracy(self._data.test), f"the {name} output", epoch)
                metrics[f"{name}_train_loss"] = float(np.mean(losses[name]))
                metrics[f"{name}_test_accuracy"] = accuracy
            yield metrics


def _finite(value: float, name: str, epoch: int) -> float:
    if not np.isfinite(value):
        raise FloatingPointError(
            f"{name} is {value} in epoch {epoch}; lower training.learning_rate, or scale the data"
        )
    return value

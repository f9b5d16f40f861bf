"""jaxanalog's side of the step's benchmarks: each row's model, optimizer and loop."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
from flax import nnx
from workloads import LEARNING_RATE, LIGHTNING, Workload

import jaxanalog as ja
from jaxanalog._src.base.jax import compiler_options
from jaxanalog._src.cli import config_file, datasets, learners, network, training

HERE = Path(__file__).parent
AIHWKIT_INIT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")

Step = Callable[[jax.Array, jax.Array], jax.Array]


def trainee(
    workload: Workload, examples: datasets.Examples, *overrides: str, is_analog: bool = True
) -> tuple[nnx.Module, nnx.Optimizer]:
    """Return the network of `configs/`, made of Flax's own layers, and its optimizer."""
    # The command has a faster pooling of its own, which a user's model would not have.
    network.max_pool = functools.partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
    settings = [f"training.batch_size={workload.batch}", f"training.learning_rate={LEARNING_RATE}"]
    if workload.preset == LIGHTNING:
        experiment = config_file.load(HERE / "lightning.toml", [*settings, *overrides])
    else:
        path = HERE.parent / "configs" / f"{workload.network}.toml"
        experiment = config_file.load(path, [*settings, f"aihwkit={workload.preset}", *overrides])
    dataset = datasets.Dataset(examples, examples)
    model = training.digital_network(experiment, dataset, kernel_init=AIHWKIT_INIT)
    model = training.on_tiles(experiment, model) if is_analog else model
    return model.with_optimizer(training.optimizer(experiment, 1, is_analog))


def readme_loop(model: nnx.Module, optimizer: nnx.Optimizer) -> Step:
    """Return the step as the README makes it."""
    return ja.nnx.jit_step(learners.train_step, model, optimizer, donate=True)


def flattened(model: nnx.Module, optimizer: nnx.Optimizer) -> tuple[Callable, list[jax.Array]]:
    """Return the compiled `step(arrays, images, labels)` on a plain list, and that list."""
    arrays, structure = jax.tree.flatten((model, optimizer))

    @jax.jit(donate_argnums=0, compiler_options=compiler_options.for_step())
    def step(arrays: list[jax.Array], *batch: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        parts = jax.tree.unflatten(structure, arrays)
        loss = learners.train_step(*parts, *batch)
        return jax.tree.leaves(parts), loss

    return step, arrays


def flat_loop(model: nnx.Module, optimizer: nnx.Optimizer) -> Step:
    """Return a control: the step with the least Python around it, compiled in the same way."""
    step, arrays = flattened(model, optimizer)

    def call(*batch: jax.Array) -> jax.Array:
        arrays[:], loss = step(arrays, *batch)
        return loss

    return call

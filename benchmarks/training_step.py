"""Time a whole training step beside aihwkit and the digital Flax twin, on Fashion-MNIST.

The contenders take turns, a round of steps each, so that a change in the machine's speed
reaches them all alike. `docs/performance.md` has the method and the current figures.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import flax
import jax
import numpy as np
from flax import nnx
from workloads import LEARNING_RATE, STEPS_PER_ROUND, time_steps

from jaxanalog._runner import config_file, data, learners, training

HERE = Path(__file__).parent
BATCH_SIZES = {"mlp": 64, "lenet": 8}
AIHWKIT_INIT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")

Round = Callable[[], list[list[float]]]


def ours(
    network: str, preset: str, dataset: data.Dataset, batches: data.Examples
) -> dict[str, Round]:
    """Return the JAX contenders: the network of `configs/`, as `jaxanalog run` trains it."""
    settings = {"batch_size": BATCH_SIZES[network], "learning_rate": LEARNING_RATE}
    overrides = [f"training.{name}={value}" for name, value in settings.items()]
    overrides.append(f"aihwkit={preset}")
    experiment = config_file.load(HERE.parent / "configs" / f"{network}.toml", overrides)
    digital = training.digital_network(experiment, dataset, kernel_init=AIHWKIT_INIT)
    analog, key = training.on_tiles(experiment, digital), jax.random.key(0)
    pulsed, exact = (training.optimizer(experiment, 1, is_analog) for is_analog in (True, False))
    plain_step = nnx.jit(learners.train_step)
    steps = {
        "jaxanalog": analog.learner(pulsed, key).step,
        "jaxanalog, nnx.jit": functools.partial(plain_step, *analog.with_optimizer(pulsed)),
        "digital Flax": digital.learner(exact, key).step,
    }
    on_device = jax.device_put(list(zip(*batches, strict=True)))

    def rounds(step: Callable) -> Round:
        remaining = iter(on_device)
        return lambda: time_steps(step, itertools.islice(remaining, STEPS_PER_ROUND))

    return {name: rounds(step) for name, step in steps.items()}


@contextlib.contextmanager
def aihwkit(
    python: str, network: str, preset: str, batches: Path, threads: int
) -> Iterator[tuple[str, Round]]:
    """Start aihwkit in its own process, which sleeps between its rounds."""
    command = [python, str(HERE / "time_aihwkit.py"), network, preset, str(batches), str(threads)]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def answer() -> str:
            return process.stdout.readline().strip() or sys.exit("aihwkit stopped; see above")

        def one_round() -> list[list[float]]:
            print(file=process.stdin, flush=True)
            return json.loads(answer())

        yield answer(), one_round


def compare(
    network: str, preset: str, dataset: data.Dataset, python: str | None, rounds: int
) -> None:
    """Run one network and print its table."""
    size = ((1 + rounds) * STEPS_PER_ROUND, BATCH_SIZES[network])
    order = np.random.default_rng(0).integers(len(dataset.train.labels), size=size)
    batches = data.Examples(*(array[order] for array in dataset.train))
    contenders = ours(network, preset, dataset, batches)
    baseline, versions = ("aihwkit", "") if python else ("digital", "digital Flax")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        path = Path(folder, "batches.npz")
        np.savez(path, **batches._asdict())
        for threads in sorted({1, 2, os.cpu_count() or 1}) if python else ():
            versions, run = stack.enter_context(aihwkit(python, network, preset, path, threads))
            contenders[f"aihwkit, threads={threads}"] = run
        turns = [[run() for run in contenders.values()] for _ in range(1 + rounds)]

    # Each result is [round, step, (seconds, loss)]. The first round is the warm-up.
    results = dict(zip(contenders, np.array(turns).swapaxes(0, 1), strict=True))
    seconds = {name: result[1:, :, 0] for name, result in results.items()}
    best = min((seconds[name] for name in seconds if name.startswith(baseline)), key=np.median)
    print(f"\n{network}, {preset}, batch {size[1]}, beside {versions}\n")
    print("| Contender | Step, ms | Speed-up | Its quartiles | First step, s | Late loss |")
    print("| --- " * 6 + "|")
    for name, result in results.items():
        median = np.median(seconds[name])
        low, high = np.percentile(np.median(best, 1) / np.median(seconds[name], 1), [25, 75])
        first, late_loss = result[0, 0, 0], result[-4:, :, 1].mean()
        print(
            f"| {name} | {1e3 * median:.2f} | {np.median(best) / median:.2f}x"
            f" | {low:.2f} to {high:.2f} | {first:.1f} | {late_loss:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="the folder that holds Fashion-MNIST")
    parser.add_argument("--aihwkit", help="the Python that has aihwkit; without it, it is left out")
    parser.add_argument("--preset", default="GokmenVlasovPreset", help="one of aihwkit's presets")
    parser.add_argument("--rounds", type=int, default=20, help="timed rounds of 50 steps")
    parser.add_argument("--only", choices=BATCH_SIZES, help="run one network")
    options = parser.parse_args()
    try:
        dataset = data.load(options.data)
    except ValueError as error:
        sys.exit(f"{error} (here: make bench DATA=PATH)")
    print(
        f"Python {platform.python_version()}, jax {jax.__version__}, flax {flax.__version__},"
        f" on {jax.devices()[0].device_kind}, with {os.cpu_count()} CPU cores"
    )
    for network in [options.only] if options.only else BATCH_SIZES:
        compare(network, options.preset, dataset, options.aihwkit, options.rounds)


if __name__ == "__main__":
    main()

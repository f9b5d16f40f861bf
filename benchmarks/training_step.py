"""Time a whole training step beside aihwkit and the digital Flax twin, on Fashion-MNIST.

Each row runs in a new process. The contenders take turns, a round of steps each, so that a change
in the machine's speed reaches them all alike. `docs/performance.md` has the method and the figures.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import platform
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import chart
import flax
import jax
import numpy as np
from flax import nnx
from workloads import LEARNING_RATE, LIGHTNING, STEPS_PER_ROUND, WORKLOADS, Workload, time_steps

from jaxanalog._src.cli import config_file, datasets, learners, network, training

HERE = Path(__file__).parent
AIHWKIT_INIT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
OURS, PLAIN, DIGITAL = "jaxanalog", "nnx.jit", "digital"
COLUMNS = (
    *("Network, batch, preset", "aihwkit", "jaxanalog", "Speed-up", "Its quartiles"),
    *("Under nnx.jit", "Digital Flax", "First step, s", "Peak, MiB", "Late loss, and aihwkit's"),
)

Round = Callable[[], list[list[float]]]


def ours(workload: Workload, batches: datasets.Examples) -> dict[str, Round]:
    """Return the JAX contenders: the network of `configs/`, made of Flax's own layers."""
    # The command has a faster pooling of its own, which a user's model would not have.
    network.max_pool = functools.partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
    settings = {"batch_size": workload.batch, "learning_rate": LEARNING_RATE}
    overrides = [f"training.{name}={value}" for name, value in settings.items()]
    if workload.preset == LIGHTNING:
        experiment = config_file.load(HERE / "lightning.toml", overrides)
    else:
        path = HERE.parent / "configs" / f"{workload.network}.toml"
        experiment = config_file.load(path, [*overrides, f"aihwkit={workload.preset}"])
    examples = datasets.Examples(batches.images[0], batches.labels.ravel())
    dataset = datasets.Dataset(examples, examples)
    digital = training.digital_network(experiment, dataset, kernel_init=AIHWKIT_INIT)
    analog, key = training.on_tiles(experiment, digital), jax.random.key(0)
    pulsed, exact = (training.optimizer(experiment, 1, is_analog) for is_analog in (True, False))
    steps = {
        OURS: analog.learner(pulsed, key).step,
        PLAIN: functools.partial(nnx.jit(learners.train_step), *analog.with_optimizer(pulsed)),
        DIGITAL: digital.learner(exact, key).step,
    }
    on_device = jax.device_put(list(zip(*batches, strict=True)))

    def rounds(step: Callable) -> Round:
        remaining = iter(on_device)
        return lambda: time_steps(step, itertools.islice(remaining, STEPS_PER_ROUND))

    return {name: rounds(step) for name, step in steps.items()}


@contextlib.contextmanager
def aihwkit(python: str, workload: Workload, batches: Path, threads: int) -> Iterator[Round]:
    """Start aihwkit in its own process, which sleeps between its rounds."""
    arguments = HERE / "time_aihwkit.py", WORKLOADS.index(workload), batches, threads
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, *map(str, arguments)], env=environment, **pipes) as process:

        def answer() -> str:
            return process.stdout.readline().strip() or sys.exit("aihwkit stopped; see above")

        def one_round() -> list[list[float]]:
            print(file=process.stdin, flush=True)
            return json.loads(answer())

        answer()
        yield one_round


def peak_mebibytes() -> float:
    """Return the most that an accelerator has held, or on a CPU that this process has."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**20
    status = Path("/proc/self/status")  # Linux's other count starts from the parent's peak.
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(workload: Workload, path: Path, python: str | None, rounds: int) -> dict[str, Any]:
    """Return each contender's `[round, step, (seconds, loss)]`, of which the first warms up."""
    with np.load(path) as stored, contextlib.ExitStack() as stack:
        contenders = ours(workload, datasets.Examples(**stored))
        first, peak = contenders[OURS](), peak_mebibytes()
        for threads in sorted({1, 2, os.cpu_count() or 1}) if python else ():
            contenders[f"aihwkit {threads}"] = stack.enter_context(
                aihwkit(python, workload, path, threads)
            )
        turns = [[first, *(run() for run in list(contenders.values())[1:])]]
        turns += [[run() for run in contenders.values()] for _ in range(rounds)]
    results = dict(zip(contenders, np.array(turns).swapaxes(0, 1), strict=True))
    return {"results": results, "peak": peak, "device": jax.devices()[0].device_kind}


def row(
    workload: Workload, results: dict[str, np.ndarray], peak: float
) -> tuple[list[str], tuple[float, float]]:
    """Return a line of the table, and the two loops' speed-ups, which are NaN without aihwkit."""
    theirs = [result for name, result in results.items() if name.startswith("aihwkit")]
    best = min(theirs, key=lambda r: np.median(r[1:, :, 0]), default=results[OURS] * np.nan)
    times = {name: 1e3 * result[1:, :, 0] for name, result in (results | {"": best}).items()}
    medians = {name: np.median(steps) for name, steps in times.items()}
    low, high = np.percentile(np.median(times[""], 1) / np.median(times[OURS], 1), [25, 75])
    losses = (result[-4:, :, 1].mean() for result in (results[OURS], best))
    ratio = medians[""] / medians[OURS]
    cells = [str(workload), f"{medians['']:.3g}", f"{medians[OURS]:.3g}", f"{ratio:.1f}x"]
    cells += [f"{low:.1f} to {high:.1f}", f"{medians[PLAIN]:.3g}"]
    cells += [f"{medians[DIGITAL]:.3g}", f"{results[OURS][0, 0, 0]:.1f}", f"{peak:.0f}"]
    return [*cells, ", ".join(f"{loss:.2f}" for loss in losses)], (
        ratio,
        medians[""] / medians[PLAIN],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="the folder that holds Fashion-MNIST")
    parser.add_argument("--aihwkit", help="the Python that has aihwkit; without it, it is left out")
    parser.add_argument("--rounds", type=int, default=10, help="timed rounds of steps")
    parser.add_argument("--only", default="", help="run the rows whose names have this text")
    parser.add_argument("--chart", help="a file in which to draw the speed-ups; needs --aihwkit")
    options = parser.parse_args()
    if options.chart and not options.aihwkit:
        parser.error("--chart draws speed-ups over aihwkit; give --aihwkit too")
    if not (chosen := [one for one in WORKLOADS if options.only.lower() in str(one).lower()]):
        parser.error(f"--only is {options.only!r}; choose from {'; '.join(map(str, WORKLOADS))}")
    try:
        examples = datasets.load(options.data).train
    except ValueError as error:
        sys.exit(f"{error} (here: make bench DATA=PATH)")
    print(
        "Median milliseconds a step\n\n| "
        + " | ".join(COLUMNS)
        + " |\n"
        + "| --- " * len(COLUMNS)
        + "|"
    )
    ratios, fresh = {}, multiprocessing.get_context("spawn")
    for workload in chosen:
        size = ((1 + options.rounds) * STEPS_PER_ROUND, workload.batch)
        order = np.random.default_rng(0).integers(len(examples.labels), size=size)
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, fresh) as pool:
            np.savez(
                path := Path(folder, "batches.npz"),
                images=examples.images[order],
                labels=examples.labels[order],
            )
            found = pool.submit(measure, workload, path, options.aihwkit, options.rounds).result()
        cells, ratios[workload] = row(workload, found["results"], found["peak"])
        print("| " + " | ".join(cells) + " |", flush=True)
    presets = [ratio for workload, ratio in ratios.items() if workload.preset != LIGHTNING]
    if presets and options.aihwkit:
        fast, plain = np.exp(np.log(presets).mean(0))
        print(f"\nGeometric mean against aihwkit: {fast:.1f}x, and {plain:.1f}x under nnx.jit")
    if options.chart:
        title = f"jaxanalog against aihwkit, jax {jax.__version__} on {found['device']}"
        chart.draw(ratios, title, options.chart)
    print(
        f"\nPython {platform.python_version()}, jax {jax.__version__}, flax {flax.__version__},"
        f" on {found['device']}, with {os.cpu_count()} CPU cores"
    )


if __name__ == "__main__":
    main()

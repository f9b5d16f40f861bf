"""Time the README's training loop beside aihwkit and the digital Flax twin, on Fashion-MNIST.

Each row runs in a new process. The contenders take turns, a round of steps each, so that a change
in the machine's speed reaches them all alike. `docs/performance.md` has the method and the figures.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import chart
import flax
import floors
import jax
import numpy as np
from trainees import HERE, Step, flat_loop, readme_loop, trainee
from workloads import LIGHTNING, STEPS_PER_ROUND, WORKLOADS, Workload, time_steps

from jaxanalog._src.cli import datasets

OURS, FLAT, DIGITAL, THEIRS = "jaxanalog", "flattened", "digital", "aihwkit"
IMAGES = 2**14
"""The images that a run goes through, again and again."""
PAUSE = 0.25
"""The seconds before each turn, in which PyTorch's idle threads stop spinning."""
TIMES = (
    *("Network, batch, preset", "From step", "aihwkit", "jaxanalog", "Speed-up", "Its quartiles"),
    *("Over flattened", "Digital Flax", "Loss, and aihwkit's"),
)
COSTS = ("Network, batch, preset", "First step, s", "Peak, MiB", *floors.COLUMNS)

Round = Callable[[], list[list[float]]]
Phase = dict[str, np.ndarray]
"""Each contender's `[round, step, (seconds, loss)]`."""


class Measured(NamedTuple):
    """One row: its timed rounds by their first step, the first step's seconds, and more costs."""

    phases: dict[int, Phase]
    first_step: float
    peak: float
    floor: list[str]
    device: str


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


def measure(workload: Workload, path: Path, python: str | None, rounds: int) -> Measured:
    """Time some rounds after a warm-up, train on, and time as many again."""
    if python:  # aihwkit's wheel runs on a CPU, so a GPU here would be no fair match.
        jax.config.update("jax_platforms", "cpu")
    with np.load(path) as stored:
        images, labels = stored["images"], stored["labels"]
    batches = jax.device_put(list(zip(images, labels, strict=True)))
    examples = datasets.Examples(images[0], labels.ravel())

    def rounds_of(step: Step) -> Round:
        remaining = itertools.cycle(batches)
        return lambda: time_steps(step, itertools.islice(remaining, STEPS_PER_ROUND))

    def timed(contenders: dict[str, Round], count: int) -> Phase:
        turns = [[time.sleep(PAUSE) or run() for run in contenders.values()] for _ in range(count)]
        return dict(zip(contenders, np.swapaxes(turns, 0, 1), strict=True))

    trained = trainee(workload, examples)
    ours = rounds_of(readme_loop(*trained))
    (first_step, _), *_ = ours()
    peak, others = peak_mebibytes(), {FLAT: rounds_of(flat_loop(*trainee(workload, examples)))}
    others[DIGITAL] = rounds_of(readme_loop(*trainee(workload, examples, is_analog=False)))
    with contextlib.ExitStack() as stack:
        peers = {
            f"{THEIRS} {threads}": stack.enter_context(aihwkit(python, workload, path, threads))
            for threads in (sorted({1, 2, os.cpu_count() or 1}) if python else ())
        }
        timed(others | peers, 1)
        contenders = {OURS: ours} | others
        early = timed(contenders | peers, rounds)
        if peers:  # aihwkit goes on at its better thread count.
            best = min(peers, key=lambda name: np.median(early[name][..., 0]))
            contenders[THEIRS], early[THEIRS] = peers[best], early[best]
        between = max(workload.late // STEPS_PER_ROUND - 1 - rounds, 0)
        for run in [*contenders.values()] * between:
            run()
        late = timed(contenders, rounds)
    phases = {STEPS_PER_ROUND: early, (1 + rounds + between) * STEPS_PER_ROUND: late}
    floor = floors.cells(*trained, batches[0])
    return Measured(phases, first_step, peak, floor, jax.devices()[0].device_kind)


def summary(phase: Phase) -> tuple[list[str], float]:
    """Return a phase's cells of the table, and its speed-up, which is NaN without aihwkit."""
    phase = {THEIRS: phase[OURS] * np.nan} | phase
    medians = {name: 1e3 * np.median(result[..., 0]) for name, result in phase.items()}
    by_round = {name: np.median(result[..., 0], 1) for name, result in phase.items()}
    low, high = np.percentile(by_round[THEIRS] / by_round[OURS], [25, 75])
    ratio, extra = medians[THEIRS] / medians[OURS], np.median(by_round[OURS] / by_round[FLAT]) - 1
    cells = [f"{medians[THEIRS]:.3g}", f"{medians[OURS]:.3g}", f"{ratio:.1f}x"]
    cells += [f"{low:.1f} to {high:.1f}", f"{extra:+.0%}", f"{medians[DIGITAL]:.3g}"]
    return [
        *cells,
        ", ".join(f"{phase[name][..., 1].mean():.2f}" for name in (OURS, THEIRS)),
    ], ratio


def table(columns: tuple[str, ...]) -> str:
    """Return the head of a table in Markdown."""
    return f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="the folder that holds Fashion-MNIST")
    parser.add_argument("--aihwkit", help="the Python that has aihwkit; without it, it is left out")
    parser.add_argument("--rounds", type=int, default=6, help="timed rounds, early and late")
    parser.add_argument("--only", default="", help="run the rows whose names have this text")
    parser.add_argument("--chart", help="a file in which to draw the speed-ups; needs --aihwkit")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; use 1 or more")
    if options.chart and not options.aihwkit:
        parser.error("--chart draws speed-ups over aihwkit; give --aihwkit too")
    if not (chosen := [one for one in WORKLOADS if options.only.lower() in str(one).lower()]):
        parser.error(f"--only is {options.only!r}; choose from {'; '.join(map(str, WORKLOADS))}")
    try:
        examples = datasets.load(options.data).train
    except ValueError as error:
        sys.exit(f"{error} (here: make bench DATA=PATH)")
    print(f"Median milliseconds a step\n\n{table(TIMES)}")
    ratios, costs, fresh = {}, [], multiprocessing.get_context("spawn")
    for workload in chosen:
        size = (IMAGES // workload.batch, workload.batch)
        order = np.random.default_rng(0).integers(len(examples.labels), size=size)
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, fresh) as pool:
            path = Path(folder, "batches.npz")
            np.savez(path, images=examples.images[order], labels=examples.labels[order])
            found = pool.submit(measure, workload, path, options.aihwkit, options.rounds).result()
        ratios[workload] = []
        for start, phase in found.phases.items():
            cells, ratio = summary(phase)
            ratios[workload].append(ratio)
            print(f"| {workload} | {start} | {' | '.join(cells)} |", flush=True)
        costs.append([str(workload), f"{found.first_step:.1f}", f"{found.peak:.0f}", *found.floor])
    print(f"\n{table(COSTS)}", *(f"| {' | '.join(cells)} |" for cells in costs), sep="\n")
    presets = [ratio for workload, ratio in ratios.items() if workload.preset != LIGHTNING]
    if presets and options.aihwkit:
        early, late = np.exp(np.log(presets).mean(0))
        print(f"\nGeometric mean against aihwkit: {early:.1f}x early, and {late:.1f}x late")
    if options.chart:
        title = f"jaxanalog against aihwkit, jax {jax.__version__} on {found.device}"
        chart.draw(ratios, title, options.chart)
    print(
        f"\nPython {platform.python_version()}, jax {jax.__version__}, flax {flax.__version__},"
        f" on {found.device}, with {os.cpu_count()} CPU cores"
    )


if __name__ == "__main__":
    main()

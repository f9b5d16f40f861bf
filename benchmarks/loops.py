"""Time two long loops beside aihwkit's: a sweep over chips, and one row a step on a small tile."""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from workloads import SECONDS, SWEEP_BATCH

import jaxanalog as ja
from jaxanalog._src.cli import config_file, datasets, training

HERE = Path(__file__).parent
KEY = jax.random.key(0)

Peer = Callable[..., list[float]]


def aihwkit(python: str | None) -> Peer:
    """Return a function that runs a job of `aihwkit_loops.py` at its better thread count."""

    def run(threads: int, job: tuple) -> list[float]:
        command = [str(part) for part in (python, HERE / "aihwkit_loops.py", threads, *job)]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        return json.loads(subprocess.check_output(command, env=environment))

    counts = {1, 2, os.cpu_count() or 1} if python else ()
    return lambda *job: min((run(threads, job) for threads in counts), default=[np.nan] * 3)


def trained_mlp(dataset: datasets.Dataset) -> nnx.Module:
    """Return the digital MLP after one epoch."""
    network = training.digital_network(config_file.load(HERE.parent / "configs/mlp.toml"), dataset)
    learner = network.learner(optax.adam(0.002), KEY)
    for batch in np.arange(len(dataset.train.labels)).reshape(-1, 100):
        learner.step(dataset.train.images[batch], dataset.train.labels[batch])
    return learner.network.state


def sweep(dataset: datasets.Dataset, peer: Peer, chips: int, peer_chips: int) -> None:
    digital, setup = trained_mlp(dataset), ja.aihwkit.preset("StandardHWATrainingPreset")
    model = ja.nnx.convert(digital, setup.tile, rngs=nnx.Rngs(0))
    model.eval()
    layers = [layer for _, layer in nnx.iter_graph(digital) if isinstance(layer, nnx.Linear)]
    arrays = {
        f"{name}_{i}": getattr(layer, name)[...]
        for i, layer in enumerate(layers)
        for name in ("kernel", "bias")
    }
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "arrays.npz"), **arrays, **dataset.test._asdict())
        each, their_accuracy, *_ = peer("sweep", path, peer_chips)

    def accuracy(chip: nnx.Module, images: jax.Array, labels: jax.Array) -> jax.Array:
        return (chip(images).argmax(-1) == labels).mean()

    options = {"chips": chips, "seconds": SECONDS, "batch_size": SWEEP_BATCH, "progress": False}
    start = time.perf_counter()
    table = ja.sweep(accuracy, model, setup.memory, key=KEY, data=dataset.test, **options)
    ours, theirs = time.perf_counter() - start, each * chips
    print(
        f"{chips} chips at {len(SECONDS)} times on the MLP's test set: {ours:.0f} s with"
        f" compilation; aihwkit {theirs:.0f} s, scaled from {peer_chips} chips;"
        f" {theirs / ours:.1f}x. Accuracy after a year: {table['mean'][-1]:.1%}, and aihwkit's"
        f" {their_accuracy:.1%}\n",
        flush=True,
    )


def rows(peer: Peer) -> None:
    example = runpy.run_path(str(HERE.parent / "examples/weight_programming.py"))
    columns = "aihwkit's layer | Its bare tile | jaxanalog | Speed-ups | Compiling, s | Late errors"
    print(f"Microseconds a row on a 20x20 tile\n\n| Algorithm | {columns} |\n{'| --- ' * 7}|")
    for name in example["ALGORITHMS"]:
        layer, bare, their_error = peer("rows", name)
        seconds, errors = [], []
        for key in jax.random.split(KEY, 6):
            start = time.perf_counter()
            errors.append(np.asarray(example["errors"](name, 0.0, key))[example["LATE"] :])
            seconds.append(time.perf_counter() - start)
        run = np.median(seconds[1:])
        step = run / example["STEPS"]
        print(
            f"| {name} | {1e6 * layer:.0f} | {1e6 * bare:.0f} | {1e6 * step:.1f} |"
            f" {layer / step:.1f}x, {bare / step:.1f}x | {seconds[0] - run:.1f} |"
            f" {np.mean(errors):.3f}, {their_error:.3f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder that holds Fashion-MNIST")
    parser.add_argument("--aihwkit", help="the Python that has aihwkit; without it, it is left out")
    parser.add_argument("--chips", type=int, default=100, help="the chips of the sweep")
    parser.add_argument("--aihwkit-chips", type=int, default=1, help="those that aihwkit runs")
    parser.add_argument("--only", choices=("sweep", "rows"), help="run one of the two")
    options = parser.parse_args()
    try:
        dataset = datasets.load(options.data)
    except ValueError as error:
        sys.exit(f"{error} (here: make bench DATA=PATH)")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    if options.only != "rows":
        sweep(dataset, aihwkit(options.aihwkit), options.chips, options.aihwkit_chips)
    if options.only != "sweep":
        rows(aihwkit(options.aihwkit))


if __name__ == "__main__":
    main()

"""Train whole networks on Fashion-MNIST, and compare their learning curves with aihwkit's.

Both start from the same weights and see the same batches. `docs/validation.md` has the figures.
"""

import argparse
import json
import sys
from pathlib import Path

import jax
import numpy as np
from curve_runs import AIHWKIT_CURVES, RUNS, SEEDS, Run, batches, curve, kernels
from flax import nnx
from matplotlib.figure import Figure

import jaxanalog as ja
from jaxanalog._src.cli import config_file, learners
from jaxanalog._src.cli.network import Network

CONFIGS = Path(__file__).parents[1] / "configs"
LATE = 2
"""The late loss is the mean of this many last points of a curve."""


def curves(run: Run, folder: str) -> np.ndarray:
    """Return the learning curve of each seed."""
    setup, shape = (
        ja.aihwkit.preset(run.preset),
        config_file.load(CONFIGS / f"{run.network}.toml").model,
    )
    tile = setup.tile.replace({"backward.out_noise": None} if run.is_backward_quiet else {})

    def start(key: jax.Array, initial: list[np.ndarray]) -> tuple[Network, nnx.Optimizer]:
        noise, chip = jax.random.split(key)
        rngs = nnx.Rngs(noise)
        model = ja.nnx.convert(Network(shape, (28, 28, 1), 10, rngs=rngs), tile, rngs=rngs)
        for layer, w in zip([*model.convs, *model.denses], initial, strict=True):
            layer.kernel[...] = w
        optimizer = nnx.Optimizer(model, setup.optimizer(run.rate, key=chip), wrt=nnx.Param)
        return ja.optim.settle(model, optimizer.opt_state), optimizer

    @jax.jit
    def train(key: jax.Array, initial: list[np.ndarray], *data: np.ndarray) -> jax.Array:
        arrays, structure = jax.tree.flatten(start(key, initial))

        def step(arrays: list[jax.Array], batch: tuple) -> tuple[list[jax.Array], jax.Array]:
            objects = jax.tree.unflatten(structure, arrays)
            loss = learners.train_step(*objects, *batch)
            return jax.tree.leaves(objects), loss

        return jax.lax.scan(step, arrays, data)[1]

    losses = (train(jax.random.key(s), kernels(run, s), *batches(run, s, folder)) for s in SEEDS)
    return np.array([curve(np.float64(one)) for one in losses])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="the folder of Fashion-MNIST's .gz files")
    parser.add_argument("--only", default="", help="part of a run's name, such as lenet/TTv2")
    parser.add_argument("--output", default="learning_curves.png", help="the figure's file")
    options = parser.parse_args()
    stored, misses = json.loads(AIHWKIT_CURVES.read_text()), 0
    figure = Figure(figsize=(13, 5.5), layout="constrained")
    print("| Network | Preset | Batch, rate, steps | aihwkit | jaxanalog | Difference | Allowed |")
    print("| --- " * 7 + "|")
    for run, panel in zip(RUNS, figure.subplots(2, 4).flat, strict=True):
        if options.only not in run.name:
            continue
        if stored.get(run.name, {}).get("run") != list(run):
            sys.exit(f"aihwkit's curves for {run.name} are out of date; run curves_aihwkit.py")
        both = {
            "aihwkit": np.array(stored[run.name]["curves"]),
            "jaxanalog": curves(run, options.data),
        }
        theirs, ours = (each[:, -LATE:].mean(1) for each in both.values())
        error = np.sqrt((theirs.var(ddof=1) + ours.var(ddof=1)) / len(SEEDS))
        difference, allowed = ours.mean() - theirs.mean(), 4 * error + 0.03 * theirs.mean()
        misses += not abs(difference) <= allowed
        print(
            f"| {run.network} | `{run.preset}` | {run.batch}, {run.rate}, {run.steps}"
            f" | {theirs.mean():.3f} | {ours.mean():.3f} | {difference:+.3f} | {allowed:.3f} |",
            flush=True,
        )
        for name, each in both.items():
            steps = (np.arange(each.shape[1]) + 0.5) * run.steps / each.shape[1]
            panel.errorbar(steps, each.mean(0), each.std(0, ddof=1), capsize=2, label=name)
        panel.set_title(run.name, fontsize=10)
        panel.set(xlabel="Step", ylabel="Training loss")
        panel.legend()
    figure.savefig(options.output, dpi=80)
    print(f"{misses} runs disagree. The figure is {options.output}")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())

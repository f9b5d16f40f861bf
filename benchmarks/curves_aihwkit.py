"""Measure aihwkit's learning curves, in its own environment, into `aihwkit_curves.json`.

Usage: curves_aihwkit.py FASHION_MNIST_FOLDER [PART_OF_A_RUN'S_NAME]
"""

import json
import sys

import numpy as np
import torch
from aihwkit_networks import build, trainer
from curve_runs import AIHWKIT_CURVES, RUNS, SEEDS, Run, batches, curve, kernels


def train(run: Run, seed: int, folder: str) -> list[float]:
    """Return the learning curve of one run."""
    model, initial = build(run.network, run.preset, run.is_backward_quiet), kernels(run, seed)
    if run.network == "lenet":  # Torch flattens channels first, and Flax last.
        initial[2] = initial[2].reshape(16, 32, -1).swapaxes(0, 1).reshape(512, -1)
    for layer, w in zip(model.analog_layers(), initial, strict=True):
        w = w.transpose(3, 2, 0, 1) if w.ndim == 4 else w.T
        layer.set_weights(torch.tensor(w.reshape(len(w), -1)), torch.zeros(len(w)))
    step = trainer(model, run.rate)
    images, labels = batches(run, seed, folder)
    images = torch.tensor(np.ascontiguousarray(images.transpose(0, 1, 4, 2, 3)))
    return curve(
        [float(step(*batch)) for batch in zip(images, torch.tensor(labels).long(), strict=True)]
    )


def main(folder: str, only: str = "") -> None:
    torch.set_num_threads(1)
    for run in (run for run in RUNS if only in run.name):
        curves = [train(run, seed, folder) for seed in SEEDS]
        print(run, np.mean(curves, 0).round(3), flush=True)
        stored = json.loads(AIHWKIT_CURVES.read_text()) if AIHWKIT_CURVES.exists() else {}
        stored[run.name] = {"run": run, "curves": curves}
        lines = [f"  {json.dumps(name)}: {json.dumps(stored[name])}" for name in sorted(stored)]
        AIHWKIT_CURVES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

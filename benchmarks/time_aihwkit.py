"""aihwkit's side of the benchmark, which runs in its own environment.

Usage: time_aihwkit.py ROW BATCHES.npz THREADS. It prints its versions, and then for each
line of input it trains for one round and prints the times as JSON.
"""

import contextlib
import itertools
import json
import sys

import aihwkit
import numpy as np
import torch
from aihwkit_networks import build, lightning_trainer, trainer
from workloads import LEARNING_RATE, LIGHTNING, STEPS_PER_ROUND, WORKLOADS, time_steps


def main(row: str, path: str, threads: str) -> None:
    workload = WORKLOADS[int(row)]
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    if workload.preset == LIGHTNING:
        with contextlib.redirect_stdout(sys.stderr):  # It prints as it is imported.
            step = lightning_trainer(LEARNING_RATE)
    else:
        step = trainer(build(workload.network, workload.preset), LEARNING_RATE)
    with np.load(path) as data:
        images = torch.from_numpy(data["images"]).permute(0, 1, 4, 2, 3).contiguous()
        labels = torch.from_numpy(data["labels"]).long()
    batches = itertools.cycle(zip(images, labels, strict=True))
    print(f"aihwkit {aihwkit.__version__}, torch {torch.__version__}", flush=True)
    for _ in sys.stdin:
        print(json.dumps(time_steps(step, itertools.islice(batches, STEPS_PER_ROUND))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

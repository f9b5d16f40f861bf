"""Every method trains to the same bits across a save, and a load in a new process.

PYTHONPATH=tests/helpers python benchmarks/validation/reloads.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import trainers

import jaxanalog as ja

STEPS = 12


def _trained(trainer, state, numbers):
    step = jax.jit(trainer.step)
    for number in numbers:
        state, _ = step(state, *trainers.batch(number))
    return state


def _cases():
    for method in trainers.METHODS:
        for api in ("nnx", "linen"):
            yield f"{method} in {api}", trainers.Trainer(api, method)


def second_halves(folder):
    """Load each half-way checkpoint into a state from other keys, and finish its training."""
    for name, trainer in _cases():
        state = trainers.loaded(Path(folder, name), trainer.start(jax.random.key(1)))
        state = _trained(trainer, state, range(STEPS // 2, STEPS))
        np.savez(Path(folder, f"{name}.npz"), *trainers.arrays(state))


def check(folder):
    wholes = {}
    for name, trainer in _cases():
        wholes[name] = _trained(trainer, trainer.start(), range(STEPS))
        half = _trained(trainer, trainer.start(), range(STEPS // 2))
        ja.checkpoint.save(folder / name, *half[:2], extra=half[2:])
    subprocess.run([sys.executable, __file__, folder], check=True)
    for name, whole in wholes.items():
        trainers.assert_same_bits(list(np.load(folder / f"{name}.npz").values()), whole)
        print(f"{name}: the same bits after a load in a new process", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        second_halves(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            check(Path(temporary))

"""Time what a new process waits for: an import, a forward pass, a step and a drift, on the MLP."""

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator

STAGES = ("Import", "Model and forward pass", "Step", "Program and drift")


def ours() -> Iterator[None]:
    """Go through the stages, and pause after each."""
    import jax
    import optax
    from flax import nnx

    import jaxanalog as ja

    yield
    rngs, key, x = nnx.Rngs(0), jax.random.key(0), jax.numpy.ones((64, 784))
    first, second, last = (nnx.Linear(*n, rngs=rngs) for n in [(784, 256), (256, 128), (128, 10)])
    digital = nnx.Sequential(first, nnx.sigmoid, second, nnx.sigmoid, last)
    model = ja.nnx.convert(digital, ja.presets.training_tile, rngs=rngs)
    model(x).block_until_ready()
    yield
    tx = ja.optim.sgd(0.05, ja.presets.gokmen_vlasov, key=key)

    def loss(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), x[:, 0].astype(int)).mean()

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer) -> None:
        optimizer.update(model, ja.nnx.grad(loss)(model))

    step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))
    jax.block_until_ready(nnx.state(model))
    yield
    model = ja.nnx.convert(digital, ja.presets.inference_tile, rngs=rngs)
    model.eval()
    chip = ja.inference.drift(model, seconds=3600, key=key, memory=ja.presets.pcm_memory)
    jax.block_until_ready(nnx.state(chip))
    yield


def theirs() -> Iterator[None]:
    """Go through the same stages in aihwkit."""
    import torch
    from aihwkit_networks import build, trainer

    yield
    model, x = build("mlp", "GokmenVlasovPreset"), torch.ones(64, 784)
    model(x)
    yield
    trainer(model, 0.05)(x, x[:, 0].long())
    yield
    build("mlp", "StandardHWATrainingPreset").eval().drift_analog_weights(3600)
    yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aihwkit", help="the Python that has aihwkit; without it, it is left out")
    parser.add_argument("--run", choices=("ours", "theirs"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        ends = [time.perf_counter(), *(time.perf_counter() for _ in globals()[options.run]())]
        return print(json.dumps([end - start for start, end in itertools.pairwise(ends)]))
    print(f"Seconds, in the middle one of three new processes\n\n| | {' | '.join(STAGES)} | All |")
    print("| --- " * (len(STAGES) + 2) + "|")
    contenders = {"jaxanalog": (sys.executable, "ours"), "aihwkit": (options.aihwkit, "theirs")}
    for name, (python, which) in contenders.items():
        if python:
            runs = (subprocess.check_output([python, __file__, "--run", which]) for _ in range(3))
            seconds = sorted(map(json.loads, runs), key=sum)[1]
            print(f"| {name} | {' | '.join(f'{s:.1f}' for s in (*seconds, sum(seconds)))} |")


if __name__ == "__main__":
    main()

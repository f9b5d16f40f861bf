"""Check that a change to the code changes no result.

    python benchmarks/same_bits.py record FILE    # Before the change.
    python benchmarks/same_bits.py check FILE     # After it, on the same machine.

Each case runs a preset, an algorithm, a memory or a tile's effect with fixed keys, through public
names alone. The file holds a hash of each case's results. `--only TEXT` chooses cases by name.
"""

import argparse
import functools
import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

import jaxanalog as ja

KEY = jax.random.key(0)
X, W, IMAGES = (
    np.random.default_rng(seed).normal(scale=0.4, size=shape).astype(np.float32)
    for seed, shape in enumerate([(6, 12), (12, 5), (2, 6, 6, 2)])
)
TRAINING, INFERENCE = ja.presets.training_tile, ja.presets.inference_tile
TRANSFERS = ("tiki_taka", "buffered_transfer", "ttv2", "chopped_ttv2", "agad")
MEMORIES = ("PCM", "Hermes", "CMOReRAM", "WanReRAM", "StateIndependent")
TILES = {
    "training": TRAINING,
    "inference": INFERENCE,
    "split": INFERENCE.replace(max_inputs=8, max_outputs=4, out_scale="column"),
    "weight noise": INFERENCE.replace(weight_noise=ja.WeightNoise(additive=0.05)),
    "sliced": ja.TileConfig(
        forward=ja.IO(out_noise=0.02), slicing=ja.Slicing(bits=8, levels=(8, 16))
    ),
    "wires": ja.TileConfig(wires=ja.Wires(row_ohms=10.0, column_ohms=10.0)),
}


def pulsed_tile(device: Any) -> Any:
    """Return the weights and reads of a bare tile after one update."""
    state = ja.tile.init(KEY, W / 2, TRAINING, device)
    y = ja.tile.forward(KEY, state, X)
    state = ja.tile.update(KEY, state, X, y, 0.1)
    return state.weights, y, ja.tile.backward(KEY, state, y)


def trained_nnx(layer: Any, tx: Any, x: Any = X, traces: bool = True) -> Any:
    """Return the losses of three steps of an NNX layer, and its last kernel."""
    optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)

    @nnx.jit
    def step(layer: Any, optimizer: Any) -> Any:
        both = ja.nnx.value_and_grad(lambda layer: jnp.mean((layer(x) - 1) ** 2), traces=traces)
        loss, grads = both(layer)
        optimizer.update(layer, grads)
        return loss

    return [step(layer, optimizer) for _ in range(3)], layer.kernel[...]


def linear(tile: ja.TileConfig) -> Any:
    """Return a small NNX layer."""
    return ja.nnx.AnalogLinear(12, 5, tile=tile, rngs=nnx.Rngs(0))


def in_memory(algorithm: str) -> Any:
    """Train a layer with an in-memory algorithm."""
    rate = optax.sgd(0.5) if algorithm == "mixed_precision" else 0.5
    tx = getattr(ja.optim, algorithm)(rate, ja.presets.reram_sb, key=KEY)
    return trained_nnx(linear(TRAINING), tx)


def convolution() -> Any:
    """Train a convolution with enough devices for the fast engine."""
    layer = ja.nnx.AnalogConv(2, 128, (3, 3), tile=TRAINING, rngs=nnx.Rngs(0))
    return trained_nnx(layer, ja.optim.sgd(20.0, ja.presets.ecram, key=KEY), IMAGES)


def deployed(tile: ja.TileConfig, memory: Any) -> Any:
    """Train a layer hardware-aware, then read it after a day on a memory."""
    layer = linear(tile)
    trained = trained_nnx(layer, ja.optim.hardware_aware(optax.sgd(0.1)), traces=False)
    layer.eval()
    if tile.input_range:
        layer = ja.inference.calibrate(layer, X)
    chip = ja.nnx.drift(ja.nnx.program(layer, memory, key=KEY), seconds=86400.0, key=KEY)
    return trained, chip(X), ja.inference.conductances(chip)


def drifted_tile(memory: Any) -> Any:
    """Read a bare tile after a day on a memory."""
    state = ja.tile.program(KEY, ja.tile.init(KEY, W, INFERENCE), memory)
    return ja.tile.forward(KEY, ja.tile.drift(KEY, state, 86400.0), X)


def converted_linen() -> Any:
    """Differentiate a converted Linen model, and read it after an hour on PCM."""
    digital = nn.Sequential([nn.Dense(7), jnp.tanh, nn.Dense(3)])
    model, variables = ja.linen.convert(digital, INFERENCE, digital.init(KEY, X), X)
    rngs = {"noise": KEY}

    def loss(params: Any) -> Any:
        return model.apply(variables | {"params": params}, X, rngs=rngs).sum()

    grads = ja.traces.dense(jax.jit(ja.grad(loss))(variables["params"]))
    chip = ja.linen.drift(model, variables, seconds=3600.0, key=KEY, memory=ja.presets.pcm_memory)
    return grads["layers_0"]["kernel"], model.apply(chip, X, rngs=rngs)


def cases() -> dict[str, Callable[[], Any]]:
    """Return each case's function, by name."""
    found: dict[str, Callable[[], Any]] = {"convolution": convolution, "linen": converted_linen}
    for name in ja.presets.__all__:
        preset = getattr(ja.presets, name)
        if isinstance(preset, ja.devices.Device | ja.cells.Cell):
            found[f"preset/{name}"] = functools.partial(pulsed_tile, preset)
    for name in ("sgd", *TRANSFERS, "mixed_precision"):
        found[f"algorithm/{name}"] = functools.partial(in_memory, name)
    for name in MEMORIES:
        found[f"memory/{name}"] = functools.partial(drifted_tile, getattr(ja.memories, name)())
    for name, tile in TILES.items():
        found[f"tile/{name}"] = functools.partial(deployed, tile, ja.presets.pcm_memory)
    return found


def digest(results: Any) -> str:
    """Return a hash of the bits of some arrays, which must all be finite."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(results)]
    assert all(np.isfinite(array).all() for array in arrays)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", default="", help="run the cases whose names have this text")
    options = parser.parse_args()
    found = {name: digest(case()) for name, case in cases().items() if options.only in name}
    if not found:
        parser.error(f"--only is {options.only!r}; choose from {', '.join(cases())}")
    if options.action == "record":
        options.file.write_text(json.dumps(found, indent=1))
        return 0
    recorded = json.loads(options.file.read_text())
    changed = [name for name in found if found[name] != recorded.get(name)]
    print(
        f"{len(found) - len(changed)} of {len(found)} cases have the same bits", *changed, sep="\n"
    )
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())

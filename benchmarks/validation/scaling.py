"""The formulas of docs/how-to/scaling.md, against the compiler's figures on 8 simulated devices.

PYTHONPATH=tests/helpers python benchmarks/validation/scaling.py
"""

import functools
import math

import jax

jax.config.update("jax_num_cpu_devices", 8)

import numpy as np  # noqa: E402
import trainers  # noqa: E402
from jax.sharding import NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

import jaxanalog as ja  # noqa: E402

DEVICES, LAYERS, TILE = 8, 3, 64
STATE = {
    "hardware_aware": 12,
    "sgd": 20,
    "mixed_precision": 28,
    "tiki_taka": 40,
    "buffered_transfer": 44,
    "ttv2": 52,
    "chopped_ttv2": 53,
    "agad": 61,
}
"""Bytes for each weight: with Adam, or on devices that keep no more than their steps and bounds."""


def traffic(way, method, width, rows):
    """Return the bytes that a device receives in a step. The first layer needs no input errors."""
    if way == "tile":
        return 12 * rows * width * (LAYERS - 1)
    is_dense = method == "hardware_aware" or (method, way) == ("mixed_precision", "auto")
    return 4 * LAYERS * (width**2 if is_dense else rows * 2 * width)


def compiled(way, method, width, rows):
    io = ja.presets.training_tile.forward.replace(bound_management=None)
    tile = ja.TileConfig(forward=io, backward=io, max_inputs=TILE, max_outputs=TILE)
    names = ((None, "model") if way == "tile" else None,) * LAYERS
    trainer = trainers.Trainer("nnx", method, tile, names=names, width=width)
    if method == "hardware_aware":
        trainer.tx = ja.optim.hardware_aware(trainers.optax.adam(0.01), max_weight=1.0)
    step, spec = trainer.step, P() if way == "tile" else P("data")
    if way == "tile":
        state = trainers.annotated_start(trainer, mesh := trainers.mesh_of("auto", model=DEVICES))
    else:
        mesh = trainers.mesh_of(way, data=DEVICES)
        state = jax.device_put(trainer.start(), NamedSharding(mesh, P()))
    if way == "shard_map":
        named = functools.partial(step, axis_name="data")
        step = jax.shard_map(named, mesh=mesh, in_specs=(P(), spec, spec), out_specs=P())
    with jax.set_mesh(mesh):
        data = jax.device_put(trainers.batch(0, rows, width), spec)
        return jax.jit(step, donate_argnums=0).lower(state, *data).compile(), data


def check(way, method, width, rows):
    step, data = compiled(way, method, width, rows)
    memory, weights = step.memory_analysis(), LAYERS * width**2 / (DEVICES if way == "tile" else 1)
    state = (memory.argument_size_in_bytes - trainers.held_bytes(data)[0]) / weights
    sizes = {"pred": 1, "f32": 4, "s32": 4, "u32": 4, "s8": 1}
    sent = sum(sizes[kind] * math.prod(shape) for _, kind, shape in trainers.collectives(step))
    ratios = np.array([state / STATE[method], sent / traffic(way, method, width, rows)])
    print(
        f"{way:9} {method:17} {width:5} {rows:4} {state:6.1f}"
        f" {memory.temp_size_in_bytes / weights:6.1f} {sent:11,} {ratios[0]:6.2f} {ratios[1]:6.2f}",
        flush=True,
    )
    return ratios


if __name__ == "__main__":
    print(
        "Bytes for each weight that a device holds, and bytes that it receives, over the formulas'"
    )
    print("way       method            width rows  state   work    received  state  received")
    cases = [(way, method, 512, 64) for method in STATE for way in ("shard_map", "tile")]
    for method in ("sgd", "mixed_precision", "hardware_aware"):
        cases += [
            ("auto", method, 512, 64),
            ("shard_map", method, 1024, 32),
            ("tile", method, 1024, 32),
        ]
    found = np.array([check(*case) for case in cases])
    assert (abs(found - 1) < 0.1).all()

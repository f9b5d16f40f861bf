"""How a step's time and memory grow at ten times the job, and what a 4096x4096 layer needs."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from training_step import peak_mebibytes
from workloads import time_steps

import jaxanalog as ja
from jaxanalog._src.cli.learners import NnxNetwork

KEY = jax.random.key(0)
ROUNDS = 9


class Job(NamedTuple):
    """Square layers under a scan, each on one tile."""

    batch: int = 64
    width: int = 256
    layers: int = 2
    length: int = 31


LARGER = {
    "Batch": Job(batch=640),
    "Weights": Job(width=810),
    "Layers": Job(layers=20),
    "Pulse length": Job(length=310),
}


def hardware(method: str, length: int) -> tuple[ja.TileConfig, optax.GradientTransformation]:
    """Return the tiles and the optimizer. Trains have their full length."""
    if method == "hardware_aware":
        return ja.presets.inference_tile, ja.optim.hardware_aware(optax.sgd(0.05))
    pulses = ja.Pulses(max_length=length, length_management=False)
    tx = getattr(ja.optim, method)(0.05, ja.presets.reram_sb, key=KEY, pulses=pulses)
    return ja.presets.training_tile.replace(max_inputs=None, max_outputs=None), tx


def prepared(method: str, job: Job) -> tuple[Callable[[], float], float]:
    """Return a function that times a few steps, and the MiB of state and temporaries by XLA."""
    (tile, tx), keys = hardware(method, job.length), jax.random.split(KEY, job.layers)
    kernels = jax.random.normal(KEY, (job.layers, job.width, job.width)) / job.width**0.5
    params = jax.vmap(lambda key, w: ja.tile.init(key, w, tile))(keys, kernels)
    x, labels = jax.random.normal(KEY, (job.batch, job.width)), jnp.arange(job.batch) % 10

    def loss(params: ja.tile.TileState) -> jax.Array:
        def layer(x: jax.Array, own: tuple) -> tuple[jax.Array, None]:
            return x + jnp.tanh(ja.tile.mvm(*own, x)) / job.layers, None

        logits = jax.lax.scan(layer, x, (keys, params))[0]
        return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(chip: tuple) -> tuple:
        updates, state = tx.update(ja.grad(loss)(chip[0]), chip[1], chip[0])
        return optax.apply_updates(chip[0], updates), state

    chips, corner = [(params, tx.init(params))], np.array(kernels[0, :64])
    program = jax.jit(step, donate_argnums=0).lower(chips[0]).compile()

    def milliseconds() -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            chips[0] = jax.block_until_ready(program(chips[0]))
            times.append(time.perf_counter() - start)
        moved = np.abs(chips[0][0].weights[0, :64] - corner).max()
        if not (moved > 0 or (method == "agad" and moved == 0)):  # AGAD first gathers a baseline.
            raise SystemExit(f"{method} did not train on {job}")
        return 1e3 * np.median(times[1:])  # The first fills the caches.

    memory = program.memory_analysis()
    return milliseconds, (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**20


def large_layer() -> float:
    """Train one layer on 64 tiles for three steps, and return the seconds of the last."""
    layer = ja.nnx.AnalogLinear(4096, 4096, tile=ja.presets.training_tile, rngs=nnx.Rngs(0))
    learner = NnxNetwork(layer).learner(ja.optim.agad(0.05, ja.presets.reram_sb, key=KEY), KEY)
    batches = [(jax.random.normal(KEY, (64, 4096)), jnp.arange(64))] * 3
    return time_steps(learner.step, batches)[-1][0]


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print(f"AGAD on 4096x4096: {large_layer():.1f} s a step, peak {peak_mebibytes():.0f} MiB")
    print(f"\nTime and memory at ten times the size, as multiples of {Job()}\n")
    print(f"| Method | Its ms and MiB | {' | '.join(LARGER)} |\n{'| --- ' * 6}|")
    for method in ("sgd", "agad", "hardware_aware"):
        pulsed = method != "hardware_aware"
        jobs = [Job(), *(job for job in LARGER.values() if pulsed or job.length == Job().length)]
        timers, sizes = zip(*(prepared(method, job) for job in jobs), strict=True)
        times = np.array([[timer() for timer in timers] for _ in range(ROUNDS)])  # They take turns.
        growths = zip(np.median(times / times[:, :1], 0), np.divide(sizes, sizes[0]), strict=True)
        cells = [f"{np.median(times[:, 0]):.3g}, {sizes[0]:.1f}"]
        cells += [f"{time:.1f}, {size:.1f}" for time, size in growths][1:] + [""] * (not pulsed)
        print(f"| `{method}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

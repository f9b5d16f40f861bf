"""How a step's time and memory grow at ten times the job, and what a 4096x4096 layer needs."""

import time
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


def measure(method: str, job: Job, steps: int = 5) -> tuple[float, float]:
    """Return a step's median milliseconds, and its MiB of state and temporaries by XLA's count."""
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

    chip, seconds, corner = (params, tx.init(params)), [], np.array(kernels[0, :64])
    program = jax.jit(step, donate_argnums=0).lower(chip).compile()
    for _ in range(1 + steps):
        start = time.perf_counter()
        chip = jax.block_until_ready(program(chip))
        seconds.append(time.perf_counter() - start)
    moved = np.abs(chip[0].weights[0, :64] - corner).max()
    if not (moved > 0 or (method == "agad" and moved == 0)):  # AGAD first gathers a baseline.
        raise SystemExit(f"{method} did not train on {job}")
    memory = program.memory_analysis()
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return 1e3 * np.median(seconds[1:]), size / 2**20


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
        base = np.array(measure(method, Job()))
        cells = [f"{base[0]:.3g}, {base[1]:.1f}"]
        for job in LARGER.values():
            is_idle = method == "hardware_aware" and job.length != Job().length
            cells.append("" if is_idle else "{:.1f}, {:.1f}".format(*measure(method, job) / base))
        print(f"| `{method}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

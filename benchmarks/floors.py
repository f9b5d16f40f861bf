"""The bytes that a step moves, the random numbers that it needs, and the time that those take.

Bytes are XLA's count of the step's arguments, results and temporaries, each of which is touched at
least once. Random numbers are counted while one step runs: a draw for each noise of each output
conversion, for each noisy weight, for each line in each slot of the rows' trains, and for each
noise of each device that gets a pulse. The floor is the longer of the two times, at the rates of a
plain copy of that size and of the generator alone. It leaves out all arithmetic.
"""

import timeit
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from trainees import flattened

import jaxanalog as ja
from jaxanalog._src.base import prng
from jaxanalog._src.cli import learners
from jaxanalog._src.write.pulses import engine

COLUMNS = ("MB moved", "Random numbers, thousands", "Their times, ms", "Floor, ms")
Batch = tuple[jax.Array, jax.Array]


def bytes_moved(model: nnx.Module, optimizer: nnx.Optimizer, batch: Batch) -> int:
    """Return the bytes of a step's arguments, results and temporaries."""
    step, arrays = flattened(model, optimizer)
    sizes = step.lower(arrays, *batch).compile().memory_analysis()
    changed = sum(a.nbytes for a in jax.tree.leaves(nnx.state(model, nnx.Param)))
    return sizes.argument_size_in_bytes + changed + sizes.temp_size_in_bytes


def random_numbers(model: nnx.Module, optimizer: nnx.Optimizer, batch: Batch) -> float:
    """Take one step, and return the draws that it needed."""
    drawn, updated = [], engine.platforms.updated

    def counting(walk: Callable, state: dict, target: engine.Target, source: tuple) -> dict:
        new, device = updated(walk, state, target, source), target.device
        count = (new["w"] != state["w"]).sum() * (
            bool(device.cycle_noise) + bool(device.write_noise)
        )
        if isinstance(source, engine.Trains):
            count += source.slots.sum() * (source.inputs.size + source.outputs.size)
        jax.debug.callback(drawn.append, count)
        return new

    jax.clear_caches()
    with mock.patch.object(engine.platforms, "updated", counting):
        _, counts = ja.costs.counted(learners.train_step)(model, optimizer, *batch)
        jax.effects_barrier()
    layers = ja.models.layers(model)
    tile = next(iter(layers.values())).tile  # A row has one kind of tile.
    outputs = sum(n for name, n in counts.total.items() if name.startswith("output_conversions"))
    drawn.append(outputs * (bool(tile.forward.out_noise) + bool(tile.forward.read_noise)))
    weights = jax.tree.leaves(nnx.state(model, ja.nnx.AnalogParam))
    return float(np.sum(drawn)) + bool(tile.weight_noise) * sum(w.size for w in weights)


def seconds(function: Callable, argument: jax.Array) -> float:
    """Return the least time of a function whose result takes its argument's place in memory."""
    compiled, held = jax.jit(function, donate_argnums=0), [argument]

    def call() -> None:
        held[0] = compiled(held[0]).block_until_ready()

    return min(timeit.repeat(call, number=1, repeat=30))


def cells(model: nnx.Module, optimizer: nnx.Optimizer, batch: Batch) -> list[str]:
    """Return a row's cells under `COLUMNS`."""
    moved, draws = bytes_moved(model, optimizer, batch), random_numbers(model, optimizer, batch)
    seed, pairs = prng.seeds(jax.random.key(0)), jnp.zeros(int(draws) // 2, jnp.uint32)
    times = [
        seconds(jnp.negative, jnp.zeros(moved // 8)),  # It reads and writes each float.
        seconds(lambda a: jnp.bitwise_xor(*prng.threefry(seed, a, 0, prng.QUICK)), pairs),
    ]
    each = ", ".join(f"{1e3 * time:.2f}" for time in times)
    return [f"{moved / 1e6:.1f}", f"{draws / 1e3:,.0f}", each, f"{1e3 * max(times):.2f}"]

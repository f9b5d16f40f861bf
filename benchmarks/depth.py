"""How compile time grows with depth, and what each memory strategy needs on a scanned stack."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxanalog as ja

DEPTHS = (12, 120)
KEY = jax.random.key(0)
METHODS = {
    "hardware-aware": (ja.presets.inference_tile, ja.optim.hardware_aware(optax.sgd(0.1))),
    "in memory": (ja.presets.training_tile, ja.optim.sgd(0.1, ja.presets.gokmen_vlasov, key=KEY)),
}


class Block(nnx.Module):
    """Two layers."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.down(nnx.gelu(self.up(x)))


class Scanned(nnx.Module):
    def __init__(self, layers: int, width: int, rngs: nnx.Rngs) -> None:
        stack = nnx.vmap(lambda rngs: Block(width, rngs))
        self.blocks = nnx.split_rngs(splits=layers // 2)(stack)(rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)


def unrolled(layers: int, width: int, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(*(Block(width, rngs) for _ in range(layers // 2)))


def compiled(
    make: Callable[..., nnx.Module], layers: int, x: jax.Array, method: str, saving: ja.Saving
) -> tuple[Any, float]:
    """Return a compiled training step, and the seconds that tracing and compiling it took."""
    (tile, tx), rngs = METHODS[method], nnx.Rngs(0)
    model = ja.nnx.convert(make(layers, x.shape[1], rngs), tile, rngs=rngs)
    graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def step(state: nnx.State, x: jax.Array) -> nnx.State:
        model, optimizer = nnx.merge(graph, state)
        options = {"saving": saving, "traces": method == "in memory"}
        optimizer.update(model, ja.nnx.grad(lambda model: (model(x) ** 2).mean(), **options)(model))
        return nnx.state((model, optimizer))

    jax.clear_caches()
    start = time.perf_counter()
    program = jax.jit(step, donate_argnums=0).lower(state, x).compile()
    return program, time.perf_counter() - start


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    print("Temporary memory of a step: 24 scanned layers, 256 and 1,024 wide, on 4,096 rows")
    for method in METHODS:
        for saving in (ja.Saving(), ja.Saving(recompute=True)):
            program, _ = compiled(Scanned, 24, jnp.ones((4096, 256)), method, saving)
            size = program.memory_analysis().temp_size_in_bytes / 2**20
            print(f"  {method}, {saving}: {size:.0f} MiB", flush=True)
    print(f"Seconds to trace and compile a step, for {DEPTHS} layers, 32 and 128 wide")
    for make in (Scanned, unrolled):
        for method in METHODS:
            few, many = (
                compiled(make, n, jnp.ones((16, 32)), method, ja.Saving())[1] for n in DEPTHS
            )
            name = make.__name__.lower()
            print(f"  {name}, {method}: {few:.1f} and {many:.1f}, or {many / few:.1f}x", flush=True)


if __name__ == "__main__":
    main()

"""The standard product error of Rasch et al., Nat. Commun. 14, 5282 (2023).

A 512x512 tile has weights from N(0, 0.246^2), clipped at 1, and inputs uniform in [-1, 1]. The
error is the mean norm of the outputs' errors over the mean norm of the exact outputs.
"""

import sys

import jax
import jax.numpy as jnp

import jaxanalog as ja

AIHWKIT = {"Unprogrammed": 6.6, "Programmed": 11.3, "After an hour": 14.0, "After a year": 19.6}
TOLERANCE = 0.03


def error(chip: ja.tile.TileState, key: jax.Array, x: jax.Array) -> jax.Array:
    exact = jnp.matmul(x, chip.weights, precision="highest")
    miss = ja.tile.forward(key, chip, x) - exact
    return 100 * jnp.linalg.norm(miss, axis=1).mean() / jnp.linalg.norm(exact, axis=1).mean()


def main() -> int:
    w_key, x_key, key = jax.random.split(jax.random.key(0), 3)
    w = (0.246 * jax.random.normal(w_key, (512, 512))).clip(-1, 1)
    x = jax.random.uniform(x_key, (1000, 512), minval=-1)
    tile = ja.tile.init(None, w, ja.presets.inference_tile.replace(input_range=ja.InputRange()))
    options, memory = {"key": key, "chips": 4, "data": x, "progress": False}, ja.presets.pcm_memory
    tables = [
        ja.sweep(error, tile, **options),
        ja.sweep(error, tile, memory, **options),
        ja.sweep(error, tile, memory, seconds=[3600, 365 * 86_400], **options),
    ]
    ours = [mean for table in tables for mean in table["mean"]]
    print("| State | jaxanalog, % | aihwkit, % |\n| --- | --- | --- |")
    for (name, theirs), mean in zip(AIHWKIT.items(), ours, strict=True):
        print(f"| {name} | {mean:.1f} | {theirs} |")
    return int(
        any(not abs(a / b - 1) <= TOLERANCE for a, b in zip(ours, AIHWKIT.values(), strict=True))
    )


if __name__ == "__main__":
    sys.exit(main())

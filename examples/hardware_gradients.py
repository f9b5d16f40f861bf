"""How far rounding moves the hardware's gradients from finite differences of the mean loss.

A random network of two 64x64 layers on PCM, after a day, is compared with its digital twin. Both
estimates use the same chips. The differences are central, over a tenth of an e-fold each way.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxanalog as ja

FIELDS = {"forward.adc_bound": 4.0, "forward.out_noise": 0.05, "memory.drift_scale": 1.0}
STEP = 0.1


def loss(tiles: list[ja.tile.TileState], key: jax.Array, x: jax.Array) -> jax.Array:
    y = x
    for tile, own in zip(tiles, jax.random.split(key), strict=True):
        x, y = jnp.tanh(x @ tile.weights), jnp.tanh(ja.tile.forward(own, tile, y))
    return jnp.mean((y - x) ** 2)


def main() -> None:
    w_key, x_key, key = jax.random.split(jax.random.key(0), 3)
    weights, x = jax.random.normal(w_key, (2, 64, 64)) / 8, jax.random.normal(x_key, (512, 64))
    memory, options = ja.presets.pcm_memory, {"key": key, "seconds": 86_400, "data": [x]}
    print("| ADC bits |", " | ".join(f"`{name}`" for name in FIELDS), "|")
    print("| --- " * (len(FIELDS) + 1) + "|")
    for bits in (None, 8, 6, 5, 4):
        io = ja.IO(adc_bits=bits, adc_bound=4, out_noise=0.05)
        tiles = [ja.tile.init(None, w, ja.TileConfig(forward=io)) for w in weights]
        table = ja.design.gradients(loss, tiles, memory, fields=list(FIELDS), chips=64, **options)
        cells = []
        for name, value in FIELDS.items():
            over = {name: value * np.exp([-STEP, STEP])}
            swept = ja.sweep(loss, tiles, memory, over=over, chips=64, progress=False, **options)
            difference = np.diff(swept["mean"])[0] / (2 * STEP)
            cells += [f"{1e3 * value * table.at(name)[0]:.3g} ({1e3 * difference:.3g})"]
        print(f"| {bits or 'No rounding'} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()

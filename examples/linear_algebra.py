"""The error of a Fourier transform and of an iterative solve, against the output noise."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxanalog as ja

SIZE, STEP, NOISES = 32, 0.5, [0, 0.001, 0.01, 0.1]
SYSTEM = 1.5 * np.eye(SIZE) + (np.eye(SIZE, k=1) + np.eye(SIZE, k=-1)) / 2


def transform_error(dft: ja.AnalogMatrix, key: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.mean(jnp.abs(dft.with_key(key) @ x - jnp.fft.fft(x, axis=0)) ** 2) ** 0.5


def solve_error(matrix: ja.AnalogMatrix, key: jax.Array, b: jax.Array) -> jax.Array:
    def richardson(x: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        return x + STEP * (b - matrix.with_key(key) @ x), None

    x, _ = jax.lax.scan(richardson, 0 * b, jax.random.split(key, 60))
    return jnp.mean((x - np.linalg.inv(SYSTEM) @ b) ** 2) ** 0.5


def main() -> None:
    key, x_key = jax.random.split(jax.random.key(0))
    tile, x = ja.TileConfig(forward=ja.IO(out_noise=0.01)), jax.random.normal(x_key, (SIZE, 100))
    settled = np.mean(STEP**2 / (1 - (1 - STEP * np.linalg.eigvalsh(SYSTEM)) ** 2)) ** 0.5
    options = {"key": key, "chips": 16, "over": {"forward.out_noise": NOISES}, "data": [x]}
    print("| `out_noise` |", " | ".join(map(str, NOISES)), "|")
    print("| --- " * (len(NOISES) + 1) + "|")
    for name, error, values, gain in [
        ("DFT", transform_error, np.fft.fft(np.eye(SIZE)), 2**0.5),
        ("Solve", solve_error, SYSTEM, settled),
    ]:
        table = ja.sweep(error, ja.AnalogMatrix(values, tile), progress=False, **options)
        cells = (f"{e:.3g} ({gain * n:.3g})" for e, n in zip(table["mean"], NOISES, strict=True))
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()

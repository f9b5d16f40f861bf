"""Compare the exact IR drop with badcrossbar's, in result and in time, and measure its memory.

Needs `pip install --no-deps badcrossbar pathvalidate sigfig sortedcontainers`.
"""

import logging
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
from training_step import peak_mebibytes

import jaxanalog as ja

CASES = [(2, 3, 1e-2, 5, 0), (37, 90, 1e-4, 1, 3), (200, 64, 1e-3, 8, 2), (256, 190, 1e-4, 0.5, 4)]
"""Inputs, outputs, the largest conductance, and the ohms of a row's and of a column's segment."""


def theirs(g: np.ndarray, volts: np.ndarray, row_ohms: float, column_ohms: float) -> np.ndarray:
    with warnings.catch_warnings(record=True):  # It warns that it cannot plot.
        import badcrossbar
    logging.disable(logging.INFO)
    wires = {"r_i_word_line": row_ohms, "r_i_bit_line": column_ohms}
    solution = badcrossbar.compute(volts.T, 1 / g, **wires, node_voltages=False, all_currents=False)
    return solution.currents.output


def ours(g: np.ndarray, volts: np.ndarray, row_ohms: float, column_ohms: float) -> np.ndarray:
    matrix = ja.circuits.effective_conductance(g, row_ohms=row_ohms, column_ohms=column_ohms)
    return volts @ np.asarray(matrix)


def drawn(inputs: int, outputs: int, largest: float, rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.uniform(0.01, 1, (inputs, outputs)) * largest, rng.uniform(0, 0.2, (rows, inputs))


def timed(solver, *arguments) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    return solver(*arguments), time.perf_counter() - start


def large_tile() -> str:
    g, volts = drawn(512, 512, 1e-4, 1)
    seconds = [timed(ours, g, volts, 1, 2)[1] for _ in range(2)]
    solve = peak_mebibytes()

    def total(g: jax.Array) -> jax.Array:
        return ja.circuits.effective_conductance(g, row_ohms=1, column_ohms=2).sum()

    jax.jit(jax.grad(total))(g).block_until_ready()
    return (
        f"512x512: {seconds[1]:.1f} s, first call {seconds[0]:.1f} s; the process peaks at"
        f" {solve:,.0f} MiB, and at {peak_mebibytes():,.0f} MiB with the gradient"
    )


def main() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(large_tile).result())
    arguments = (*drawn(256, 256, 1e-4, 1000), 1, 2)
    (result, first), *later = (timed(ours, *arguments) for _ in range(6))
    (expected, slow), fast = timed(theirs, *arguments), np.median([t for _, t in later])
    print(
        f"256x256, 1,000 inputs: badcrossbar {slow:.1f} s, jaxanalog {fast:.2f} s"
        f" ({slow / fast:.0f} times); first call {first:.1f} s ({slow / first:.0f} times)"
    )
    errors = {"256x256": np.abs(result / expected - 1).max()}
    for inputs, outputs, largest, *wires in CASES:
        g, _ = drawn(inputs, outputs, largest, 0)
        result, expected = (solver(g, np.eye(inputs), *wires) for solver in (ours, theirs))
        errors[f"{inputs}x{outputs}"] = np.abs(result / expected - 1).max()
    print("Largest relative errors:", ", ".join(f"{k} {v:.1e}" for k, v in errors.items()))
    if not all(error < 1e-4 for error in errors.values()):
        raise SystemExit("The results differ by more than 1e-4.")


if __name__ == "__main__":
    main()

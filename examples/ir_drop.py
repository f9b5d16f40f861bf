"""Where the approximate IR drop stops being good: its error beside the exact circuit's effect.

Weights are from N(0, 0.246^2), clipped at 1, on pairs of up to 25 uS. Inputs are uniform in
[-1, 1]. The figure is written to the file that is named, or to ir_drop.png.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import jaxanalog as ja

G_MAX = 25e-6
LOADS = np.geomspace(0.01, 100, 17)
"""The size squared, times a segment's resistance, times `G_MAX`."""


def errors(w: np.ndarray, x: np.ndarray, load: float, rows: int) -> tuple[float, float]:
    """Return the RMS errors of ideal wires and of the approximation, over the RMS exact output."""
    ohms = load / (len(w) ** 2 * G_MAX)
    pair = G_MAX * np.maximum([w, -w], 0)
    plus, minus = ja.circuits.effective_conductance(pair, row_ohms=rows * ohms, column_ohms=ohms)
    exact = x @ (plus - minus) / G_MAX
    # The approximation has the first input nearest to the outputs, and the circuit the last.
    tile = ja.tile.init(None, w[::-1], ja.TileConfig(forward=ja.IO(ir_drop=1)))
    tile = ja.inference.override(tile, {"forward.wire_conductance": 1 / (ohms * G_MAX)})
    models = x @ w, ja.tile.forward(None, tile, x[:, ::-1])
    return tuple(float(np.linalg.norm(y - exact) / np.linalg.norm(exact)) for y in models)


def main() -> None:
    rng = np.random.default_rng(0)
    plt.style.use("tableau-colorblind10")
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for rows, title in enumerate(["Ideal rows", "Rows like the columns"]):
        ax = axes[rows]
        for size, line in [(64, "--"), (256, "-")]:
            w = rng.normal(0, 0.246, (size, size)).clip(-1, 1)
            x = rng.uniform(-1, 1, (200, size))
            found = 100 * np.array([errors(w, x, load, rows) for load in LOADS]).T
            for n, name in enumerate(["Ideal wires", "Approximate"]):
                ax.loglog(LOADS, found[n], f"C{n}{line}", label=f"{name}, {size}x{size}")
                limits = np.exp(np.interp(np.log([1, 10]), np.log(found[n]), np.log(LOADS)))
                print(f"{title}, {size}x{size}, {name}: 1 % and 10 % at {limits.round(2)}")
        ax.set(
            title=title,
            xlabel="size² \N{MULTIPLICATION SIGN} ohms \N{MULTIPLICATION SIGN} largest conductance",
        )
        ax.grid(alpha=0.3)
    axes[0].set(ylabel="RMS error against the circuit (%)", ylim=(None, 300))
    axes[1].legend(loc="lower right")
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "ir_drop.png", dpi=110)


if __name__ == "__main__":
    main()

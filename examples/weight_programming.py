"""The weight-programming experiment of Rasch et al., Nat. Commun. 15, 7133 (2024).

A 20x20 tile learns a random target, one row a step, on devices with 20 states. TTv2 takes an error
in its fast array's reference for gradient; choppers cancel most of it, and AGAD all of it. This
prints the late weight error beside aihwkit 1.2.0's, and draws the curves.
"""

import argparse
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxanalog as ja

SIZE, STEPS, LATE, RATE = 20, 20_000, 15_000, 0.1
OFFSETS = (0.0, 0.1, 0.5)
AIHWKIT = {  # The mean of 4 seeds, for each offset.
    "SGD": (0.173,),
    "TTv2": (0.046, 0.058, 0.643),
    "Chopped TTv2": (0.045, 0.046, 0.072),
    "AGAD": (0.053, 0.051, 0.053),
}
TOLERANCE = 0.15

SLOW = ja.devices.SoftBounds(
    step=0.1,
    step_variation=0.3,
    asymmetry_variation=0.1,
    cycle_noise=0.3,
    cycle_noise_kind="additive",
    subtract_symmetry_point=True,
)
FAST = SLOW.replace(w_min_variation=0.3, w_max_variation=0.3)
PULSES = ja.Pulses(max_length=5)
TRANSFERS = {"pulses": PULSES, "fast_device": FAST, "fast_rate": 1.0, "threshold_rows": 200}
ALGORITHMS = {
    "SGD": functools.partial(ja.optim.sgd, pulses=PULSES),
    "TTv2": functools.partial(ja.optim.ttv2, **TRANSFERS),
    "Chopped TTv2": functools.partial(ja.optim.chopped_ttv2, **TRANSFERS, chop_probability=0.1),
    "AGAD": functools.partial(ja.optim.agad, **TRANSFERS, chop_period=10),
}


@functools.partial(jax.jit, static_argnums=0)
def errors(name: str, offset: float, key: jax.Array) -> jax.Array:
    """Return the RMS weight error after each step."""
    target_key, offset_key, input_key, chip_key = jax.random.split(key, 4)
    target = 0.3 * jax.random.normal(target_key, (SIZE, SIZE))
    params = ja.tile.init(None, jnp.zeros((SIZE, SIZE)))
    tx = ALGORITHMS[name](RATE, SLOW, key=chip_key)
    chip = params, tx.init(params)
    if name != "SGD":  # This is `reference_variation=offset`, without compiling for each offset.
        miss = offset * jax.random.normal(offset_key, (SIZE, SIZE))
        chip = ja.probe.set_hidden(chip, {"fast.symmetry_point": miss})

    def step(chip: tuple, x: jax.Array) -> tuple[tuple, jax.Array]:
        params, state = chip
        grads = ja.grad(lambda p: jnp.mean((ja.tile.mvm(None, p, x) - x @ target) ** 2) / 2)(params)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), jnp.sqrt(jnp.mean((params.weights - target) ** 2))

    return jax.lax.scan(step, chip, jax.random.normal(input_key, (STEPS, SIZE)))[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="weight_programming.png", help="the figure's file")
    parser.add_argument("--seeds", type=int, default=16, help="the runs that a curve averages")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error(f"--seeds is {options.seeds}; use at least 2")

    figure, misses = Figure(figsize=(11, 3.6), layout="constrained"), 0
    panels = figure.subplots(1, len(OFFSETS), sharey=True)
    print(
        "| Algorithm | Reference offset | Late error | Its spread | aihwkit |\n"
        + "| --- " * 5
        + "|"
    )
    for name, expected in AIHWKIT.items():
        for i, (panel, offset) in enumerate(zip(panels, OFFSETS, strict=True)):
            if i < len(expected):  # SGD has no fast array, so one curve serves for all.
                keys = map(jax.random.key, range(options.seeds))
                runs = np.array([errors(name, offset, key) for key in keys])
                curve, late = runs.mean(0), runs[:, LATE:].mean()
                spread = runs[:, LATE:].mean(1).std(ddof=1)
                misses += not abs(late / expected[i] - 1) <= TOLERANCE
                print(
                    f"| {name} | {offset} | {late:.3f} | {spread:.3f} | {expected[i]} |", flush=True
                )
            panel.semilogy(np.arange(50, STEPS, 100), curve.reshape(-1, 100).mean(1), label=name)
            panel.set(title=f"Reference offset {offset}", xlabel="Step")
    panels[0].set(ylabel="RMS weight error")
    panels[0].legend()
    figure.savefig(options.output, dpi=100)
    print(
        f"{misses} results are over {TOLERANCE:.0%} off aihwkit's. The figure is {options.output}"
    )
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())

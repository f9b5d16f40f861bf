"""Compare the fast engine with exact replay, for every device family that has a shortcut."""

import itertools
import sys
from typing import NamedTuple

import jax
import numpy as np

from jaxanalog import devices, presets
from jaxanalog._src.tile.contract import PATTERNS, TOLERANCE, engine_errors

FAMILIES = {
    "constant": devices.ConstantStep(),
    "soft bounds": devices.SoftBounds(),
    "soft bounds, additive noise, reference": devices.SoftBounds(
        cycle_noise=0, cycle_noise_kind="additive", reference_offset=0.2
    ),
    "linear, reversed": devices.LinearStep(slope_up=0.9, slope_down=0.4, reverse_up=True),
    "exponential": devices.ExponentialStep(amplitude_up=0.01, steepness_up=6),
    "exponential, as in ReRAM": presets.reram_es.replace(
        dict.fromkeys(
            [
                "step_variation",
                "asymmetry_variation",
                "w_min_variation",
                "w_max_variation",
                "write_noise",
            ]
        )
    ),
    "square root": devices.PowerStep(power=0.5),
    "cube": devices.PowerStep(power=3),
}


class Case(NamedTuple):
    family: str
    states: int
    cycle_noise: float
    pulses: float  # For each device, on average.
    pattern: str


QUICK = [
    Case(family, states, noise, pulses, pattern)
    for family, states, noise in [
        ("constant", 20, 0.3),
        ("soft bounds", 1000, 2.0),
        ("cube", 100, 0.3),
    ]
    for pulses, pattern in [(3, "mixed"), (60, "up, then down")]
]
GRID = [
    Case(*values)
    for values in itertools.product(
        FAMILIES, (20, 100, 1000), (0, 0.3, 2.0), (3, 12, 100), PATTERNS
    )
]


def errors(case):
    """Return the worst errors in the mean and in the standard deviation."""
    settings = {"step": 2 / case.states, "cycle_noise": case.cycle_noise, "asymmetry": 0.1}
    return engine_errors(FAMILIES[case.family].replace(settings), case.pulses, case.pattern)


def main(only=""):
    agreeing, chosen = 0, [family for family in FAMILIES if only in family]
    for family in chosen:
        cases = [case for case in GRID if case.family == family]
        results = np.array([errors(case) for case in cases])
        for name, column in zip(("mean", "standard deviation"), results.T, strict=True):
            print(
                f"Worst error in the {name}: {column.max():.2%}, for {cases[column.argmax()]}",
                flush=True,
            )
        agreeing += int((results < TOLERANCE).all(1).sum())
        jax.clear_caches()
    total = len(GRID) // len(FAMILIES) * len(chosen)
    print(f"{agreeing} of {total} cases agree within {TOLERANCE:.0%}")
    return agreeing < total or not chosen


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

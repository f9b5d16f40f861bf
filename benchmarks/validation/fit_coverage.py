"""How often the fits' 95 % intervals hold the truth, over many synthetic measurements."""

import argparse
import collections
import sys

import numpy as np
from measurements import FAMILIES, measure, measure_memory, memory_truth, truth
from scipy import stats

import jaxanalog as ja

SPREAD = {"step": 0.15, "asymmetry": 0.05, "w_min": 0.1, "w_max": 0.08}
CASES = {name: (name, {}) for name in FAMILIES} | {
    "SoftBounds, one noisy cycle": ("SoftBounds", {"cycles": 1, "read": 0.05, "cycle": 0.5}),
    "SoftBounds, no cycle noise": ("SoftBounds", {"cycle": 0.0}),
    "SoftBounds, additive noise": ("SoftBounds", {"additive": True}),
    "SoftBounds, 12 devices": ("SoftBounds", {"cycles": 1, "devices": 12, **SPREAD}),
}


def covered(case, seed):
    """Return whether each interval holds its truth."""
    if case == "Memory":
        found = ja.fit.memory(measure_memory(seed)).estimates
        return {
            f"{k.split()[0]} {i % 3}": v.low <= memory_truth(k) <= v.high
            for i, (k, v) in enumerate(found.items())
        }
    family, options = CASES[case]
    known = truth(family, **{k: options[k] for k in ("cycle", "read") if k in options})
    known |= {f"{name}_variation": options[name] for name in SPREAD if name in options}
    found = ja.fit.device(measure(family, seed, **options), family=family, progress=False).estimates
    return {name: found[name].low <= value <= found[name].high for name, value in known.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100, help="the measurements of each case")
    parser.add_argument("--only", default="", help="run the cases whose names have this text")
    options, failures = parser.parse_args(), 0
    least = stats.binom.ppf(1e-3, options.sets, 0.93) / options.sets
    print(f"| Case | Coverage | Lowest, of at least {least:.0%} |\n| --- | --- | --- |")
    for case in (name for name in [*CASES, "Memory"] if options.only in name):
        hits = collections.defaultdict(list)
        for seed in range(options.sets):
            for name, is_held in covered(case, seed).items():
                hits[name].append(is_held)
        shares = {name: np.mean(own) for name, own in hits.items()}
        worst = min(shares, key=shares.get)
        failures += shares[worst] < least
        print(
            f"| {case} | {np.mean(list(shares.values())):.1%} | {shares[worst]:.0%}, `{worst}` |",
            flush=True,
        )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

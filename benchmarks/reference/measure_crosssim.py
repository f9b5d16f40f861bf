"""Measure sliced products on CrossSim 3.2, and write `crosssim.json`.

PYTHONPATH=/a/checkout/of/cross-sim python measure_crosssim.py
"""

import json
from pathlib import Path

import numpy as np
from simulator import AnalogCore, CrossSimParameters

CHIPS = 200
ROUNDED = [
    {"offset": False, "slices": 2, "serial": None, "bits_per_pass": 1, "bounds": [3.1, 6.7]},
    {"offset": False, "slices": 4, "serial": "digital", "bits_per_pass": 1, "bounds": [4.3] * 4},
    {"offset": False, "slices": 2, "serial": "analog", "bits_per_pass": 3, "bounds": [3.1, 6.7]},
    {"offset": True, "slices": 2, "serial": "digital", "bits_per_pass": 2, "bounds": [7.9, 5.3]},
]
"""With a 5-bit ADC, whose bounds are listed from the most significant slice."""
NOISY = [
    {"offset": offset, "slices": slices, "g_min": g_min, "noise": 0.03}
    for offset, slices, g_min in [(False, 2, 0), (False, 4, 0.2), (True, 2, 0.2), (True, 4, 0)]
]
"""Conductances are shares of the largest."""


def core(w: np.ndarray, case: dict) -> AnalogCore:
    params = CrossSimParameters()
    params.core.style, params.core.weight_bits = "BITSLICED", 8
    params.core.bit_sliced.style = "OFFSET" if case["offset"] else "BALANCED"
    params.core.bit_sliced.num_slices = case["slices"]
    params.core.offset.style = "UNIT_COLUMN_SUBTRACTION"
    for mapping in (params.core.mapping.weights, params.core.mapping.inputs.mvm):
        mapping.percentile, mapping.min, mapping.max = None, -1.0, 1.0
    device = params.xbar.device
    device.infinite_on_off_ratio = not case.get("g_min")
    device.Rmin, device.Rmax = 1e4, 1e4 / (case.get("g_min") or 1e-9)
    if "noise" in case:
        error = device.programming_error
        error.enable, error.model, error.magnitude = True, "NormalIndependentDevice", case["noise"]
    else:
        params.xbar.adc.mvm.model = "SignMagnitudeADC"  # This replaces the object.
        dac, adc = params.xbar.dac.mvm, params.xbar.adc.mvm
        dac.model, dac.bits, dac.signed = "SignMagnitudeDAC", 5, True
        dac.input_bitslicing, dac.slice_size = bool(case["serial"]), case["bits_per_pass"]
        adc.bits, adc.signed = 5, True
        adc.adc_per_ibit = case["serial"] == "digital"
        adc.calibrated_range = np.array([[-bound, bound] for bound in case["bounds"][::-1]])
    return AnalogCore(w.T, params=params)


def main() -> None:
    rng = np.random.default_rng(0)
    np.random.seed(0)  # CrossSim draws from NumPy's global generator.
    q, codes = rng.integers(-127, 128, (32, 6)), rng.integers(-15, 16, (4, 32))
    w, x = q / 127, codes / 15

    def product(case: dict) -> np.ndarray:
        return np.asarray(core(w, case) @ x.T, float).T

    rounded = [case | {"outputs": product(case).round(6).tolist()} for case in ROUNDED]
    noisy = []
    for case in NOISY:
        errors = np.array([np.mean((product(case) - x @ w) ** 2) for _ in range(CHIPS)])
        noisy += [case | {"mean_square": errors.mean(), "error": errors.std(ddof=1) / CHIPS**0.5}]
    found = {"weights": q.tolist(), "inputs": codes.tolist(), "rounded": rounded, "noisy": noisy}
    (Path(__file__).parents[2] / "tests/reference/crosssim.json").write_text(
        json.dumps(found) + "\n"
    )


if __name__ == "__main__":
    main()

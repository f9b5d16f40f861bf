"""Synthetic measurements, from equations that are written out here and not the library's."""

import numpy as np

import jaxanalog as ja

NODES = np.linspace(-1, 1, 5)
LOW, HIGH = 12.0, 48.0
# Both steps' shapes, with 1 at a weight of 0, and the estimates that name them.
FAMILIES = {
    "ConstantStep": (np.ones_like, np.ones_like, {}),
    "SoftBounds": (lambda w: 1 - w, lambda w: 1 + w, {}),
    "LinearStep": (
        lambda w: 1 - 0.4 * w,
        lambda w: 1 + 0.6 * w,
        {"slope_up": 0.4, "slope_down": 0.6},
    ),
    "PowerStep": (
        lambda w: (1 - w) ** 1.6,
        lambda w: (1 + w) ** 0.5,
        {"power_up": 1.6, "power_down": 0.5},
    ),
    "ExponentialStep": (
        lambda w: (1 + 0.5 * np.exp(-2.5 * w)) / 1.5,
        lambda w: (1 - 0.05 * np.exp(-2.5 * w)) / 0.95,
        {"amplitude_up": -0.5, "amplitude_down": 0.05, "steepness_up": -2.5, "steepness_down": 2.5},
    ),
    "PiecewiseStep": (
        lambda w: np.interp(w, NODES, [0.5, 1.8, 1, 0.4, 0.9]),
        lambda w: np.interp(w, NODES, [0.6, 1.5, 1, 0.5, 1.4]),
        {"table_up[1]": 1.8, "table_up[3]": 0.4, "table_down[1]": 1.5, "table_down[4]": 1.4},
    ),
}
STEPS = {"step_up": 0.03, "step_down": 0.024}


def truth(family, cycle=0.3, read=0.01):
    """The estimates of `measure`'s device."""
    noises = {"cycle_noise": cycle, "read_noise": read * (HIGH - LOW) / 2}
    return STEPS | {"low": LOW, "high": HIGH} | FAMILIES[family][2] | noises


def measure(
    family, seed, *, cycle=0.3, read=0.01, pulses=150, cycles=4, devices=1, additive=False, **spread
):
    """Ramps up and down, in microsiemens. `spread` has the simulator's variations."""
    rng, (up, down, _) = np.random.default_rng(seed), FAMILIES[family]
    gain, skew, low, high = (
        spread.get(name, 0) * rng.normal(size=devices)
        for name in ("step", "asymmetry", "w_min", "w_max")
    )
    sizes = {1: 0.03 * (1 + gain + skew), -1: 0.024 + 0.03 * (gain - skew)}
    low, high = -1 - low, 1 + high
    ways, w, readings = np.tile(np.repeat([1, -1], pulses), cycles), 0.95 * low, []
    for way in ways:
        place = w / (high if way > 0 else -low) if spread else w
        step = sizes[way] * (up if way > 0 else down)(place)
        step = step + cycle * (sizes[way] if additive else step) * rng.normal(size=devices)
        w = np.clip(w + way * step, low, high)
        readings.append(LOW + (HIGH - LOW) * (w + read * rng.normal(size=devices) + 1) / 2)
    return ja.fit.PulseData(np.transpose(readings), [ways] * devices, range(devices), "µS")


MEMORY = {"offset": 0.02, "noise": 0.4, "exponent": 0.06, "deviation": 0.015, "read": 0.01}


def measure_memory(seed, devices=60, seconds=(20, 60, 600, 3600, 86400), onset=None):
    """Devices at three levels. With an onset, the clock starts at the first reading."""
    rng, seconds = np.random.default_rng(seed), np.array(seconds, float)
    targets = np.repeat([5.0, 12.0, 20.0], devices)
    first = targets * (1 + MEMORY["offset"]) + MEMORY["noise"] * rng.normal(size=len(targets))
    exponent = MEMORY["exponent"] + MEMORY["deviation"] * rng.normal(size=len(targets))
    g = (
        first[:, None]
        * (1 + seconds / onset if onset else seconds / seconds[0]) ** -exponent[:, None]
    )
    g *= 1 + MEMORY["read"] * rng.normal(size=g.shape)
    device, time = np.indices(g.shape).reshape(2, -1)
    return ja.fit.MemoryData(g.ravel(), targets[device], seconds[time], device.tolist())


def memory_truth(name):
    """The value of an estimate of `measure_memory`'s memory."""
    quantity, _, level, _ = name.split()
    return {
        "programming_offset": MEMORY["offset"] * float(level),
        "programming_noise": MEMORY["noise"],
        "exponent": MEMORY["exponent"],
        "exponent_deviation": MEMORY["deviation"],
        "read_noise": MEMORY["read"],
    }[quantity]

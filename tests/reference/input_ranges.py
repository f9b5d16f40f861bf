"""A small problem on which an input range is learned. Run this in aihwkit's own environment.

One layer on the standard preset has a target's weights, and only its range is trained, by SGD.
"""

import json
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_name("input_ranges.json")
RATE, STEPS, EVERY = 0.2, 200, 20
PROBLEMS = {
    "too narrow": {"init_value": 0.5, "init_from_data": 0},
    "too wide": {"init_value": 9.0, "init_from_data": 0, "decay": 0.05},
    "warmed up": {"init_from_data": 30, "init_std_alpha": 1.0, "gradient_relative": False},
}


def data():
    """Return the weights, and each step's inputs."""
    rng = np.random.default_rng(0)
    return np.float32(rng.normal(0, 0.3, (24, 8))), np.float32(rng.laplace(size=(STEPS, 32, 24)))


def measure(fields):
    import torch
    from aihwkit.nn import AnalogLinear
    from aihwkit.simulator.presets import StandardHWATrainingPreset

    config, (w, batches), ranges = StandardHWATrainingPreset(), data(), []
    vars(config.pre_post.input_range).update(fields)
    layer = AnalogLinear(*w.shape, bias=False, rpu_config=config)
    layer.set_weights(torch.tensor(w.T))
    (tile,) = layer.analog_tiles()
    optimizer = torch.optim.SGD([tile.input_range], RATE)
    for x in batches:
        optimizer.zero_grad()
        (layer(torch.tensor(x)) - torch.tensor(x @ w)).square().mean().backward()
        optimizer.step()
        ranges.append(round(tile.input_range.item(), 4))
    return ranges[EVERY - 1 :: EVERY]


if __name__ == "__main__":
    lines = [f"  {json.dumps(name)}: {measure(fields)}" for name, fields in PROBLEMS.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Write pytorch.safetensors: small models' state dicts, with an input and its output.

Run it with a Python that has aihwkit, PyTorch and safetensors.
"""

from pathlib import Path

import torch
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.simulator.configs import InferenceRPUConfig, SingleRPUConfig, TorchInferenceRPUConfig
from safetensors.torch import save_file
from torch import nn


def images():
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), 2, 1, groups=2),
        nn.BatchNorm2d(4),
        nn.ConvTranspose2d(4, 3, (3, 2), 2, 1, output_padding=1),
        nn.Flatten(),
        nn.Linear(3 * 6 * 5, 5),
        nn.LayerNorm(5),
    )


def on_tiles(config, **mapping):
    config.forward.is_perfect = True
    for name, value in mapping.items():
        setattr(config.mapping, name, value)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3 * 4 * 3, 5))
    model = convert_to_analog(model, config)
    for name, parameter in model.named_parameters():
        if "out_scaling_alpha" in name:
            parameter.data.uniform_(0.5, 2)
        elif name.endswith("input_range"):
            parameter.data.uniform_(20, 30)
    return model


def ranged(config):
    config.pre_post.input_range.enable = True
    return config


def flat(state, prefix):
    for key, value in state.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        elif isinstance(value, torch.Tensor) and not key.endswith(("_ctx", "hidden_parameters")):
            yield prefix + key, value.detach().clone().contiguous()


def main():
    torch.manual_seed(0)
    image, sequence = torch.randn(2, 2, 5, 4), torch.randn(2, 4, 6)
    scaled = {"weight_scaling_omega": 0.6, "learn_out_scaling": True}
    columns = {"weight_scaling_columnwise": True, "out_scaling_columnwise": True}
    whole = {"max_input_size": 0, "max_output_size": 0}
    models = {
        "images": (images(), image),
        "attention": (nn.MultiheadAttention(6, 2, batch_first=True), sequence),
        "lstm": (nn.LSTM(6, 3, batch_first=True, bidirectional=True), sequence),
        "gru": (nn.GRU(6, 3, batch_first=True), sequence),
        "rnn": (nn.RNN(6, 3, batch_first=True), sequence),
        "tiles": (
            on_tiles(
                InferenceRPUConfig(), max_input_size=7, max_output_size=3, **scaled, **columns
            ),
            image,
        ),
        "analog_bias": (on_tiles(SingleRPUConfig(), digital_bias=False, **whole, **scaled), image),
        "ranges": (on_tiles(ranged(InferenceRPUConfig()), digital_bias=False, **whole), image),
        "torch_tile": (on_tiles(TorchInferenceRPUConfig(), **whole, **scaled), image),
    }
    stored = {}
    for name, (model, x) in models.items():
        for value in model.state_dict().values() if name in ("images", "attention") else ():
            if value.ndim == 1:
                value.uniform_(0.5, 1.5)
        model.eval()
        y = model(x, x, x) if name == "attention" else model(x)
        entries = {"x": x, "y": y[0] if isinstance(y, tuple) else y, "state": model.state_dict()}
        stored |= flat(entries, f"{name}.")
    save_file(stored, (Path(__file__).parents[2] / "tests/reference/pytorch.safetensors"))


if __name__ == "__main__":
    main()

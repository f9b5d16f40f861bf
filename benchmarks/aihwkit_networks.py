"""The networks of `configs/` in aihwkit. This runs in aihwkit's own environment."""

from collections.abc import Callable

import torch
from aihwkit.nn import AnalogConv2d, AnalogLinear, AnalogSequential
from aihwkit.optim import AnalogSGD
from aihwkit.simulator import presets
from torch import nn


def build(network: str, preset: str, is_backward_quiet: bool = False) -> nn.Module:
    """Return a network for images `[n, channels, height, width]`, with aihwkit's own weights."""

    def config() -> object:
        made = getattr(presets, preset)()
        made.backward.out_noise *= not is_backward_quiet
        return made

    def dense(n_in: int, n_out: int) -> nn.Module:
        return AnalogLinear(n_in, n_out, rpu_config=config())

    def block(n_in: int, n_out: int) -> list[nn.Module]:
        return [AnalogConv2d(n_in, n_out, 5, rpu_config=config()), nn.Tanh(), nn.MaxPool2d(2)]

    if network == "mlp":
        hidden = [dense(784, 256), nn.Sigmoid(), dense(256, 128), nn.Sigmoid()]
        return AnalogSequential(nn.Flatten(), *hidden, dense(128, 10))
    features = [*block(1, 16), *block(16, 32), nn.Flatten()]
    return AnalogSequential(*features, dense(512, 128), nn.Tanh(), dense(128, 10))


def trainer(model: nn.Module, rate: float) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Return a function that takes one step, and returns the loss before it."""
    optimizer = AnalogSGD(model.parameters(), lr=rate)
    optimizer.regroup_param_groups(model)

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step

"""Analog layers, their gradients and their programming, for Flax NNX."""

from jaxanalog.nnx._convert import convert, to_digital
from jaxanalog.nnx._deploy import drift, program, recalibrate_batch_norm
from jaxanalog.nnx._grad import grad, value_and_grad
from jaxanalog.nnx._layers import (
    AnalogConv,
    AnalogConvTranspose,
    AnalogEinsum,
    AnalogEmbed,
    AnalogLinear,
    AnalogLinearGeneral,
)
from jaxanalog.nnx._recurrent import AnalogRNN
from jaxanalog.nnx._torch import from_torch, to_torch
from jaxanalog.nnx._variables import AnalogParam, TileVariable

__all__ = [
    "AnalogConv",
    "AnalogConvTranspose",
    "AnalogEinsum",
    "AnalogEmbed",
    "AnalogLinear",
    "AnalogLinearGeneral",
    "AnalogParam",
    "AnalogRNN",
    "TileVariable",
    "convert",
    "drift",
    "from_torch",
    "grad",
    "program",
    "recalibrate_batch_norm",
    "to_digital",
    "to_torch",
    "value_and_grad",
]

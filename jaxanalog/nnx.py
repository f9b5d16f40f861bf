"""Analog layers, their gradients and their programming, for Flax NNX."""

from jaxanalog._src.frontends.nnx.nnx_convert import convert, to_digital
from jaxanalog._src.frontends.nnx.nnx_deploy import drift, program, recalibrate_batch_norm
from jaxanalog._src.frontends.nnx.nnx_grad import grad, value_and_grad
from jaxanalog._src.frontends.nnx.nnx_layers import (
    AnalogConv,
    AnalogConvTranspose,
    AnalogEinsum,
    AnalogEmbed,
    AnalogLinear,
    AnalogLinearGeneral,
)
from jaxanalog._src.frontends.nnx.nnx_torch import from_torch, to_torch
from jaxanalog._src.frontends.nnx.recurrent import AnalogRNN
from jaxanalog._src.frontends.nnx.variables import AnalogParam, TileVariable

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

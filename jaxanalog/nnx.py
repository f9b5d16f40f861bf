"""Analog layers, their gradients and their programming, for Flax NNX."""

from jaxanalog._src.frontends.nnx.bound_step import jit_step
from jaxanalog._src.frontends.nnx.nnx_convert import convert, to_digital
from jaxanalog._src.frontends.nnx.nnx_front_end import (
    drift,
    from_torch,
    program,
    recalibrate_batch_norm,
    to_torch,
)
from jaxanalog._src.frontends.nnx.nnx_grad import grad, value_and_grad
from jaxanalog._src.frontends.nnx.nnx_layers import (
    AnalogConv,
    AnalogConvTranspose,
    AnalogEinsum,
    AnalogEmbed,
    AnalogLinearGeneral,
    AnalogRNN,
)
from jaxanalog._src.frontends.nnx.nnx_linear import AnalogLinear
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
    "jit_step",
    "program",
    "recalibrate_batch_norm",
    "to_digital",
    "to_torch",
    "value_and_grad",
]

"""Analog layers, their gradients and their programming, for Flax NNX."""

from jaxanalog.nnx._deploy import drift, program, recalibrate_batch_norm
from jaxanalog.nnx._grad import grad, value_and_grad
from jaxanalog.nnx._layers import AnalogConv, AnalogLinear
from jaxanalog.nnx._on_tiles import AnalogParam, TileVariable

__all__ = [
    "AnalogConv",
    "AnalogLinear",
    "AnalogParam",
    "TileVariable",
    "drift",
    "grad",
    "program",
    "recalibrate_batch_norm",
    "value_and_grad",
]

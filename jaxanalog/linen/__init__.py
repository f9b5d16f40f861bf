"""Analog layers and their programming, for Flax Linen. `ja.value_and_grad` takes their traces."""

from jaxanalog.linen import _serialization
from jaxanalog.linen._convert import convert, to_digital
from jaxanalog.linen._crossbars import with_weights
from jaxanalog.linen._deploy import drift, program, recalibrate_batch_norm
from jaxanalog.linen._layers import (
    AnalogConv,
    AnalogConvTranspose,
    AnalogDense,
    AnalogDenseGeneral,
    AnalogEinsum,
)
from jaxanalog.linen._torch import from_torch, to_torch

__all__ = [
    "AnalogConv",
    "AnalogConvTranspose",
    "AnalogDense",
    "AnalogDenseGeneral",
    "AnalogEinsum",
    "convert",
    "drift",
    "from_torch",
    "program",
    "recalibrate_batch_norm",
    "to_digital",
    "to_torch",
    "with_weights",
]

_serialization.register()

"""Analog layers and their programming, for Flax Linen. `ja.value_and_grad` takes their traces."""

from jaxanalog._src.frontends.linen import serialization
from jaxanalog._src.frontends.linen.linen_convert import convert, to_digital
from jaxanalog._src.frontends.linen.linen_crossbars import with_weights
from jaxanalog._src.frontends.linen.linen_deploy import drift, program, recalibrate_batch_norm
from jaxanalog._src.frontends.linen.linen_layers import (
    AnalogConv,
    AnalogConvTranspose,
    AnalogDense,
    AnalogDenseGeneral,
    AnalogEinsum,
)
from jaxanalog._src.frontends.linen.linen_torch import from_torch, to_torch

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

serialization.register()

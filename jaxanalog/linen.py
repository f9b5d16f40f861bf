"""Analog layers and their programming, for Flax Linen. `ja.value_and_grad` takes their traces."""

from jaxanalog._src.frontends.linen import serialization
from jaxanalog._src.frontends.linen.linen_convert import convert, to_digital
from jaxanalog._src.frontends.linen.linen_crossbars import with_weights
from jaxanalog._src.frontends.linen.linen_dense import AnalogDense
from jaxanalog._src.frontends.linen.linen_front_end import (
    drift,
    from_torch,
    program,
    recalibrate_batch_norm,
    to_torch,
)
from jaxanalog._src.frontends.linen.linen_layers import (
    AnalogConv,
    AnalogConvTranspose,
    AnalogDenseGeneral,
    AnalogEinsum,
)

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

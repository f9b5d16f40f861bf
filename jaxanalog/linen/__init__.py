"""Analog layers and their programming, for Flax Linen. `ja.value_and_grad` takes their traces."""

from jaxanalog.linen import _serialization
from jaxanalog.linen._crossbars import with_weights
from jaxanalog.linen._deploy import drift, program, recalibrate_batch_norm
from jaxanalog.linen._layers import AnalogConv, AnalogDense

__all__ = [
    "AnalogConv",
    "AnalogDense",
    "drift",
    "program",
    "recalibrate_batch_norm",
    "with_weights",
]

_serialization.register()

"""A JAX simulator of analog in-memory computing."""

import importlib as _importlib
import typing as _typing

from jaxanalog import (
    aihwkit,
    cells,
    devices,
    inference,
    memories,
    optim,
    presets,
    probe,
    testing,
    tile,
    traces,
)
from jaxanalog._crossbar.config import TileConfig
from jaxanalog._crossbar.ranges import InputRange
from jaxanalog._crossbar.scales import WeightScaling
from jaxanalog._crossbar.weight_noise import WeightNoise
from jaxanalog._pulses.config import Pulses
from jaxanalog._quantize import quantize
from jaxanalog._reads.config import IO
from jaxanalog._sweep.run import sweep
from jaxanalog._sweep.table import SweepTable
from jaxanalog.traces._grad import grad, value_and_grad
from jaxanalog.traces._trace import Trace
from jaxanalog.traces._weight import AnalogWeight

if _typing.TYPE_CHECKING:
    from jaxanalog import linen, nnx

__version__ = "0.1.0"

__all__ = [
    "IO",
    "AnalogWeight",
    "InputRange",
    "Pulses",
    "SweepTable",
    "TileConfig",
    "Trace",
    "WeightNoise",
    "WeightScaling",
    "aihwkit",
    "cells",
    "devices",
    "grad",
    "inference",
    "linen",
    "memories",
    "nnx",
    "optim",
    "presets",
    "probe",
    "quantize",
    "sweep",
    "testing",
    "tile",
    "traces",
    "value_and_grad",
]


def __getattr__(name: str) -> _typing.Any:
    if name in ("linen", "nnx"):  # Flax is imported only by those who use it.
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

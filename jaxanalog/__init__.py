"""A JAX simulator of analog in-memory computing."""

import importlib as _importlib
import typing as _typing

from jaxanalog import aihwkit, cells, devices, optim, presets, probe, testing, tile, traces
from jaxanalog._pulses.config import Pulses
from jaxanalog._quantize import quantize
from jaxanalog._reads.config import IO
from jaxanalog.tile._settings import TileConfig
from jaxanalog.traces._grad import grad, value_and_grad
from jaxanalog.traces._trace import Trace
from jaxanalog.traces._weight import AnalogWeight

if _typing.TYPE_CHECKING:
    from jaxanalog import linen, nnx

__version__ = "0.1.0"

__all__ = [
    "IO",
    "AnalogWeight",
    "Pulses",
    "TileConfig",
    "Trace",
    "aihwkit",
    "cells",
    "devices",
    "grad",
    "linen",
    "nnx",
    "optim",
    "presets",
    "probe",
    "quantize",
    "testing",
    "tile",
    "traces",
    "value_and_grad",
]


def __getattr__(name: str) -> _typing.Any:
    if name in ("linen", "nnx"):  # Flax is imported only by those who use it.
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

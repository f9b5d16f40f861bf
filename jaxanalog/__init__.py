"""A JAX simulator of analog in-memory computing."""

import importlib as _importlib
import typing as _typing

from jaxanalog import (
    aihwkit,
    cells,
    checkpoint,
    circuits,
    costs,
    design,
    devices,
    inference,
    memories,
    models,
    optim,
    presets,
    probe,
    testing,
    tile,
    traces,
)
from jaxanalog._convert.rules import DigitalLayerWarning
from jaxanalog._crossbar.config import TileConfig
from jaxanalog._crossbar.ranges import InputRange
from jaxanalog._crossbar.scales import WeightScaling
from jaxanalog._crossbar.slicing import Slicing
from jaxanalog._crossbar.weight_noise import WeightNoise
from jaxanalog._crossbar.wires import Wires
from jaxanalog._diagnosis.survey import diagnose
from jaxanalog._diagnosis.table import Diagnosis
from jaxanalog._matrix import AnalogMatrix
from jaxanalog._pulses.config import Pulses
from jaxanalog._pytorch.layout import TorchLayout
from jaxanalog._quantize import quantize
from jaxanalog._reads.config import IO
from jaxanalog._replicas import independent_chips
from jaxanalog._summary.survey import summary
from jaxanalog._summary.table import Summary
from jaxanalog._sweep.run import sweep
from jaxanalog._sweep.sensitivity import Sensitivity, sensitivity
from jaxanalog._sweep.table import SweepTable
from jaxanalog.traces._grad import grad, value_and_grad
from jaxanalog.traces._saving import Saving
from jaxanalog.traces._trace import Trace
from jaxanalog.traces._weight import AnalogWeight

if _typing.TYPE_CHECKING:
    from jaxanalog import fit, linen, nnx, plot

__version__ = "0.1.0"

__all__ = [
    "IO",
    "AnalogMatrix",
    "AnalogWeight",
    "Diagnosis",
    "DigitalLayerWarning",
    "InputRange",
    "Pulses",
    "Saving",
    "Sensitivity",
    "Slicing",
    "Summary",
    "SweepTable",
    "TileConfig",
    "TorchLayout",
    "Trace",
    "WeightNoise",
    "WeightScaling",
    "Wires",
    "aihwkit",
    "cells",
    "checkpoint",
    "circuits",
    "costs",
    "design",
    "devices",
    "diagnose",
    "fit",
    "grad",
    "independent_chips",
    "inference",
    "linen",
    "memories",
    "models",
    "nnx",
    "optim",
    "plot",
    "presets",
    "probe",
    "quantize",
    "sensitivity",
    "summary",
    "sweep",
    "testing",
    "tile",
    "traces",
    "value_and_grad",
]


def __getattr__(name: str) -> _typing.Any:
    if name in ("fit", "linen", "nnx", "plot"):  # These import libraries that take long to load.
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

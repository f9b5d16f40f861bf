"""Devices and memories, fitted to measurements. `jaxanalog fit` does the same from a shell."""

from jaxanalog._src.fit.files.memory_files import read_memory
from jaxanalog._src.fit.files.pulse_files import read_pulses
from jaxanalog._src.fit.fit_result import load
from jaxanalog._src.fit.intervals import Estimate
from jaxanalog._src.fit.programmed.memory_data import MemoryData
from jaxanalog._src.fit.programmed.memory_fit import MemoryFit, memory
from jaxanalog._src.fit.pulsed.device_fit import DeviceFit, device
from jaxanalog._src.fit.pulsed.pulse_data import PulseData

__all__ = [
    "DeviceFit",
    "Estimate",
    "MemoryData",
    "MemoryFit",
    "PulseData",
    "device",
    "load",
    "memory",
    "read_memory",
    "read_pulses",
]

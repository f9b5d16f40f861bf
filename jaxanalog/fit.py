"""Devices and memories, fitted to measurements. `jaxanalog fit` does the same from a shell."""

from jaxanalog._src.fit.device_fit import DeviceFit, device
from jaxanalog._src.fit.files.memory_files import MemoryData, read_memory
from jaxanalog._src.fit.files.pulse_files import PulseData, read_pulses
from jaxanalog._src.fit.fit_result import Estimate, load
from jaxanalog._src.fit.memory_fit import MemoryFit, memory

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

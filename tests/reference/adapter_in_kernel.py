"""The adapter, with pulses sent through the Pallas kernel wherever the device allows that."""

from adapter import make_tile
from support import in_kernel

from jaxanalog._src.write.pulses import engine

__all__ = ["make_tile"]

engine._walk = in_kernel(engine._walk)

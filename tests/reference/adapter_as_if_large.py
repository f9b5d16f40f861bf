"""The adapter, with the suite's small tiles sent the way that large ones go in the pulse engine."""

from adapter import make_tile

from jaxanalog._src.write.pulses import engine

__all__ = ["make_tile"]

engine._FEW = engine._FEW_IF_BUSY = 0

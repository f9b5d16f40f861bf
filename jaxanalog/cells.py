"""Cells, which hold one weight on several devices. Use one wherever a device is asked for."""

from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.cells.one_sided import OneSidedPair
from jaxanalog._src.write.cells.parallel import Parallel, ReferencePair

__all__ = ["Cell", "OneSidedPair", "Parallel", "ReferencePair"]

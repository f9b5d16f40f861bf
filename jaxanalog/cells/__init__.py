"""Cells, which hold one weight on several devices. Use one wherever a device is asked for."""

from jaxanalog.cells._cell import Cell
from jaxanalog.cells._one_sided import OneSidedPair
from jaxanalog.cells._parallel import Parallel, ReferencePair

__all__ = ["Cell", "OneSidedPair", "Parallel", "ReferencePair"]

"""Analog layers that have got weights from a state dict."""

import numpy as np

from jaxanalog._src.model.calibration import with_ranges
from jaxanalog._src.model.conversion.kernel_placement import restarted
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.model.pytorch.links import Module
from jaxanalog._src.model.pytorch.state_dicts import InputRanges


def loaded(crossbars: Crossbars, ranges: InputRanges, modules: dict[str, Module]) -> Crossbars:
    """Return newly loaded crossbars with their scales started again, and aihwkit's input ranges.

    Where a layer's tiles hold other inputs than aihwkit's did, as a convolution's do, each tile
    gets the largest of the layer's ranges.
    """
    changed = {path: restarted(path, crossbar) for path, crossbar in crossbars.items()}
    for (path, index), given in ranges.items():
        if path in changed and (old := changed[path].input_range) is not None:
            new = np.zeros(old.shape)
            has_same_tiles = len(given) == new.shape[-1] and modules[path].kind != "conv"
            new[index] = given if has_same_tiles else given.max()
            changed[path] = with_ranges("input_range", changed[path], new)
    return changed

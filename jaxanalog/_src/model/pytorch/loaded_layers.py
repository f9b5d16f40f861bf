"""Analog layers that have got weights from a state dict."""

import numpy as np

from jaxanalog._src.model.calibration import with_ranges
from jaxanalog._src.model.conversion.kernel_placement import restarted
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.model.pytorch.links import Module


def loaded(
    crossbars: Crossbars, ranges: dict[tuple[str, tuple], np.ndarray], modules: dict[str, Module]
) -> Crossbars:
    """Start their scales again, and give them aihwkit's input ranges.

    Where the tiles hold other inputs than aihwkit's, as a convolution's do, all get the largest.
    """
    changed = {path: restarted(path, crossbar) for path, crossbar in crossbars.items()}
    for (path, index), given in ranges.items():
        if path in changed and changed[path].input_range is not None:
            new = np.zeros(changed[path].input_range.shape)
            is_alike = len(given) == new.shape[-1] and modules[path].kind != "conv"
            new[index] = given if is_alike else given.max()
            changed[path] = with_ranges("input_range", changed[path], new)
    return changed

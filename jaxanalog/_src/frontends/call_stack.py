"""Looking at the calls that led here, for two things that Flax does not tell a layer.

Those are whether a write to a parameter is an optimizer's, and which streams of keys lie outside
a lifted transformation.
"""

import inspect
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """Yield the frames of the running calls, the innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame

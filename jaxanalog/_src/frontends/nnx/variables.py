"""The kinds of variable that an analog NNX layer has."""

import inspect
from typing import Any

import jax
from flax import nnx

from jaxanalog._src.base import call_stack, checks
from jaxanalog._src.write.optim.hardware_aware import HardwareAwareState
from jaxanalog._src.write.optim.pulsed_state import PulsedState

MOUNTING, IS_REWRITTEN = "placement", "is_rewritten"
"""The names of an analog parameter's metadata."""
_OPTIMIZER_STEP = inspect.unwrap(nnx.Optimizer.update).__code__


class AnalogParam(nnx.Param):
    """A `nnx.Param` that lives on tiles. It holds a plain array."""

    is_analog = True

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        """Load another variable, and go on knowing these tiles."""
        placement, old = self.get_metadata().get(MOUNTING), self.get_raw_value()
        super().update_from_state(variable_state)
        loaded = self.get_metadata().get(MOUNTING)
        if placement is not None and loaded is not placement:
            self.set_metadata(placement=placement)
            if loaded is None or not loaded.is_on_chip:
                self._note_change(old)

    def set_value(self, value: Any, **index: Any) -> None:
        """Set the array, or a part of it."""
        old = self.get_raw_value()
        super().set_value(value, **index)
        self._note_change(old)

    def _note_change(self, old: Any) -> None:
        """Mark new weights on a chip, so that its reads can refuse them even under jit."""
        placement, new = self.get_metadata().get(MOUNTING), self.get_raw_value()
        is_comparable = isinstance(old, jax.Array) and old.shape == getattr(new, "shape", None)
        if placement and placement.is_on_chip and is_comparable and checks.is_anywhere(old != new):
            self.set_metadata(is_rewritten=True)


class WeightScale(nnx.Param):
    """A layer's weight scales. They have no gradient, and only `ja.optim` changes them in training.

    Any other optimizer could only decay them, so what it writes through `nnx.Optimizer` is dropped.
    """

    def set_raw_value(self, value: Any, **options: Any) -> None:
        """Set the array, unless a digital optimizer does."""
        step = next(
            (frame for frame in call_stack.frames() if frame.f_code is _OPTIMIZER_STEP), None
        )
        if step is None or _sets_scales(step.f_locals["self"].opt_state):
            super().set_raw_value(value, **options)


def _sets_scales(opt_state: Any) -> bool:
    def is_own(node: Any) -> bool:
        return isinstance(node, PulsedState | HardwareAwareState)

    return any(map(is_own, jax.tree.leaves(opt_state, is_leaf=is_own)))


class TileVariable(nnx.Variable):
    """What a layer keeps about its tiles and does not learn, such as its programmed devices."""

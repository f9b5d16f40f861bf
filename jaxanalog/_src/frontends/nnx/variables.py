"""The kinds of variable that an analog NNX layer has."""

import jax
from flax import nnx
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends import call_stack
from jaxanalog._src.frontends.nnx.class_swaps import analog_class, become, digital_class
from jaxanalog._src.read.crossbar import Placement
from jaxanalog._src.write.optim.hardware_aware import HardwareAwareState
from jaxanalog._src.write.optim.pulsed_state import PulsedState

PLACEMENT, IS_REWRITTEN = "placement", "is_rewritten"
"""The names of an analog parameter's metadata."""
Param = nnx.Param[Array]


class AnalogParam(nnx.Param[Array]):
    """A `nnx.Param` that lies on tiles. It holds a plain array, in the digital layer's units.

    Its type serves as a filter for a model's analog kernels and analog biases.

    >>> import jaxanalog as ja
    >>> layer = ja.nnx.AnalogLinear(4, 2, rngs=nnx.Rngs(0))
    >>> list(nnx.state(layer, ja.nnx.AnalogParam))
    ['kernel']
    """

    is_analog = True

    def update_from_state(self, variable_state: nnx.Variable[Array]) -> None:
        """Load another variable's value and metadata, but keep this parameter's placement."""
        placement, old = self.get_metadata().get(PLACEMENT), self.get_raw_value()
        super().update_from_state(variable_state)
        loaded = self.get_metadata().get(PLACEMENT)
        if placement is not None and loaded is not placement:
            self.set_metadata(placement=placement)
            if loaded is None or not loaded.is_programmed:
                self._note_change(old)

    def set_value(self, value: Array, **index: object) -> None:
        """Set the array, or a part of it."""
        old = self.get_raw_value()
        super().set_value(value, **index)
        self._note_change(old)

    def _note_change(self, old: object) -> None:
        """Flag new weights in a programmed layer, so that its reads refuse them even under jit."""
        placement, new = self.get_metadata().get(PLACEMENT), self.get_raw_value()
        if not (placement and placement.is_programmed and isinstance(old, jax.Array)):
            return
        if old.shape == getattr(new, "shape", None) and checks.is_anywhere(old != new):
            self.set_metadata(is_rewritten=True)


def mark(param: Param, placement: Placement) -> None:
    """Make a parameter an `AnalogParam` with this placement, in place."""
    become(param, analog_class(type(param), AnalogParam, nnx.Param))
    param.set_metadata(placement=placement)
    if IS_REWRITTEN in param.get_metadata():
        param.del_metadata(IS_REWRITTEN)


def unmark(param: Param | None) -> None:
    """Give an `AnalogParam` back the class and the metadata that it had before `mark`."""
    if isinstance(param, AnalogParam):
        become(param, digital_class(type(param), AnalogParam, nnx.Param))
        for name in param.get_metadata().keys() & {PLACEMENT, IS_REWRITTEN}:
            param.del_metadata(name)


class WeightScale(nnx.Param[Array]):
    """A layer's weight scales. They have no gradient, and only `ja.optim` changes them in training.

    Any other optimizer could only decay them, so what it writes through `nnx.Optimizer` is dropped.
    """

    def set_raw_value(self, value: Array, **options: bool) -> None:
        """Set the array, unless a digital optimizer is the caller."""
        optimizer = _calling_optimizer()
        if optimizer is None or _sets_scales(optimizer.opt_state):
            super().set_raw_value(value, **options)


def _calling_optimizer() -> nnx.Optimizer[PyTree] | None:
    """Return the `nnx.Optimizer` whose update is running. Flax does not tell a variable that."""
    for frame in call_stack.frames():
        if frame.f_globals.get("__name__") == nnx.Optimizer.__module__:
            caller = frame.f_locals.get("self")
            if isinstance(caller, nnx.Optimizer) and hasattr(caller, "opt_state"):
                return caller
    return None


def _sets_scales(opt_state: PyTree) -> bool:
    """Return whether an optimizer has a transformation from `ja.optim`."""

    def is_analog_state(node: object) -> bool:
        return isinstance(node, PulsedState | HardwareAwareState)

    return any(map(is_analog_state, jax.tree.leaves(opt_state, is_leaf=is_analog_state)))


class TileVariable(nnx.Variable[PyTree]):
    """What a layer keeps about its tiles and does not learn, such as its programmed conductances.

    In `nnx.scan` or `nnx.vmap`, map over these variables as over the parameters.

    >>> import jaxanalog as ja
    >>> layer = ja.nnx.AnalogLinear(4, 2, tile=ja.presets.inference_tile, rngs=nnx.Rngs(0))
    >>> list(nnx.state(layer, ja.nnx.TileVariable))
    ['range_count']
    """

"""A bare tile as a model of one crossbar, and its programming."""

from jax import Array
from jax.typing import ArrayLike

from jaxanalog import _checks
from jaxanalog._models import programming
from jaxanalog._models.programming import Crossbars
from jaxanalog.memories._memory import Memory
from jaxanalog.tile._state import TileState, crossbar_of, holding


def crossbars(state: TileState) -> Crossbars:
    """Return the tile's crossbar."""
    _checks.instance("state", state, kind=TileState, example="the result of ja.tile.init")
    return {"": crossbar_of(state)}


def with_crossbars(state: TileState, changed: Crossbars) -> TileState:
    """Return the tile with another."""
    return holding(state, changed[""]) if changed else state


def program(key: Array, state: TileState, memory: Memory) -> TileState:
    """Return the tile with its weights programmed into a memory. `weights` stays the target."""
    return with_crossbars(state, programming.program(crossbars(state), memory, key))


def drift(
    key: Array, state: TileState, seconds: ArrayLike, memory: Memory | None = None
) -> TileState:
    """Return the tile so many seconds after its programming. Times never add up.

    With a `memory`, it is programmed first. A traced time that is out of range gives NaN.
    """
    return with_crossbars(state, programming.drift(crossbars(state), seconds, key, memory))

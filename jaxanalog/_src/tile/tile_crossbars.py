"""A bare tile as a model of one crossbar, and its programming."""

from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.model import programming
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.tile.tile_state import TileState, crossbar_of, holding


def _is_tile(node: Any) -> bool:
    return isinstance(node, TileState)


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def crossbars(states: Any) -> Crossbars:
    """Return the crossbar of a tile, or those of a container's tiles by path."""
    nodes = jax.tree.leaves_with_path(states, is_leaf=_is_tile)
    found = {_name(keys): crossbar_of(node) for keys, node in nodes if _is_tile(node)}
    if not found:
        raise TypeError(f"state is {checks.describe(states)}; use the result of ja.tile.init")
    return found


def with_crossbars(states: Any, changed: Crossbars) -> Any:
    """Return the tiles with others."""

    def one(keys: Any, node: Any) -> Any:
        return holding(node, changed[_name(keys)]) if _name(keys) in changed else node

    return jax.tree.map_with_path(one, states, is_leaf=_is_tile)


def biases(states: Any) -> dict[str, None]:
    """A bare tile has none."""
    return dict.fromkeys(crossbars(states))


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

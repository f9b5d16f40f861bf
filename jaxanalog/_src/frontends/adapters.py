"""Which framework a model belongs to. Flax is imported only for its own models."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from jaxanalog._src.tile import tile_crossbars
from jaxanalog._src.tile.tile_state import TileState


def _holds(model: Any, kind: type) -> bool:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def is_nnx(model: Any) -> bool:
    """Return whether a model is an NNX module, or a container of some."""
    return "flax.nnx" in sys.modules and _holds(model, sys.modules["flax.nnx"].Module)


def adapter_of(model: Any) -> Any:
    """Return the module that has `crossbars(model)`, `with_crossbars(model, crossbars)` and kin."""
    if is_nnx(model):
        from jaxanalog._src.frontends.nnx import nnx_crossbars as modules

        return modules
    if _holds(model, TileState):
        return tile_crossbars
    if isinstance(model, Mapping):
        from jaxanalog._src.frontends.linen import linen_crossbars as variables

        return variables
    raise TypeError(
        f"model is a {type(model).__name__}; use an NNX module, a TileState, or in Linen the"
        " variables"
    )

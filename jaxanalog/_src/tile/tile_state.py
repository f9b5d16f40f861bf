"""The state of a bare tile."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base.frozen_config import laid_out
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.model.programming import rewritten
from jaxanalog._src.read.crossbar.layer_state import Crossbar, Placement
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.read.crossbar.weight_scales import by_weight
from jaxanalog._src.traces.analog_weight import AnalogWeight
from jaxanalog._src.traces.applied_change import plain
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.optim.algorithms.rule import Hidden
from jaxanalog._src.write.optim.algorithms.sgd import Sgd

_NAMED = ("weight_scale", "input_range", "out_scale")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TileState:
    """A weight matrix on one or more tiles. `ja.tile.init` makes one.

    Attributes:
        kernel: The weights, marked as analog.
        hidden: The devices, or None if there are none. `ja.probe` reads and sets them.
        config: How the weights are read. Static.
        device: The kind of device or cell that `update` writes. Static.
        weight_scale: As in a layer, or None if the config has none.
        input_range: Likewise.
        out_scale: Likewise.
        memory: What it has been programmed into, if it has. Static.
    """

    kernel: AnalogWeight
    hidden: Hidden | None
    config: TileConfig = dataclasses.field(metadata={"static": True})
    device: Device | Cell | None = dataclasses.field(metadata={"static": True})
    weight_scale: Array | None = None
    input_range: Array | None = None
    out_scale: Array | None = None
    memory: Memory | None = dataclasses.field(default=None, metadata={"static": True})
    _own: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        # jax.tree.map can put anything in the leaves.
        shape = getattr(getattr(self.kernel, "value", None), "shape", "...")
        facts = {"config": self.config, "device": self.device, "memory": self.memory}
        return laid_out("TileState", {"shape": shape} | {k: v for k, v in facts.items() if v})

    @property
    def weights(self) -> Array:
        """The weights, `[n_in, n_out]`."""
        return plain(self.kernel.value)

    def with_weights(self, weights: ArrayLike) -> "TileState":
        """Return the same devices holding other weights, as far as their bounds allow.

        The weight scales are fitted anew. A programmed tile's devices are written again.
        """
        w = jnp.asarray(weights, self.weights.dtype)
        if w.shape != self.weights.shape:
            raise ValueError(f"weights has shape {w.shape}; use the tile's, {self.weights.shape}")
        crossbar = dataclasses.replace(crossbar_of(self), kernel=w).unprogrammed
        if (stored := self.weight_scale) is not None:
            start = crossbar.placement.array_specs["weight_scale"][1]
            crossbar = dataclasses.replace(crossbar, weight_scale=jnp.full_like(stored, start))
        state = holding(self, crossbar)
        if self.device is not None and self.hidden is not None:
            state, unit = with_stored_scale(state)
            w, kept = _adopt(Sgd(device=self.device), self.hidden, w / unit)
            state = written(state, w * unit, Hidden(self.hidden.fixed, kept))
        return holding(state, rewritten({"": crossbar_of(self)}, {"": crossbar_of(state)})[""])


@functools.partial(jax.jit, static_argnums=0)
def _adopt(rule: Sgd, hidden: Hidden, w: Array) -> tuple[Array, dict[str, Any]]:
    _, state = rule.restore(hidden, w)
    return rule.weights(state), rule.stored(state)


def crossbar_of(state: TileState) -> Crossbar:
    """Return what a tile reads."""
    placement = Placement(state.config, state.weights.shape[-2:], memory=state.memory)
    named = {name: getattr(state, name) for name in _NAMED}
    crossbar = Crossbar(state.weights, None, placement).with_variables(state._own | named)
    crossbar.check("make the state with ja.tile.init, and change it with ja.inference.configure")
    return crossbar


def holding(state: TileState, crossbar: Crossbar) -> TileState:
    """Undo `crossbar_of`."""
    placement, own = crossbar.placement, crossbar.variables
    named = {name: own.pop(name, None) for name in _NAMED}
    kernel = AnalogWeight(crossbar.kernel, _placement=placement)
    facts = {"config": placement.tile, "memory": placement.memory}
    return dataclasses.replace(state, kernel=kernel, _own=own, **facts, **named)  # type: ignore[arg-type]


def written(state: TileState, w: Array, hidden: Hidden) -> TileState:
    """Return the state with the weights that its devices now hold."""
    kernel = dataclasses.replace(state.kernel, value=w)
    return dataclasses.replace(state, kernel=kernel, hidden=hidden)


def with_stored_scale(state: TileState) -> tuple[TileState, Array | int]:
    """Return the state with its scales stored, as devices need, and each weight's scale."""
    crossbar = crossbar_of(state)
    if (scale := crossbar.scale) is None:
        return state, 1
    unit = by_weight(scale, crossbar.placement.layout)
    return dataclasses.replace(state, weight_scale=scale), unit

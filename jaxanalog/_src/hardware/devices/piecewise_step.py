"""A device whose step is read from a table."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device, Own


def share_of(w: Array, own: Own) -> Array:
    """Return how far each device is from its lower bound to its upper one."""
    return jnp.clip((w - own["w_min"]) / (own["w_max"] - own["w_min"]), 0, 1)


def look_up(table: Any, share: Array) -> Array:
    """Interpolate between even nodes, which need no search."""
    position, nodes = share * (len(table) - 1), jnp.array(table, share.dtype)
    index = position.astype(jnp.int32)
    below, above = (nodes.at[index + i].get(mode="clip") for i in (0, 1))
    return below + (position - index) * (above - below)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class PiecewiseStep(Device):
    """The step is interpolated linearly between nodes, spaced evenly from `w_min` to `w_max`.

        up = step_up table_up(w)        down = -step_down table_down(w)

    The nodes span each device's own bounds. A table can bend anywhere, so every pulse is replayed.
    Source: aihwkit 1.2. `Device` lists the other fields.

    Attributes:
        table_up: The up step at each node, as a multiple of `step_up`.
        table_down: The down step at each of its own nodes, as a multiple of `step_down`.
    """

    table_up: tuple[float, ...] = setting((1.0,), checks.several, each=checks.number)
    table_down: tuple[float, ...] = setting((1.0,), checks.several, each=checks.number)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nominal_step <= 0:
            raise ValueError(
                f"table_up is {checks.describe(self.table_up)}, whose middle entry sets the"
                " nominal step; make that entry positive"
            )
        if max(self.table_down) <= 0:
            raise ValueError(
                f"table_down is {checks.describe(self.table_down)}, so no pulse lowers the weight;"
                " give the sizes of the down steps as positive numbers"
            )

    def response(self, w: Array, own: Own) -> tuple[Array, Array]:
        up, down = (look_up(table, share_of(w, own)) for table in (self.table_up, self.table_down))
        return own["step_up"] * up, -own["step_down"] * down

    @property
    def nominal_step(self) -> float:
        """The up step at the middle node, or at the upper of two."""
        return self.step * self.table_up[len(self.table_up) // 2]

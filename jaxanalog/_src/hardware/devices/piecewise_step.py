"""A device whose step is read from a table."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays


def share_of_range(w: Array, own: DeviceArrays) -> Array:
    """Return how far each device is from its lower bound to its upper one, from 0 to 1."""
    return jnp.clip((w - own["w_min"]) / (own["w_max"] - own["w_min"]), 0, 1)


def look_up(table: Sequence[float] | NDArray[np.float64], share: Array) -> Array:
    """Interpolate a table whose nodes are evenly spaced from 0 to 1, and so need no search."""
    position, nodes = share * (len(table) - 1), jnp.array(table, share.dtype)
    index = position.astype(jnp.int32)
    below, above = (nodes.at[index + i].get(mode="clip") for i in (0, 1))
    return below + (position - index) * (above - below)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class PiecewiseStep(Device):
    """A device whose step is interpolated linearly in a table.

        up = step_up table_up(w)        down = -step_down table_down(w)

    Steps are in device units. A table's nodes are spaced evenly between each device's own bounds.
    A table can bend anywhere, so every pulse is replayed. Source: aihwkit 1.2. `Device` lists the
    other fields.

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

    def response(self, w: Array, own: DeviceArrays) -> tuple[Array, Array]:
        tables = self.table_up, self.table_down
        up, down = (look_up(table, share_of_range(w, own)) for table in tables)
        return own["step_up"] * up, -own["step_down"] * down

    @property
    def nominal_step(self) -> float:
        """The up step at the middle node, or at the upper of the two middle nodes."""
        return self.step * self.table_up[len(self.table_up) // 2]

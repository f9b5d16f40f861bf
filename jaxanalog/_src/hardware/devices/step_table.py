"""A device whose steps are drawn from a measured distribution."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr
from numpy.typing import NDArray

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays
from jaxanalog._src.hardware.devices.piecewise_step import look_up, share_of_range

Table = tuple[tuple[float, ...], ...]


def _check_table(name: str, value: object) -> Table:
    rows: Table = checks.several(
        name, value, each=functools.partial(checks.several, each=checks.number)
    )
    if len(set(map(len, rows))) > 1:
        raise ValueError(f"{name} has rows of unequal length; give each as many steps")
    if np.mean(rows[len(rows) // 2]) <= 0:
        raise ValueError(f"{name} has a middle row whose mean is not above 0; give steps as sizes")
    return rows


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class StepTable(Device):
    """A device whose step at each pulse is drawn from a table of equally likely steps.

        up   =  step_up   (mean_up(w)   + cycle_noise deviation_up(w)   z)
        down = -step_down (mean_down(w) + cycle_noise deviation_down(w) z)

    A table has a row for each node, spaced evenly between a device's own bounds. The rows' `mean`
    and standard `deviation` are interpolated, and `z` is an entry of the nearest row, standardised.
    Steps are in device units, and every pulse is replayed. The idea is that of the lookup tables of
    CrossSim 2.0, and `ja.fit.device(..., table=True)` makes one. `Device` lists the other fields.

    Attributes:
        steps_up: The up steps at each node, as multiples of `step_up`.
        steps_down: The down steps at each of its own nodes, as multiples of `step_down`.
        cycle_noise: A factor on the pulse-to-pulse spread of the rows.
    """

    steps_up: Table = setting(((1.0,),), _check_table)
    steps_down: Table = setting(((1.0,),), _check_table)
    cycle_noise: float | None = setting(1.0, checks.optional(checks.number), at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_idle("cycle_noise_kind", "another family", False)
        has_spread = any(np.ptp(table, axis=1).any() for table in (self.steps_up, self.steps_down))
        self._refuse_idle(
            "cycle_noise", "rows of several steps", has_spread or not self.cycle_noise
        )

    def _interpolated(
        self, statistic: Callable[..., NDArray[np.float64]], w: Array, own: DeviceArrays
    ) -> tuple[Array, Array]:
        """Return a statistic of the rows, interpolated at `w`, for up pulses and down pulses."""
        tables = (statistic(table, axis=1) for table in (self.steps_up, self.steps_down))
        up, down = (look_up(table, share_of_range(w, own)) for table in tables)
        return own["step_up"] * up, -own["step_down"] * down

    def response(self, w: Array, own: DeviceArrays) -> tuple[Array, Array]:
        return self._interpolated(np.mean, w, own)

    def noise(self, w: Array, own: DeviceArrays, step: Array, is_up: Array) -> Array:
        return jnp.where(is_up, *self._interpolated(np.std, w, own))

    def _unit_noise(self, w: Array, own: DeviceArrays, is_up: Array, normal: Array) -> Array:
        def draw(table: Table) -> Array:
            rows = np.array(table) - np.mean(table, 1, keepdims=True)
            spreads = rows.std(1)
            # Beside a row of equal steps the interpolated spread is not 0, so that row takes the
            # shape of the widest one.
            shapes = rows[np.where(np.ptp(table, axis=1) > 0, range(len(rows)), spreads.argmax())]
            shapes /= np.maximum(shapes.std(1, keepdims=True), 1e-30)
            row = jnp.round(share_of_range(w, own) * (len(rows) - 1)).astype(jnp.int32)
            column = (ndtr(normal) * rows.shape[1]).astype(jnp.int32)
            return jnp.array(shapes, w.dtype).at[row, column].get(mode="clip")

        return jnp.where(is_up, draw(self.steps_up), draw(self.steps_down))

    @property
    def nominal_step(self) -> float:
        """The mean of both directions' steps at their middle nodes."""
        rows = (table[len(table) // 2] for table in (self.steps_up, self.steps_down))
        return self.step * float(np.mean(list(map(np.mean, rows))))

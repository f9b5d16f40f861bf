"""A device whose step is a straight line in its weight."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays, amount
from jaxanalog._src.hardware.devices.sampling import draw_deviations


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LinearStep(Device):
    """A device whose step shrinks linearly towards each bound, but need not vanish there.

        up = step_up (1 - slope_up w / w_max)        down = -step_down (1 - slope_down w / w_min)

    Steps are in device units. Towards a bound of zero the step is constant. Source: aihwkit 1.2,
    described in Rasch et al., IEEE AICAS 2021. `Device` lists the other fields.

    Attributes:
        slope_up: The share of the up step that is lost at `w_max`.
        slope_down: The share of the down step that is lost at `w_min`.
        slope_up_variation: Device-to-device standard deviation of `slope_up`, which is added to it.
        slope_down_variation: Device-to-device standard deviation of `slope_down`, added to it.
        allow_growing: Keep negative slopes. Otherwise each device takes the absolute value.
        slope_bounds: Whether the equations use the "nominal" bounds, or each device's "own".
        reverse_up: Use `w_min - reverse_margin` for `w_max`, so that up steps grow with `w`.
        reverse_down: Use `w_max + reverse_margin` for `w_min`.
        reverse_margin: Keeps a reversed step from vanishing at its bound, in device units.
    """

    slope_up: float = setting(0.0, checks.number)
    slope_down: float = setting(0.0, checks.number)
    slope_up_variation: float | None = amount()
    slope_down_variation: float | None = amount()
    allow_growing: bool = setting(False, checks.flag)
    slope_bounds: Literal["nominal", "own"] = setting(
        "nominal", checks.choice, options=("nominal", "own")
    )
    reverse_up: bool = setting(False, checks.flag)
    reverse_down: bool = setting(False, checks.flag)
    reverse_margin: float = setting(0.01, checks.number)

    shortcut = "linear"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("slope_up", "slope_down"):
            if getattr(self, name) < 0:
                self._refuse_idle(name, "allow_growing", self.allow_growing)
        slopes = self.slope_up, self.slope_down, self.slope_up_variation, self.slope_down_variation
        self._refuse_idle("subtract_symmetry_point", "a slope", any(slopes))
        is_reversed = self.reverse_up or self.reverse_down
        self._refuse_idle("reverse_margin", "reverse_up or reverse_down", is_reversed)

    def parameters(self, key: Array, shape: tuple[int, ...]) -> DeviceArrays:
        seed, up, down = prng.seeds(key), self.slope_up_variation, self.slope_down_variation
        deviations = draw_deviations(seed, shape, up=up, down=down)
        slopes = {
            "slope_up": self.slope_up + deviations["up"],
            "slope_down": self.slope_down + deviations["down"],
        }
        return slopes if self.allow_growing else {k: jnp.abs(v) for k, v in slopes.items()}

    def response(self, w: Array, own: DeviceArrays) -> tuple[Array, Array]:
        is_varied = self.slope_bounds == "own"
        low, high = (own["w_min"], own["w_max"]) if is_varied else (self.w_min, self.w_max)

        def factor(slope: Array, end: Array | float) -> Array:
            return 1 - slope * w / jnp.where(end == 0, jnp.inf, end)

        up = factor(own["slope_up"], low - self.reverse_margin if self.reverse_up else high)
        down = factor(own["slope_down"], high + self.reverse_margin if self.reverse_down else low)
        return own["step_up"] * up, -own["step_down"] * down

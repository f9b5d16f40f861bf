"""A device whose step changes exponentially with its weight."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays, amount

_LARGEST_EXPONENT = 60.0
"""A cap that keeps a step finite in float32. A step so large reaches a bound anyway."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ExponentialStep(Device):
    """A device whose step departs exponentially from a constant.

        s    = shift + 2 stretch w / (w_max - w_min)
        up   =  step_up   max(1 - amplitude_up   exp( steepness_up   s), 0)
        down = -step_down max(1 - amplitude_down exp(-steepness_down s), 0)

    A pulse's standard deviation is `cycle_noise (|its step| + noise_floor + noise_slope |w|)`.
    Steps are in device units. Source: aihwkit 1.2's fit to the ReRAM of Gong et al., Nat. Commun.
    9, 2102 (2018). `Device` lists the other fields.

    Attributes:
        amplitude_up: The share of the up step that is lost at `s = 0`. Negative values add to it.
        amplitude_down: The share of the down step that is lost at `s = 0`.
        steepness_up: The e-folds by which the up step's loss grows for each unit of `s`.
        steepness_down: The e-folds by which the down step's loss grows for each unit of `-s`.
        stretch: The change of `s` over half the range.
        shift: The value of `s` at `w = 0`.
        noise_floor: Noise that does not depend on the step, in device units.
        noise_slope: Noise that grows with the weight, as a share of the weight.
    """

    amplitude_up: float = setting(0.05, checks.number)
    amplitude_down: float = setting(0.05, checks.number)
    steepness_up: float = setting(3.0, checks.number)
    steepness_down: float = setting(3.0, checks.number)
    stretch: float = setting(1.0, checks.number)
    shift: float = setting(0.0, checks.number)
    noise_floor: float | None = amount()
    noise_slope: float | None = amount()

    shortcut = "smooth"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("noise_floor", "noise_slope"):
            self._refuse_idle(name, "cycle_noise", self.cycle_noise is not None)
        middle_s = self.shift + self.stretch * (self.w_max + self.w_min) / (self.w_max - self.w_min)
        for way, amplitude, steepness in (
            ("up", self.amplitude_up, self.steepness_up),
            ("down", self.amplitude_down, -self.steepness_down),
        ):
            lowest_exponent = steepness * middle_s - abs(steepness * self.stretch)
            if amplitude > 0 and math.log(amplitude) + lowest_exponent >= 0:
                raise ValueError(
                    f"amplitude_{way} is {amplitude}, which leaves no {way} step anywhere between"
                    " the bounds; lower it"
                )

    def response(self, w: Array, own: DeviceArrays) -> tuple[Array, Array]:
        s = self.shift + 2 * self.stretch * w / (own["w_max"] - own["w_min"])

        def factor(amplitude: float, exponent: Array) -> Array:
            return jnp.maximum(1 - amplitude * jnp.exp(jnp.minimum(exponent, _LARGEST_EXPONENT)), 0)

        return (
            own["step_up"] * factor(self.amplitude_up, self.steepness_up * s),
            -own["step_down"] * factor(self.amplitude_down, -self.steepness_down * s),
        )

    def noise(self, w: Array, own: DeviceArrays, step: Array, is_up: Array) -> Array:
        share = super().noise(w, own, step, is_up)
        if not self.noise_floor and not self.noise_slope:
            return share
        return jnp.abs(share) + (self.noise_floor or 0) + (self.noise_slope or 0) * jnp.abs(w)

    @property
    def nominal_step(self) -> float:
        """The mean down step at `w = 0`, as in aihwkit 1.2, or `step` if that is zero."""
        exponent = min(-self.steepness_down * self.shift, _LARGEST_EXPONENT)
        factor = max(1 - self.amplitude_down * math.exp(exponent), 0)
        return self.step * ((1 - max(self.asymmetry, 0)) * factor or 1)

"""A device whose step is a power of the distance to its bound."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays, amount
from jaxanalog._src.hardware.devices.sampling import draw_deviations


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class PowerStep(Device):
    """A device whose step follows a power of the share of the range that is left.

        up   =  step_up   ((w_max - w) / (w_max - w_min))^power_up
        down = -step_down ((w - w_min) / (w_max - w_min))^power_down

    Steps are in device units. Each device draws its two powers from `power` as it draws its two
    steps from `step`. Sources: Fusi and Abbott, Nat. Neurosci. 10, 485 (2007); Frascaroli et al.,
    Sci. Rep. 8, 7178 (2018). `Device` lists the other fields.

    Attributes:
        power: The nominal exponent.
        power_asymmetry: The share by which the down power (if positive) or the up power (if
            negative) is smaller.
        power_variation: Device-to-device standard deviation of both powers, as a share of `power`.
        power_asymmetry_variation: Device-to-device standard deviation of what is added to the up
            power and taken from the down power, as a share of `power`.
    """

    power: float = setting(1.0, checks.number, at_least=0, at_most=100)
    power_asymmetry: float = setting(0.0, checks.number, at_least=-1, at_most=1)
    power_variation: float | None = amount()
    power_asymmetry_variation: float | None = amount()

    shortcut = "smooth"

    def parameters(self, key: Array, shape: tuple[int, ...]) -> DeviceArrays:
        sizes = {"gain": self.power_variation, "skew": self.power_asymmetry_variation}
        deviations = draw_deviations(prng.seeds(key), shape, **sizes)
        gain, skew = 1 + deviations["gain"], deviations["skew"]
        powers = {
            "power_up": self.power * (gain + skew + min(self.power_asymmetry, 0)),
            "power_down": self.power * (gain - skew - max(self.power_asymmetry, 0)),
        }
        return powers if self.allow_inverted else {k: jnp.abs(v) for k, v in powers.items()}

    def response(self, w: Array, own: DeviceArrays) -> tuple[Array, Array]:
        def factor(distance: Array, power: Array) -> Array:
            return jnp.maximum(distance / (own["w_max"] - own["w_min"]), 1e-12) ** power

        return (
            own["step_up"] * factor(own["w_max"] - w, own["power_up"]),
            -own["step_down"] * factor(w - own["w_min"], own["power_down"]),
        )

    @property
    def nominal_step(self) -> float:
        """The step in the middle of the range."""
        return self.step * math.pow(0.5, self.power)

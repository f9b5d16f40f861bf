"""A device that saturates gradually."""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays, amount


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SoftBounds(Device):
    """A device whose step shrinks linearly, to zero at the bound that it approaches.

        up = step_up (1 - w / w_max)        down = -step_down (1 - w / w_min)

    Steps are in device units. Towards a bound of zero the step is constant. Source: Fusi and
    Abbott, Nat. Neurosci. 10, 485 (2007), in the form that aihwkit 1.2 gives it. `Device` lists the
    other fields.

    Attributes:
        slope_up_variation: Device-to-device standard deviation of the up step's slope, as a share
            of it. Each device's `w_max` is divided by `|1 + slope_up_variation z|`.
        slope_down_variation: Device-to-device standard deviation of the down step's slope, as a
            share of it. Each device's `w_min` is divided by `|1 + slope_down_variation z|`.
    """

    slope_up_variation: float | None = amount()
    slope_down_variation: float | None = amount()

    shortcut = "linear"

    @classmethod
    def from_pulse_count(
        cls, *, pulses: int, rate: float, low: float = -1.0, high: float = 1.0, **settings: object
    ) -> Self:
        """Return the device for a measured ramp of `pulses` up pulses from `low` to `high`.

        The ramp is taken as `low + B (1 - exp(-rate n))`. Then, as in aihwkit 1.2,
        `step = B rate`, the bounds are `low` and `low + B`, and `asymmetry = 1 + 2 low / B`.
        `step` is the ramp's first step but acts at `w = 0`, so the device climbs faster.

        >>> round(SoftBounds.from_pulse_count(pulses=100, rate=0.05).step, 4)
        0.1007
        """
        pulses = checks.integer("pulses", pulses, at_least=1)
        rate = checks.number("rate", rate, above=0)
        low, high = checks.number("low", low, at_most=0), checks.number("high", high, above=low)
        span = (high - low) / -math.expm1(-pulses * rate)
        build: Callable[..., Self] = cls  # The class checks the settings' types itself.
        return build(
            step=span * rate, w_min=low, w_max=low + span, asymmetry=1 + 2 * low / span, **settings
        )

    def response(self, w: Array, own: DeviceArrays) -> tuple[Array, Array]:
        high = jnp.where(own["w_max"] > 0, own["w_max"], jnp.inf)
        low = jnp.where(own["w_min"] < 0, own["w_min"], jnp.inf)
        return own["step_up"] * (1 - w / high), -own["step_down"] * (1 - w / low)

    def _bounds(self, low: Array, high: Array, deviations: DeviceArrays) -> tuple[Array, Array]:
        # A step's slope is the step over its bound, so a steeper slope is a nearer bound.
        spans_zero = (low < 0) & (high > 0)
        low /= jnp.where(spans_zero, jnp.abs(1 + deviations["slope_down"]), 1)
        high /= jnp.where(spans_zero, jnp.abs(1 + deviations["slope_up"]), 1)
        return low, high

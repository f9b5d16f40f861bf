"""The phase-change memory of IBM's Hermes chip."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import continuous, setting
from jaxanalog._src.hardware.memories.memory import coefficients, polynomial
from jaxanalog._src.hardware.memories.pcm import PowerLaw


class _Curve(NamedTuple):
    """A fit in `r = g / g_max`: a clipped line in `ln r`, and past a knee a polynomial in `r`."""

    knee: float  # The `r` at which the polynomial takes over.
    line: tuple[float, float]  # The intercept and the slope.
    limits: tuple[float, float]
    above: tuple[float, ...]  # The polynomial's coefficients, the constant first.

    def at(self, share: Array) -> Array:
        below = jnp.clip(polynomial(self.line, jnp.log(share)), *self.limits)
        return jnp.where(share < self.knee, below, polynomial(self.above, share))


class _Fit(NamedTuple):
    """The chip's measurements for one number of devices, in microsiemens and seconds."""

    g_max: float
    onset: float
    programming_noise: tuple[float, ...]
    exponent_spread: _Curve
    flicker: _Curve


_MEAN_EXPONENT = _Curve(0.0945, (-0.0182, -0.0387), (0.072, 0.13), (0.0736, -0.0126, -0.0436))
FITS = {
    1: _Fit(
        10.35,
        200.0,
        (0.15781817, 2.32443916, -2.16310839, 0.68841818),
        _Curve(0.3039, (-0.0023, -0.012), (0.0124, 0.04), (0.0104, 0.0116, -0.0165)),
        _Curve(0.1591, (0.0038, -0.0078), (0.0179, 0.04), (0.0088, 0.0768, -0.1352, 0.0664)),
    ),
    2: _Fit(
        20.7,
        300.0,
        (0.16603222, 4.71806468, -8.48101252, 4.68961419),
        _Curve(0.3055, (-0.0057, -0.0117), (0.0091, 0.04), (0.0073, 0.0093, -0.0118)),
        _Curve(0.16, (-0.0069, -0.0117), (0.015, 0.04), (0.0123, 0.0211, -0.028, 0.0069)),
    ),
}
"""The fits for one device, and for two in parallel."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Hermes(PowerLaw):
    """Phase-change memory, as measured on IBM's 64-core Hermes chip.

        g(t) = programmed (1 + t / onset)^-nu (1 + q z)

    The equations are those of `PCM`, with the chip's own fits for the programming noise, the drift
    exponent `nu` and the read noise `q`. Conductances are in microsiemens, and `t` in seconds.
    Sources: Le Gallo et al., Nat. Electron. 6, 680 (2023); Vasilopoulos et al., IEEE Trans.
    Electron Devices (2023); in the form that aihwkit 1.2 gives them. `PCM` lists the other fields.

    Attributes:
        devices: The devices in parallel that make one conductance, 1 or 2.
        g_max: At most 10.35 microsiemens for each device. The default is for two devices.
        onset: The time between the last pulse and the end of programming. By default it is 200 s
            for one device, and 300 s for two.
        programming_noise: The coefficients of a polynomial in `target / g_max`, the constant first,
            in microsiemens at the largest `g_max`. By default they are the chip's.
    """

    devices: int = setting(2, checks.integer, at_least=1, at_most=2)
    g_max: float = continuous(20.7, above=0)
    onset: float | None = continuous(None, above=0)  # type: ignore[assignment]
    read_time: float = continuous(512e-9, above=0)
    programming_noise: tuple[float, ...] | None = coefficients(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.g_max > (most := FITS[self.devices].g_max):
            raise ValueError(
                f"g_max is {self.g_max}, beyond what was measured with devices={self.devices};"
                f" use at most {most}"
            )

    @property
    def _onset_seconds(self) -> float:
        return FITS[self.devices].onset if self.onset is None else self.onset

    def _programming_deviation(self, share: Array) -> Array:
        fit = FITS[self.devices]
        noise = polynomial(self.programming_noise or fit.programming_noise, share)
        return self.g_max / fit.g_max * noise

    def _drift_exponent(self, share: Array) -> tuple[Array, Array]:
        return _MEAN_EXPONENT.at(share), FITS[self.devices].exponent_spread.at(share)

    def _relative_read_noise(self, share: Array) -> Array:
        return FITS[self.devices].flicker.at(share)

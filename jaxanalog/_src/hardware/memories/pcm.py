"""Phase-change memory, and the power law of drift that all models of it share."""

import abc
import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, continuous, required, setting
from jaxanalog._src.hardware.memories.memory import (
    Memory,
    Written,
    coefficients,
    flicker_growth,
    normal,
    polynomial,
)

_SMALLEST_SHARE = 1e-7
"""A floor on a conductance over `g_max`, since the fits take its logarithm or a negative power."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class PowerLaw(Memory):
    """Programming noise, drift by a power of time, and 1/f noise, by the equations in `PCM`.

    A subclass supplies the three fits, each a function of a conductance as a share of `g_max`.
    """

    programming_noise_scale: float = continuous(1.0, at_least=0)
    drift_scale: float = continuous(1.0, at_least=0)
    read_noise_scale: float = continuous(1.0, at_least=0)
    onset: float = continuous(20.0, above=0)
    read_time: float = continuous(250e-9, above=0)

    @abc.abstractmethod
    def _programming_deviation(self, share: Array) -> Array:
        """Return the programming error's standard deviation at a target, in microsiemens."""

    @abc.abstractmethod
    def _drift_exponent(self, share: Array) -> tuple[Array | float, Array | float]:
        """Return the mean and the standard deviation of the drift exponent at a target."""

    @abc.abstractmethod
    def _relative_read_noise(self, share: Array) -> Array | float:
        """Return the 1/f noise at a programmed conductance, as a share of that conductance."""

    @property
    def _onset_seconds(self) -> float:
        return self.onset

    def programmed(self, key: Array, target: Array) -> Array:
        spread = self.programming_noise_scale * self._programming_deviation(target / self.g_max)
        return jnp.maximum(target + spread * normal(key, target), 0)

    def drifted(self, key: Array, written: Written, seconds: Array) -> Array:
        g, onset = written.conductance, self._onset_seconds
        mean, spread = self._drift_exponent(
            jnp.maximum(written.target / self.g_max, _SMALLEST_SHARE)
        )
        exponent = self.drift_scale * jnp.abs(mean + spread * normal(written.key, g))
        noise = self._relative_read_noise(jnp.maximum(g / self.g_max, _SMALLEST_SHARE))
        noise *= self.read_noise_scale * flicker_growth(seconds + onset, self.read_time)
        remaining = jnp.exp(-exponent * jnp.log1p(seconds / onset))
        return jnp.maximum(g * remaining * (1 + noise * normal(key, g)), 0)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class DriftTable(Config):
    """Measured drift exponents, which `PCM` interpolates in place of its fit.

    Source: Li et al., Adv. Electron. Mater. 9, 2201190 (2023).

    >>> table = DriftTable(conductances=[0, 25], means=[0.1, 0.04], deviations=[0.03, 0.01])
    >>> PCM(drift_table=table).drift_table.means
    (0.1, 0.04)

    Attributes:
        conductances: Rising target conductances in microsiemens, which span the memory's range.
        means: The exponent's mean at each conductance.
        deviations: The exponent's device-to-device standard deviation at each conductance.
    """

    conductances: tuple[float, ...] = required(checks.several, each=checks.number, at_least=0)
    means: tuple[float, ...] = required(checks.several, each=checks.number)
    deviations: tuple[float, ...] = required(checks.several, each=checks.number, at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if list(self.conductances) != sorted(set(self.conductances)):
            raise ValueError(f"conductances is {self.conductances}; make them rise")
        for name in ("means", "deviations"):
            if len(getattr(self, name)) != len(self.conductances):
                raise ValueError(f"{name} is {getattr(self, name)}; give one for each conductance")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class PCM(PowerLaw):
    """Phase-change memory, by a statistical model of an array of a million devices.

    With `r` a device's target and `p` its programmed conductance, both over `g_max`:

        programmed = target + (g_max / 25) (0.26348 + 1.965 r - 1.1731 r^2) z
        nu   = |clip(0.0244 - 0.0155 ln r, 0.049, 0.1)
                + clip(-0.0059 - 0.0125 ln r, 0.008, 0.045) z|
        q    = min(0.0088 / p^0.65, 0.2) sqrt(ln((t + onset + read_time) / (2 read_time)))
        g(t) = programmed (1 + t / onset)^-nu (1 + q z)

    Conductances are in microsiemens and `t` in seconds, and each `z` is a standard normal. Each
    device keeps its `nu`, and no conductance falls below 0. Source: Nandakumar et al., IEEE ICECS
    (2019), in the form that aihwkit 1.2 gives it. `Memory` lists the other fields.

    Attributes:
        programming_noise: The coefficients of the polynomial in `r`, the constant first, in
            microsiemens at a `g_max` of 25.
        programming_noise_scale: A factor on the programming noise.
        drift_scale: A factor on `nu`.
        read_noise_scale: A factor on `q`.
        onset: The time between the last pulse and the end of programming, in seconds.
        read_time: The length of one read, in seconds.
        drift_table: The mean and the spread of `nu`, in place of the fit.
    """

    programming_noise: tuple[float, ...] = coefficients((0.26348, 1.965, -1.1731))
    drift_table: DriftTable | None = setting(
        None, checks.instance, kind=DriftTable, example="ja.memories.DriftTable(...)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        nodes = self.drift_table.conductances if self.drift_table else (self.g_min, self.g_max)
        if nodes[0] > self.g_min or nodes[-1] < self.g_max:
            raise ValueError(
                f"drift_table.conductances run from {nodes[0]} to {nodes[-1]}; make them span g_min"
                f" to g_max, {self.g_min} to {self.g_max}"
            )

    def _programming_deviation(self, share: Array) -> Array:
        return self.g_max / 25 * polynomial(self.programming_noise, share)

    def _drift_exponent(self, share: Array) -> tuple[Array, Array]:
        if table := self.drift_table:
            g, nodes = share * self.g_max, jnp.array(table.conductances)
            mean, spread = (
                jnp.interp(g, nodes, jnp.array(c)) for c in (table.means, table.deviations)
            )
            return mean, spread
        log = jnp.log(share)
        return (
            jnp.clip(0.0244 - 0.0155 * log, 0.049, 0.1),
            jnp.clip(-0.0059 - 0.0125 * log, 0.008, 0.045),
        )

    def _relative_read_noise(self, share: Array) -> Array:
        return jnp.minimum(0.0088 * jnp.exp(-0.65 * jnp.log(share)), 0.2)  # Faster than a power.

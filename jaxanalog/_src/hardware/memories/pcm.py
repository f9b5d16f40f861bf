"""Phase-change memory."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, required, setting
from jaxanalog._src.hardware.memories.memory import coefficients, polynomial
from jaxanalog._src.hardware.memories.power_law import PowerLaw

_COLUMN = {"each": checks.number, "at_least": 0}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class DriftTable(Config):
    """Measured drift exponents, which are interpolated.

    Source: Li et al., Adv. Electron. Mater. 9, 2201190 (2023).

    Attributes:
        conductances: Rising targets, which span the memory's range.
        means: The exponent's mean at each.
        deviations: Its standard deviation.
    """

    conductances: tuple[float, ...] = required(checks.several, **_COLUMN)
    means: tuple[float, ...] = required(checks.several, each=checks.number)
    deviations: tuple[float, ...] = required(checks.several, **_COLUMN)

    def __post_init__(self) -> None:
        super().__post_init__()
        if list(self.conductances) != sorted(set(self.conductances)):
            raise ValueError(f"conductances is {self.conductances}; make them rise")
        for name in ("means", "deviations"):
            if len(getattr(self, name)) != len(self.conductances):
                raise ValueError(f"{name} is {getattr(self, name)}; give one for each conductance")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class PCM(PowerLaw):
    """The statistical model of an array of a million phase-change devices.

    With `r` a device's target and `p` its programmed conductance, both over `g_max`:

        programmed = target + (g_max / 25) (0.26348 + 1.965 r - 1.1731 r^2) z
        nu   = |clip(0.0244 - 0.0155 ln r, 0.049, 0.1)
                + clip(-0.0059 - 0.0125 ln r, 0.008, 0.045) z|
        q    = min(0.0088 / p^0.65, 0.2) sqrt(ln((t + onset + read_time) / (2 read_time)))
        g(t) = programmed (1 + t / onset)^-nu (1 + q z)

    Each device keeps its `nu`, and no conductance falls below 0. Source: Nandakumar et al., IEEE
    ICECS (2019), in the form that aihwkit 1.2 gives it. `Memory` lists the other fields.

    Attributes:
        programming_noise: The coefficients of the polynomial in `r`, the constant first, in
            microsiemens at a `g_max` of 25.
        programming_noise_scale: A factor on that noise.
        drift_scale: A factor on `nu`.
        read_noise_scale: A factor on `q`.
        onset: The time between the last pulse and the end of programming.
        read_time: The length of one read.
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

    def _spread(self, share: Array) -> Array:
        return self.g_max / 25 * polynomial(self.programming_noise, share)

    def _exponent(self, share: Array) -> tuple[Array, Array]:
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

    def _flicker(self, share: Array) -> Array:
        return jnp.minimum(0.0088 * share**-0.65, 0.2)

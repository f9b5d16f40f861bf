"""A memory whose drift does not depend on its state."""

import dataclasses

from jax import Array

from jaxanalog._src.base.frozen_config import continuous
from jaxanalog._src.hardware.memories.memory import coefficients, polynomial
from jaxanalog._src.hardware.memories.pcm import PowerLaw


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class StateIndependent(PowerLaw):
    """A memory like `PCM` with constants in place of its fits, for studies of one effect.

        programmed = target + programming_noise(target / g_max) z
        nu   = |exponent + exponent_deviation z|
        q    = sqrt(ln((t + onset + read_time) / (2 read_time))) / g_max
        g(t) = programmed (1 + t / onset)^-nu (1 + q z)

    Conductances are in microsiemens, and `t` in seconds. Source: aihwkit 1.2. `PCM` lists the other
    fields.

    Attributes:
        programming_noise: The coefficients of a polynomial, the constant first, in microsiemens
            whatever `g_max` is.
        exponent: The mean of `nu`.
        exponent_deviation: The device-to-device standard deviation of `nu`.
    """

    programming_noise: tuple[float, ...] = coefficients((0.2,))
    exponent: float = continuous(0.1, at_least=0)
    exponent_deviation: float = continuous(0.05, at_least=0)

    def _programming_deviation(self, share: Array) -> Array:
        return polynomial(self.programming_noise, share)

    def _drift_exponent(self, share: Array) -> tuple[float, float]:
        return self.exponent, self.exponent_deviation

    def _relative_read_noise(self, share: Array) -> float:
        return 1 / self.g_max

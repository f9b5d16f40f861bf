"""A memory whose drift does not depend on its state."""

import dataclasses
from typing import Any

from jax import Array

from jaxanalog._src.base.frozen_config import continuous
from jaxanalog._src.hardware.memories.memory import coefficients, polynomial
from jaxanalog._src.hardware.memories.power_law import PowerLaw


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class StateIndependent(PowerLaw):
    """The equations of `PCM` with constants in place of its fits, for studies of one effect.

    The factor before the root in `q` is `1 / g_max`. Source: aihwkit 1.2. `PCM` lists the other
    fields.

    Attributes:
        programming_noise: In microsiemens, whatever `g_max` is.
        exponent: The mean of `nu`.
        exponent_deviation: Its standard deviation.
    """

    programming_noise: tuple[float, ...] = coefficients((0.2,))
    exponent: float = continuous(0.1, at_least=0)
    exponent_deviation: float = continuous(0.05, at_least=0)

    def _spread(self, share: Array) -> Array:
        return polynomial(self.programming_noise, share)

    def _exponent(self, share: Array) -> tuple[Any, Any]:
        return self.exponent, self.exponent_deviation

    def _flicker(self, share: Array) -> Any:
        return 1 / self.g_max

"""Resistive memory of a conductive metal oxide on hafnium oxide."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import continuous, setting
from jaxanalog._src.hardware.memories.conductance_mappings import Mapping, SingleDevice
from jaxanalog._src.hardware.memories.memory import (
    Memory,
    Written,
    coefficients,
    flicker_growth,
    normal,
    polynomial,
)

PROGRAMMING_NOISE = {0.2: (0.00081107, 0.00106879), 2.0: (0.0112185391, 0.01129027418)}
"""The programming noise, by the programming loop's acceptance range in per cent of the target."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CMOReRAM(Memory):
    """Resistive memory of a conductive metal oxide, which relaxes with the logarithm of time.

        programmed = target + programming_noise(target) z
        relaxed    = programmed + shift ln t + (spread + spread_growth ln t) z
        g(t)       = relaxed + read_noise log10(relaxed) sqrt(ln((t + read_time) / (2 read_time))) z

    Conductances are in microsiemens, and `t` in seconds. `g(t)` is clipped to the range, and at
    `t = 0` it is the programmed value. The fit starts at 1 s, and earlier times have the relaxation
    of 1 s. Source: aihwkit 1.2's fit to measurements by Falcone et al. at IBM Research. `Memory`
    lists the other fields.

    Attributes:
        programming_noise: A polynomial in the target in microsiemens, the constant first. The
            default is for programming to within 0.2 %; for 2 % it is `(0.01122, 0.01129)`.
        shift: The mean relaxation, in microsiemens for each e-fold of time.
        spread: The relaxation's standard deviation after a second, in microsiemens.
        spread_growth: The growth of `spread`, in microsiemens for each e-fold of time.
        read_noise: The scale of the 1/f noise, in microsiemens.
        read_time: The length of one read, in seconds.
        programming_noise_scale: A factor on the programming noise.
        drift_scale: A factor on the relaxation.
        read_noise_scale: A factor on the read noise.
    """

    g_min: float = continuous(9.0, at_least=0)
    g_max: float = continuous(88.2, above=0)
    mapping: Mapping = setting(
        SingleDevice(), checks.instance, kind=Mapping, example="ja.memories.SingleDevice()"
    )
    programming_noise: tuple[float, ...] = coefficients(PROGRAMMING_NOISE[0.2])
    shift: float = continuous(-0.08900206)
    spread: float = continuous(0.41183342, at_least=0)
    spread_growth: float = continuous(0.04201137, at_least=0)
    read_noise: float = continuous(0.0277316483, at_least=0)
    read_time: float = continuous(1e-6, above=0)
    programming_noise_scale: float = continuous(1.0, at_least=0)
    drift_scale: float = continuous(1.0, at_least=0)
    read_noise_scale: float = continuous(1.0, at_least=0)

    def programmed(self, key: Array, target: Array) -> Array:
        spread = self.programming_noise_scale * polynomial(self.programming_noise, target)
        return jnp.maximum(target + spread * normal(key, target), 0)

    def drifted(self, key: Array, written: Written, seconds: Array) -> Array:
        start, log_time = written.conductance, jnp.log(jnp.maximum(seconds, 1))
        spread = self.spread + self.spread_growth * log_time
        g = start + self.drift_scale * (self.shift * log_time + spread * normal(key, start))
        noise = self.read_noise_scale * self.read_noise * flicker_growth(seconds, self.read_time)
        g += noise * jnp.log10(jnp.maximum(g, 1e-3)) * normal(key, g, 1)
        return jnp.where(seconds == 0, start, jnp.clip(g, self.g_min, self.g_max))

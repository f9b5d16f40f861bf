"""The form that the models of phase-change memory share."""

import abc
import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base.frozen_config import continuous
from jaxanalog._src.hardware.memories.memory import Memory, Written, flicker, normal


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class PowerLaw(Memory):
    """Programming noise, drift by a power of time, and 1/f noise. `PCM` has the equations."""

    programming_noise_scale: float = continuous(1.0, at_least=0)
    drift_scale: float = continuous(1.0, at_least=0)
    read_noise_scale: float = continuous(1.0, at_least=0)
    onset: float = continuous(20.0, above=0)
    read_time: float = continuous(250e-9, above=0)

    @abc.abstractmethod
    def _spread(self, share: Array) -> Array:
        """Return the programming noise, for targets that are this share of `g_max`."""

    @abc.abstractmethod
    def _exponent(self, share: Array) -> tuple[Any, Any]:
        """Return the mean and the standard deviation of the drift exponent, likewise."""

    @abc.abstractmethod
    def _flicker(self, share: Array) -> Any:
        """Return the 1/f noise over the conductance, for devices programmed to this share."""

    @property
    def _onset(self) -> Any:
        return self.onset

    def _program(self, key: Array, target: Array) -> Array:
        spread = self.programming_noise_scale * self._spread(target / self.g_max)
        return jnp.maximum(target + spread * normal(key, target), 0)

    def _drift(self, key: Array, written: Written, seconds: Array) -> Array:
        g, onset = written.conductance, self._onset
        mean, spread = self._exponent(jnp.maximum(written.target / self.g_max, _TINY))
        exponent = self.drift_scale * jnp.abs(mean + spread * normal(written.key, g))
        noise = self._flicker(jnp.maximum(g / self.g_max, _TINY))
        noise *= self.read_noise_scale * flicker(seconds + onset, self.read_time)
        kept = jnp.exp(-exponent * jnp.log1p(seconds / onset))
        return jnp.maximum(g * kept * (1 + noise * normal(key, g)), 0)


_TINY = 1e-7

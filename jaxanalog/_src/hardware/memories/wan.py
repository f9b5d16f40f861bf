"""The resistive memory of the NeuRRAM chip."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import continuous, setting
from jaxanalog._src.hardware.memories.memory import Memory, Written, normal, polynomial

_NOISE = (
    (0.348, 16.03, -43.853, 45.393, -16.815),
    (0.701, 22.086, -50.773, 47.095, -16.458),
    (0.782, 20.274, -43.507, 37.062, -11.934),
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class WanReRAM(Memory):
    """The NeuRRAM chip's resistive memory, whose scatter was measured at a few times.

        g(t) = max(target + noise_scale noise_t(target / g_max) z, 0)

    Conductances are in microsiemens, and `t` in seconds. Programming has the first time's noise.
    Each time is a new draw, so nothing of the programmed conductances is kept. Between the times
    the noise is interpolated in `ln t`, and other times are refused. Source: Wan et al., Nature
    608, 504 (2022), as aihwkit 1.2 fits it. `Memory` lists the other fields.

    Attributes:
        times: Rising times in seconds; by default a second, a day and two days.
        noise: A polynomial for each time, the constant first, in microsiemens. The defaults were
            fitted at a `g_max` of 40.
        noise_scale: A factor on the noise.
    """

    g_max: float = continuous(40.0, above=0)
    times: tuple[float, ...] = setting(
        (1.0, 86_400.0, 172_800.0), checks.several, each=checks.number, above=0
    )
    noise: tuple[tuple[float, ...], ...] = setting(
        _NOISE, checks.several, each=functools.partial(checks.several, each=checks.number)
    )
    noise_scale: float = continuous(1.0, at_least=0)

    drifts_from_programming = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if list(self.times) != sorted(set(self.times)):
            raise ValueError(f"times is {self.times}; make them rise")
        if len(self.noise) != len(self.times):
            raise ValueError(f"noise has {len(self.noise)} polynomials; give one for each time")

    @property
    def time_range(self) -> tuple[float, float]:
        return self.times[0], self.times[-1]

    def _scattered(self, key: Array, target: Array, coefficients: Sequence[Array | float]) -> Array:
        spread = self.noise_scale * polynomial(coefficients, target / self.g_max)
        return jnp.maximum(target + spread * normal(key, target), 0)

    def programmed(self, key: Array, target: Array) -> Array:
        return self._scattered(key, target, self.noise[0])

    def drifted(self, key: Array, written: Written, seconds: Array) -> Array:
        length = max(map(len, self.noise))
        table = jnp.array([row + (0.0,) * (length - len(row)) for row in self.noise])
        nodes = jnp.log(jnp.array(self.times))
        now = [jnp.interp(jnp.log(seconds), nodes, column) for column in table.T]
        return self._scattered(key, written.target, now)

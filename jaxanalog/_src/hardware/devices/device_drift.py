"""Drift of a pulsed device with the time since it was written."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.frozen_config import Config, setting


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Drift(Config):
    """Drift of a pulsed device, by a power of the time `t` since it was written to `w0`.

        w  = rest + (w0 - rest) max(t / onset, 1)^-nu + noise z
        nu = exponent (1 + exponent_variation z1) (1 + exponent_noise z2) - exponent_slope ln g
        g  = (w - zero_conductance) / unit_conductance

    `z1` is drawn once for each device, and `z` and `z2` whenever time passes. Source: Oh et al.,
    IEEE Electron Device Lett. 40, 1325 (2019), in the form that aihwkit 1.2 gives it.

    Attributes:
        exponent: The mean exponent.
        onset: The time at which drift starts, in seconds.
        rest: The weight towards which devices drift, in device units.
        exponent_variation: Device-to-device standard deviation of the exponent, as a share of it.
        exponent_noise: Standard deviation of the exponent each time that time passes, as a share.
        exponent_slope: How much the exponent falls for each e-fold of conductance.
        zero_conductance: The weight at which the conductance would be zero, in device units.
        unit_conductance: The conductance at which `exponent` holds, in device units.
        noise: Standard deviation added after the drift, in device units.
        tolerance: A change by more than this many device units counts as a write.
    """

    exponent: float = setting(0.05, checks.number, above=0)
    onset: float = setting(1.0, checks.number, above=0)
    rest: float = setting(0.0, checks.number)
    exponent_variation: float | None = setting(None, checks.number, at_least=0)
    exponent_noise: float | None = setting(None, checks.number, at_least=0)
    exponent_slope: float | None = setting(None, checks.number)
    zero_conductance: float = setting(0.0, checks.number)
    unit_conductance: float = setting(1.0, checks.number, above=0)
    noise: float | None = setting(None, checks.number, at_least=0)
    tolerance: float = setting(1e-7, checks.number, at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("zero_conductance", "unit_conductance"):
            self._refuse_idle(name, "exponent_slope", self.exponent_slope is not None)


def drifted(
    seed: Array, drift: Drift, exponent: Array, start: Array, w: Array, seconds: Array
) -> Array:
    """Return the weights `seconds` after they were written to `start`.

    `w` are the present weights, on which the exponent may depend.
    """
    if drift.exponent_noise:
        exponent *= 1 + drift.exponent_noise * prng.normal_like(prng.fork(seed, 0), w)
    if drift.exponent_slope:
        conductance = (w - drift.zero_conductance) / drift.unit_conductance
        exponent -= drift.exponent_slope * jnp.log(jnp.maximum(conductance, 1e-6))
    w = drift.rest + (start - drift.rest) * jnp.maximum(seconds / drift.onset, 1) ** -exponent
    if drift.noise:
        w += drift.noise * prng.normal_like(prng.fork(seed, 1), w)
    return w

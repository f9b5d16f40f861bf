"""The digital scaling of each row, before its DAC."""

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base.arrays import abs_max
from jaxanalog._src.base.jax import tracing_modes
from jaxanalog._src.base.quantization import straight_through
from jaxanalog._src.read.converters.io_config import IO, adc, dac, most_reduction


def peaks(x: Array, io: IO) -> Array | None:
    """Return each row's magnitude that goes to the DAC's bound, if rows are scaled."""
    return _peak(x, io) if io.input_scaling else None


def to_dac(x: Array, peak: Array | None, io: IO) -> Array:
    """Return rows as the DAC gets them."""
    if peak is None:
        return x
    unit = x / jnp.where(peak == 0, 1, peak)
    # XLA may divide by way of a reciprocal, which misses 1 by a bit. Once halved, the largest input
    # lies exactly between two DAC levels, so that bit would decide between them.
    exact = jnp.where(jnp.abs(x) - peak == 0, jnp.sign(x), unit)
    return straight_through(unit, exact) * dac(io).bound


def _peak(x: Array, io: IO) -> Array:
    if io.input_scaling == "constant":
        return _capped(jnp.full((*x.shape[:-1], 1), jnp.inf, x.dtype), io)
    if io.input_scaling == "worst_case":
        return worst_case(x, io) * dac(io).bound
    peak = _largest(jnp.maximum(x, 0) if io.input_scaling == "max" else x)
    if io.input_scaling == "mean_abs_max":  # A row that is zero or not finite keeps to itself.
        counts = jnp.isfinite(peak) & (peak > 0)
        mean = jnp.mean(peak, -2, keepdims=True, where=counts)
        peak = jnp.where(counts, mean, peak)
    return _capped(peak, io)


def _largest(x: Array) -> Array:
    peak = abs_max(x, -1)[..., None]
    if not tracing_modes.differentiating.value:
        return peak
    return straight_through(jnp.abs(x).max(-1, keepdims=True), peak)


def _capped(peak: Array, io: IO) -> Array:
    return peak if io.max_input is None else jnp.minimum(peak, io.max_input)


def worst_case(x: Array, io: IO) -> Array:
    """Return the scale at which all inputs of one sign, on large weights, just fit the ADC."""
    bound = dac(io).bound
    least = _capped(_largest(x), io) / (1 if bound is None else bound)
    sums = (jnp.maximum(part, 0).sum(-1, keepdims=True) for part in (x, -x))
    wanted = jnp.maximum(*sums) * io.assumed_max_weight / adc(io).bound
    if dac(io).steps:
        wanted = jnp.minimum(wanted, least * most_reduction(io))
    return jnp.maximum(least, wanted)

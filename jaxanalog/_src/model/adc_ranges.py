"""What becomes of calibrated ADC ranges when a layer's tiles change."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.model.programming import named
from jaxanalog._src.read.crossbar import Crossbar
from jaxanalog._src.read.io_config import BEFORE_THE_ADC

FIELDS = tuple(f"forward.{name}" for name in BEFORE_THE_ADC)
"""The settings of the periphery whose change makes calibrated ADC ranges wrong."""


def is_calibrated(crossbar: Crossbar) -> bool:
    """Return whether any ADC may have another range than the nominal one."""
    shares = crossbar.adc_range
    return shares is not None and (checks.is_traced(shares) or bool((shares != 1).any()))


def uncalibrated(crossbar: Crossbar) -> Crossbar:
    """Return the crossbar with each ADC's range at its nominal bound."""
    shares = crossbar.adc_range
    return crossbar if shares is None else replace(crossbar, adc_range=jnp.ones_like(shares))


def carried(path: str, old: Crossbar, new: Crossbar, has_new_inputs: bool = False) -> Crossbar:
    """Return `new` with the ranges that the old calibration gives it, or refuse if there are none.

    A column's range follows its weight scale. `has_new_inputs` says that input ranges have changed.
    """
    if new.adc_range is None or not is_calibrated(old):
        return new
    tile, shares = new.placement.tile, old.adc_range
    assert shares is not None
    as_before = new.with_tile(tile.replace(weight_scaling=old.placement.tile.weight_scaling))
    if as_before.placement.has_adc_ranges_of(old.placement) and not has_new_inputs:
        ratio = _scales(old) / _scales(new)
        if not checks.is_anywhere(ratio != 1) and not checks.is_traced(ratio):
            return replace(new, adc_range=shares)
        is_even = tile.adc_range == "column" or not checks.is_anywhere(jnp.ptp(ratio, -1) > 1e-5)
        if is_even and not tile.slicing:
            return replace(new, adc_range=jnp.where(shares == 1, shares, shares * ratio))
    raise ValueError(
        f"adc_range of {named(path)} was calibrated for other tiles or settings; change the model"
        " first and calibrate it after, as a sweep does with calibrate=lambda model:"
        " ja.inference.calibrate(model, batches)"
    )


def _scales(crossbar: Crossbar) -> Array:
    """Return the weight scales in force, `[*stack, input tiles, n_out]`."""
    scales: Array | None = crossbar.over_stack(lambda one: one.scale)
    if scales is not None:
        return scales
    layout = crossbar.placement.layout
    return jnp.ones((*crossbar.stack, len(layout.inputs.sizes), layout.n_out))

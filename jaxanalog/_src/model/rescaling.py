"""Choosing the input scales that move activations' outliers into the weights."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.model import adc_ranges, calibration, reconfiguration
from jaxanalog._src.model.array_placement import beside
from jaxanalog._src.model.magnitudes import Magnitudes
from jaxanalog._src.model.programming import Crossbars, named
from jaxanalog._src.read.crossbar import Crossbar

_FAINTEST = 1e-5
"""A line's peak counts as at least this share of its layer's largest, so no factor is extreme."""


def rescale(crossbars: Crossbars, run: calibration.Run, share: float) -> Crossbars:
    """Return the crossbars with input scales from one run over the data, and with unset ranges."""
    fresh = {path: _with_unit_scales(path, crossbar) for path, crossbar in crossbars.items()}
    found = {}
    for path, crossbar in fresh.items():
        lines = crossbar.placement.groups * crossbar.placement.kernel_layout.n_in
        found[path] = Magnitudes(math.prod(crossbar.stack), np.arange(lines), lines, "max", 1, 1)
    peaks = calibration.measured(fresh, run, found, are_inputs=True)
    return {path: _rescaled(fresh[path], peaks[path], share) for path in fresh}


def _with_unit_scales(path: str, crossbar: Crossbar) -> Crossbar:
    """Return a crossbar with input scales of 1, and without what was fitted to other scales."""
    if crossbar.programming is not None:
        raise ValueError(f"{named(path)} is programmed; rescale the model before it is programmed")
    new = crossbar.with_tile(crossbar.placement.tile.replace(input_scale=True))
    void = dict.fromkeys(("input_scale", "weight_scale", "input_range", "range_count"))
    return reconfiguration.completed(path, adc_ranges.uncalibrated(new).with_variables(void), None)


@jax.jit
def _row_peaks(crossbar: Crossbar) -> Array:
    """Return the largest weight of each input line, `[*stack, groups, kernel's rows]`."""
    layout = crossbar.placement.kernel_layout

    def one(layer: Crossbar) -> Array:
        return jnp.abs(layout.by_group(layer.matrix[: layout.n_in])).max(2).T

    return crossbar.over_stack(one)


def _rescaled(crossbar: Crossbar, peaks: np.ndarray, share: float) -> Crossbar:
    """Return a crossbar with the scales for inputs whose largest magnitudes are `peaks`."""
    weights = np.asarray(_row_peaks(crossbar), float)
    inputs = peaks.reshape(weights.shape)

    def relative(a: np.ndarray) -> np.ndarray:
        """A line that was never driven, or has no weights, is taken for an average one."""
        largest = a.max(-1, keepdims=True)
        a = a / np.where(largest > 0, largest, 1)
        mean = a.sum(-1, keepdims=True) / np.maximum((a > 0).sum(-1, keepdims=True), 1)
        return np.asarray(np.where(a > 0, a, mean).clip(_FAINTEST))

    factors = relative(inputs) ** share / relative(weights) ** (1 - share)
    # The largest input stays as it is, for tiles whose DAC has a fixed bound.
    factors *= (relative(inputs) / factors).max(-1, keepdims=True)
    scale = jnp.asarray(np.where(inputs.any(-1, keepdims=True), factors, 1), jnp.float32)
    return replace(crossbar, input_scale=beside(crossbar.kernel, scale))

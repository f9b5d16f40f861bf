"""Figures, on matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes."""

from jaxanalog._src.analysis.plot.device_plots import drift, pulse_response, steps
from jaxanalog._src.analysis.plot.model_plots import conductances, layout, product_error, weights
from jaxanalog._src.analysis.plot.sweep_plots import heat_map, sweep
from jaxanalog._src.fit.fit_plots import fit

__all__ = [
    "conductances",
    "drift",
    "fit",
    "heat_map",
    "layout",
    "product_error",
    "pulse_response",
    "steps",
    "sweep",
    "weights",
]

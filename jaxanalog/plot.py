"""Figures, on matplotlib. Each function draws on `ax`, or on a new figure, and returns the axes.

>>> import jaxanalog as ja
>>> from matplotlib.figure import Figure
>>> ja.plot.steps(ja.presets.ecram, ax=Figure().subplots()).get_xlabel()
'Weight (device units)'
"""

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

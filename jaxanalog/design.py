"""Derivatives of a loss with respect to the hardware, and the specifications that they lead to.

A `model`, its `memory`, the `data` and the keys of each chip are as in `ja.sweep`.
"""

from jaxanalog._src.analysis.design.hardware_gradients import Gradients, gradients
from jaxanalog._src.analysis.design.loosest import Specification, loosest

__all__ = ["Gradients", "Specification", "gradients", "loosest"]

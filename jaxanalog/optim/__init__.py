"""Optax transformations that train analog parameters in memory or for it, and their helpers."""

from jaxanalog.optim._agad import agad
from jaxanalog.optim._buffered_transfer import buffered_transfer
from jaxanalog.optim._chopped_ttv2 import chopped_ttv2
from jaxanalog.optim._compose import clip_by_global_norm, labels, to_dense
from jaxanalog.optim._hardware_aware import hardware_aware
from jaxanalog.optim._mixed_precision import mixed_precision
from jaxanalog.optim._sgd import sgd
from jaxanalog.optim._state import PulsedState, settle
from jaxanalog.optim._tiki_taka import tiki_taka
from jaxanalog.optim._ttv2 import ttv2

__all__ = [
    "PulsedState",
    "agad",
    "buffered_transfer",
    "chopped_ttv2",
    "clip_by_global_norm",
    "hardware_aware",
    "labels",
    "mixed_precision",
    "settle",
    "sgd",
    "tiki_taka",
    "to_dense",
    "ttv2",
]

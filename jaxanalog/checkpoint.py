"""Checkpoints: arrays stored by Orbax, beside the hardware's config as JSON."""

from jaxanalog._src.storage.checkpoint.folders import steps
from jaxanalog._src.storage.checkpoint.loading import Loaded, load
from jaxanalog._src.storage.checkpoint.writing import save

__all__ = ["Loaded", "load", "save", "steps"]

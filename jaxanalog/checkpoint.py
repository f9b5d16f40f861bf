"""Checkpoints: arrays stored by Orbax, beside the hardware's config as JSON."""

from jaxanalog._src.storage.checkpoint.folders import steps
from jaxanalog._src.storage.checkpoint.save_and_load import Loaded, load, save

__all__ = ["Loaded", "load", "save", "steps"]

"""Checkpoints: arrays stored by Orbax, beside the hardware's config as JSON."""

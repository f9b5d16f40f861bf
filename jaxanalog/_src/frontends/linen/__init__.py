"""Analog layers and their programming, for Flax Linen."""

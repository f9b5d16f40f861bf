"""Optax transformations that train analog parameters in memory or for it, and their helpers."""

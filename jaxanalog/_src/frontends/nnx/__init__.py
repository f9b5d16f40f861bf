"""Analog layers, their gradients and their programming, for Flax NNX."""

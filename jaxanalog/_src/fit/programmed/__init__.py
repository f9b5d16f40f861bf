"""Fitting a memory to programmed conductances and their drift."""

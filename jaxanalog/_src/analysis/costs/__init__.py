"""Counting what a run does, and estimating its energy, latency and area from the counts."""

"""Pulse trains, and the engine that applies their coincidences to devices."""

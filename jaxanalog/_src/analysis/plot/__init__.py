"""Figures, on matplotlib."""

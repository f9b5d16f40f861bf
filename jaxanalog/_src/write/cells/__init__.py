"""Cells, which hold one weight on several devices."""

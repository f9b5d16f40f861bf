"""Fitting a device to readings against pulses."""

"""Devices and memories, fitted to measurements."""

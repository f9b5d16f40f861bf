"""A metric over chips, times and settings."""

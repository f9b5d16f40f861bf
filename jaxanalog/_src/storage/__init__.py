"""How states and configs are written down, and read back."""

"""How the rows of a gradient become pulses, and pulses become weights."""

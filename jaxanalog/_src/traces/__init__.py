"""How the rows of a gradient get from the backward pass to the optimizer."""

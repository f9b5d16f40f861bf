"""What a tile answers to an input, in the forward and the backward pass."""

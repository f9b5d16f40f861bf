"""The arithmetic of analog layers, which the NNX and Linen adapters share."""

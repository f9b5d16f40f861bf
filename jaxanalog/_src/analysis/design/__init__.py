"""Derivatives of a loss with respect to the hardware, and the specifications that they lead to."""

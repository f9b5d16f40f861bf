"""PyTorch modules as JAX functions, by `torch.export` and a table of ATen's core operations."""

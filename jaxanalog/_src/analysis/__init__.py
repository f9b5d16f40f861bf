"""What the hardware does to a model, and at what cost."""

"""What is analog in a model."""

"""What the adapters share to convert a model, and to count what it does."""

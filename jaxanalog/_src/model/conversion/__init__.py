"""What the front ends share to convert a model, and to count what it does."""

"""The contract that every device and algorithm keeps."""

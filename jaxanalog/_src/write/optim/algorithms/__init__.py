"""The in-memory training algorithms, one in a file, and the parts that they share."""

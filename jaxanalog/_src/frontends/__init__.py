"""Where each framework keeps its layers and its keys."""

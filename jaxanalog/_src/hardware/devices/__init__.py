"""Memory devices, each described by its response to one pulse."""

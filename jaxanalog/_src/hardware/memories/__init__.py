"""Memories that are programmed once and then drift, and how weights lie on them."""

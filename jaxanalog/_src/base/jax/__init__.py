"""Tools that work on JAX itself: its programs, loops, meshes, replicas and processes."""

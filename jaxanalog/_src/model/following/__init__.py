"""Following a function's parameters to their products, and making those products on tiles."""

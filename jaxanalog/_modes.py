"""Two ways of tracing a model besides the usual one. JAX compiles anew for each."""

import jax

differentiating = jax.make_user_context(False)
"""Whether derivatives are those of the simulated forward pass, with no analog backward pass."""

counting = jax.make_user_context(False)
"""Whether reads and writes report what they do."""

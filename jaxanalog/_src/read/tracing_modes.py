"""Ways of tracing a model besides the usual one. JAX compiles anew for each mode."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

differentiating = jax.make_user_context(False)
"""Whether derivatives are those of the simulated forward pass, with no analog backward pass."""

counting = jax.make_user_context(False)
"""Whether reads and writes report what they do."""

outlining = jax.make_user_context(False)
"""Whether an analog product is left out, since only the rest of the program is looked at."""

summarising = jax.make_user_context(False)
"""Whether attention on gain cells is traced as the digital one, with a mark for `ja.summary`."""

following = jax.make_user_context(False)
"""Whether weights are being followed to their products. A layer then marks its own kernel."""


@jax.custom_jvp
def _one_if_differentiated(a: Array) -> Array:
    return jnp.zeros((), jnp.float32)


def _with_tangent(
    primals: tuple[Array], tangents: tuple[Array | SymbolicZero]
) -> tuple[Array, SymbolicZero]:
    value = jnp.float32(not isinstance(tangents[0], SymbolicZero))
    return value, SymbolicZero(jax.typeof(value).to_tangent_aval())


_one_if_differentiated.defjvp(_with_tangent, symbolic_zeros=True)  # type: ignore[arg-type]


@jax.jit
def is_differentiated(a: Array) -> Array:
    """Return whether a gradient is being taken with respect to an array, from inside any jit."""
    return _one_if_differentiated(a) > 0

"""Uniform quantisation with a straight-through gradient."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks, prng

Rounding = Literal["nearest", "stochastic"]
ROUNDINGS = ("nearest", "stochastic")
MAX_BITS = 32


def steps_of(bits: int) -> int:
    """Return the steps of a signed converter, which gives up one code to have a level at zero."""
    return (1 << bits) - 2


def level(position: Array, uniform: Array | None) -> Array:
    """Round to a whole number: the nearest, or stochastically if there are `uniform` draws.

    Stochastic rounding goes up with a probability equal to the remainder.
    """
    if uniform is None:
        return jnp.round(position)
    lower = jnp.floor(position)
    return jnp.where(uniform < position - lower, lower + 1, lower)


@jax.custom_jvp
def straight_through(x: Array, value: Array) -> Array:
    """Return `value`, with the derivative of `x`."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def quantize(
    x: ArrayLike,
    *,
    step: ArrayLike | None = None,
    steps: int | None = None,
    bits: int | None = None,
    fraction: float | None = None,
    bound: ArrayLike | None = None,
    rounding: Rounding = "nearest",
    key: Array | None = None,
) -> Array:
    """Round `x` to multiples of a step. Nothing is clipped, and the gradient is the identity.

    Give at most one resolution; with none, `x` is returned as it is.

    Args:
        x: Real values.
        step: The step, in the units of `x`.
        steps: The number of steps that span `2 * bound`.
        bits: A signed resolution, of `2**bits - 2` steps.
        fraction: The step as a fraction of `2 * bound`.
        bound: Half the range that `steps`, `bits` and `fraction` refer to. Infinity means None.
            `bound` and `step` may be traced; a bad traced value gives NaN.
        rounding: "nearest" (ties to even) or "stochastic" (unbiased).
        key: The PRNG key for stochastic rounding.

    >>> quantize(jnp.array([0.2, 0.3, 1.7]), steps=4, bound=1.0)
    Array([0. , 0.5, 1.5], dtype=float32)
    """
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise TypeError("x is complex; quantise its real and imaginary parts apart")
    if checks.choice("rounding", rounding, options=ROUNDINGS) == "nearest" and key is not None:
        raise ValueError("key is given, but rounding is 'nearest'; pass rounding='stochastic'")
    size = _step_size(bound, step=step, steps=steps, bits=bits, fraction=fraction)
    if size is None:
        return x
    x = x.astype(jnp.result_type(x, float))
    uniform = None
    if rounding == "stochastic":
        uniform = prng.uniform(prng.seeds(checks.key("key", key)), prng.counters(x.shape), 0)
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return straight_through(x, (level(wide / size, uniform) * size).astype(x.dtype))


def _step_size(bound: ArrayLike | None, **resolutions: ArrayLike | None) -> ArrayLike | None:
    """Return the step that the one given resolution stands for, or None if none is given."""
    given = {name: value for name, value in resolutions.items() if value is not None}
    if not checks.is_traced(bound):
        bound = checks.bound("bound", bound)
    if not given:
        return None
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} each set the resolution; give one of them")
    ((name, value),) = given.items()
    if name == "step":
        size = value if checks.is_traced(value) else checks.number(name, value, above=0)
    else:
        if name == "bits":
            share = 1 / steps_of(checks.integer(name, value, at_least=2, at_most=MAX_BITS))
        elif name == "steps":
            share = 1 / checks.integer(name, value, at_least=1)
        else:
            share = checks.number(name, value, above=0, at_most=1)
        if bound is None:
            raise ValueError(f"{name} is {value}, with no bound to refer to; give a finite bound")
        size = 2 * bound * share
    return jnp.where(jnp.greater(size, 0), size, jnp.nan) if checks.is_traced(size) else size

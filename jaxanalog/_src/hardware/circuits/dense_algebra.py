"""Batches of dense products and solves, on NumPy's arrays or JAX's."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

Array = Any


def times(a: Array, b: Array) -> Array:
    """Return `a @ b`, never in TF32."""
    if isinstance(a, np.ndarray):
        return a @ b
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def solve(a: Array, b: Array) -> Array:
    """Return `x` with `a @ x = b`, which is differentiated implicitly."""
    if isinstance(a, np.ndarray):
        return np.linalg.solve(a, b)

    def direct(a: Array, _: Any, b: Array) -> Array:
        return lax.platform_dependent(a, b, cpu=_in_turn, default=jnp.linalg.solve)

    solvers = (functools.partial(direct, lax.stop_gradient(side)) for side in (a, a.mT))
    return lax.custom_linear_solve(functools.partial(times, a), b, *solvers)


@custom_vmap
def _in_turn(a: Array, b: Array) -> Array:
    """Solve one system at a time, under vmap too.

    jaxlib hands a batch to XLA's threads, and waits on one of them. So as many batches at once as
    there are threads, such as two layers' on two cores, never end.
    """
    flat = tuple(lax.collapse(m, 0, m.ndim - 2) for m in (a, b))
    return lax.map(lambda system: jnp.linalg.solve(*system), flat).reshape(b.shape)


@_in_turn.def_vmap
def _as_more_systems(size: int, is_mapped: list[bool], *system: Array) -> tuple[Array, bool]:
    pairs = zip(system, is_mapped, strict=True)
    return _in_turn(*(m if mapped else lax.broadcast(m, (size,)) for m, mapped in pairs)), True

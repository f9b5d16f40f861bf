"""What JAX does with the operations that are being called just now."""

import functools

import jax
from jax.extend import core


def _tracing() -> type:
    with core.take_current_trace() as trace:
        return type(trace)


@functools.cache
def _kinds() -> tuple[type, type]:
    """Return the kinds of trace outside any transformation, and directly under `jax.jit`."""
    found = []
    jax.make_jaxpr(lambda: found.append(_tracing()))()
    with jax.core.eval_context():
        return _tracing(), found[0]


def is_transformed() -> bool:
    """Return whether operations are under any transformation."""
    return _tracing() is not _kinds()[0]


def is_recorded() -> bool:
    """Return whether operations go into a program, with no `vmap` or derivative between."""
    return _tracing() is _kinds()[1]

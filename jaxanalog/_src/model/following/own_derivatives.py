"""Functions with a custom derivative that have a weight product inside.

Most custom derivatives are the true one, written for speed or stability. The tiles' analog backward
pass then takes their place. One that is something else, such as a reversed or a clipped gradient,
is part of the model, and is kept.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jaxanalog._src.base.arrays import is_float, is_key
from jaxanalog._src.base.jax import jaxprs
from jaxanalog._src.base.jax.interpreter import Evaluator, as_arrays
from jaxanalog._src.base.jax.jaxprs import Atom, Call, type_of
from jaxanalog._src.base.quantization import straight_through

_SIZES = (1.0, 1e3)
"""The sizes of the errors with which a derivative is tried. The large one meets any clipping."""


def is_special(call: Call) -> bool:
    """Return whether a custom derivative differs from that of its function, at a random point.

    One around a while loop does, since JAX has no backward pass for that.
    """
    if any(eqn.primitive is lax.while_p for eqn in jaxprs.equations_within(call.eqn)):
        return True
    with jax.ensure_compile_time_eval():
        for is_positive in (False, True):  # A root or a logarithm needs the second.
            pairs = _derivatives(call, is_positive)
            if all(np.isfinite(np.asarray(true)).all() for _, true in pairs):
                break
    return not all(_is_close(*pair) for pair in pairs)


def _derivatives(call: Call, is_positive: bool) -> list[tuple[Array, Array]]:
    """Return the custom and the true gradient of each float operand, for each of `_SIZES`."""
    generator = np.random.default_rng(0)

    def drawn(atom: Atom) -> Array:
        kind = type_of(atom)
        if isinstance(atom, Literal):
            return jnp.asarray(atom.val, kind.dtype)
        if is_key(kind):
            return jnp.broadcast_to(jax.random.key(0), kind.shape)
        values = generator.normal(size=kind.shape) * is_float(kind)
        return jnp.asarray(np.abs(values) if is_positive else values, kind.dtype)

    def custom(free: list[Array]) -> list[Array]:
        return list(filter(is_float, jaxprs.bind(call.eqn, constants + free)))

    def plain(free: list[Array]) -> list[Array]:
        results = Evaluator({}, None).run(call.body, constants + free)
        return list(filter(is_float, as_arrays(results)))

    operands, count = list(map(drawn, call.eqn.invars)), call.eqn.params["num_consts"]
    constants, errors = operands[:count], list(filter(is_float, map(drawn, call.eqn.outvars)))
    pullbacks = [jax.vjp(function, operands[count:])[1] for function in (custom, plain)]
    return [
        (ours, true)
        for size in _SIZES
        for ours, true in zip(*(f([size * d for d in errors])[0] for f in pullbacks), strict=True)
        if is_float(true)
    ]


def _is_close(a: Array, b: Array) -> bool:
    tolerance = float(jnp.finfo(b.dtype).eps) ** 0.5
    first, second = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return bool(np.linalg.norm(first - second) <= tolerance * np.linalg.norm(second))


def kept(call: Call, operands: Sequence[Array], analog: Sequence[Array]) -> list[Array]:
    """Return the analog results, with the custom derivative of the digital function."""
    digital = jaxprs.bind(call.eqn, list(map(jnp.asarray, operands)))  # No NumPy constants.
    return [
        straight_through(b, lax.stop_gradient(a)) if is_float(a) else a
        for a, b in zip(analog, digital, strict=True)
    ]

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
    """Return whether a custom derivative differs from that of its function, at a random point."""
    generator = np.random.default_rng(0)

    def drawn(atom: Atom) -> Array:
        kind = type_of(atom)
        if isinstance(atom, Literal):
            return jnp.asarray(atom.val, kind.dtype)
        if is_float(kind):
            return jnp.asarray(generator.normal(size=kind.shape), kind.dtype)
        return (
            jnp.broadcast_to(jax.random.key(0), kind.shape)
            if is_key(kind)
            else jnp.zeros(kind.shape, kind.dtype)
        )

    def custom(operands: list[Array]) -> list[Array]:
        return list(filter(is_float, jaxprs.bind(call.eqn, operands)))

    def plain(operands: list[Array]) -> list[Array]:
        return list(filter(is_float, as_arrays(Evaluator({}, None).run(call.body, operands))))

    with jax.ensure_compile_time_eval():
        operands = list(map(drawn, call.eqn.invars))
        constants = operands[: call.eqn.params["num_consts"]]
        free = operands[len(constants) :]
        pullbacks = [jax.vjp(lambda a, f=f: f(constants + a), free)[1] for f in (custom, plain)]
        errors = list(filter(is_float, map(drawn, call.eqn.outvars)))
        for size in _SIZES:
            ours, true = (pullback([size * d for d in errors])[0] for pullback in pullbacks)
            if not all(_is_close(a, b) for a, b in zip(ours, true, strict=True) if is_float(a)):
                return True
    return False


def _is_close(a: Array, b: Array) -> bool:
    tolerance = float(jnp.finfo(b.dtype).eps) ** 0.5
    first, second = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return bool(np.linalg.norm(first - second) <= tolerance * np.linalg.norm(second))


def kept(call: Call, operands: Sequence[Array], analog: Sequence[Array]) -> list[Array]:
    """Return the analog results, with the custom derivative of the digital function."""
    digital = jaxprs.bind(call.eqn, operands)
    return [
        straight_through(b, lax.stop_gradient(a)) if is_float(a) else a
        for a, b in zip(analog, digital, strict=True)
    ]

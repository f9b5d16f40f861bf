"""The currents of a crossbar whose devices are not linear, for one input.

The unknowns are the voltages `d` across the devices, which solve `d + K j(d) = v`: `j` are their
currents, and `K` the resistance of the path that two cells share. Newton's method finds them, with
conjugate gradients for each step. Their derivative comes from that equation, not from the steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxanalog._src.base.arrays import abs_max
from jaxanalog._src.base.jax import loops

STEPS = 60
_CG_STEPS, _SHORTEST = 2000, 2.0**-20


class Circuit(NamedTuple):
    """A crossbar and its input. Each array broadcasts against `g[inputs, outputs]`."""

    g: Array
    volts: Array
    row_ohms: Array
    column_ohms: Array
    nonlinearity: Array

    def drop(self, j: Array) -> Array:
        """Return the voltage that the wires take from each device, for these currents."""
        in_rows, in_columns = lax.cumsum(j, 1, reverse=True), lax.cumsum(j, 0)
        along, down = self.row_ohms * in_rows, self.column_ohms * in_columns
        return lax.cumsum(along, 1) + lax.cumsum(down, 0, reverse=True)


class Method(NamedTuple):
    """What is static about a solve.

    Attributes:
        curve: A device's current over its conductance, from its voltage. None means a `sinh`.
        tolerance: The residual that is accepted, as a share of the largest input.
        steps: The most steps.
    """

    curve: Callable[[Array], Array] | None = None
    tolerance: float | None = None
    steps: int = STEPS

    def currents(self, circuit: Circuit, d: Array) -> Array:
        """Return each device's current."""
        if self.curve:
            return circuit.g * self.curve(d)
        x = circuit.nonlinearity * d
        is_small = jnp.abs(x) < 0.1
        large = jnp.where(is_small, 1, x)
        series = 1 + x**2 / 6 * (1 + x**2 / 20 * (1 + x**2 / 42 * (1 + x**2 / 72)))
        return circuit.g * d * jnp.where(is_small, series, jnp.sinh(large) / large)

    def residual(self, circuit: Circuit, d: Array) -> Array:
        """Return what each device's voltage lacks of solving the circuit."""
        return d + circuit.drop(self.currents(circuit, d)) - circuit.volts


def currents(method: Method, gated: bool, circuit: Circuit) -> tuple[Array, Array]:
    """Return each column's current, or NaN, and the residual as a share of the largest input."""
    if gated:
        circuit = circuit._replace(g=jnp.where(circuit.volts == 0, 0, circuit.g))
    d, miss = _voltages(method, circuit)
    is_solved = miss <= tolerance_of(method, d)
    return method.currents(circuit, d).sum(0) * jnp.where(is_solved, 1, jnp.nan), miss


def tolerance_of(method: Method, like: Array) -> float:
    """Return the tolerance in force. By default it is a few dozen roundings."""
    return method.tolerance or (1e-12 if like.dtype == jnp.float64 else 4e-6)


def _largest(a: Array) -> Array:
    return abs_max(a.ravel(), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _voltages(method: Method, circuit: Circuit) -> tuple[Array, Array]:
    scale = _largest(circuit.volts)
    scale, tolerance = jnp.where(scale == 0, 1, scale), tolerance_of(method, circuit.g)

    def size(d: Array) -> Array:
        return jnp.sum((method.residual(circuit, d) / scale) ** 2)

    def miss(d: Array) -> Array:
        return _largest(method.residual(circuit, d)) / scale

    def step(state: tuple) -> tuple:
        d, count = state
        change, before = _linear(method, circuit, d, method.residual(circuit, d)), size(d)

        def is_too_long(length: Array) -> Array:
            return ~(size(d - length * change) < before) & (length > _SHORTEST)

        length = loops.while_loop(is_too_long, lambda length: length / 2, jnp.ones_like(before))
        return d - length * change, count + 1

    def goes_on(state: tuple) -> Array:
        return (miss(state[0]) > tolerance) & (state[1] < method.steps)

    d, _ = loops.while_loop(goes_on, step, (jnp.zeros_like(circuit.g), jnp.int32(0)))
    return d, miss(d)


@_voltages.defjvp
def _implicitly(method: Method, primals: tuple, tangents: tuple) -> tuple:
    d, miss = _voltages(method, *primals)
    _, push = jax.jvp(lambda circuit: method.residual(circuit, d), primals, tangents)
    return (d, miss), (-_linear(method, primals[0], d, push), jnp.zeros_like(miss))


def _linear(method: Method, circuit: Circuit, d: Array, b: Array) -> Array:
    """Solve `(1 + K j'(d)) x = b`, in its symmetric form. If that fails, `x` is NaN."""
    slope = jax.jvp(functools.partial(method.currents, circuit), (d,), (jnp.ones_like(d),))[1]
    root, tolerance = jnp.sqrt(slope), 2 * tolerance_of(Method(), d)

    def solve(apply: Callable[[Array], Array], b: Array) -> Any:
        scale = jnp.where(_largest(b) == 0, 1, _largest(b))
        x, _ = cg(apply, b / scale, tol=tolerance, maxiter=_CG_STEPS)
        return jnp.where(_largest(apply(x) - b / scale) <= tolerance**0.5, x * scale, jnp.nan)

    def apply(z: Array) -> Array:
        return z + root * circuit.drop(root * z)

    return b - circuit.drop(root * lax.custom_linear_solve(apply, root * b, solve, symmetric=True))

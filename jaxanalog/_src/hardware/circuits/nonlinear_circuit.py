"""The currents of a crossbar whose devices are not linear, for one input.

The unknowns are the voltages `d` across the devices, which solve `d + K j(d) = v`: `j` are their
currents, and `K` the resistance of the path that two cells share. Newton's method finds them, with
conjugate gradients for each step. Their derivative comes from that equation, not from the steps.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxanalog._src.base.arrays import abs_max
from jaxanalog._src.base.jax import loops

STEPS = 60
"""The default limit on the steps of Newton's method."""
_CG_STEPS = 2000
_SHORTEST = 2.0**-20
"""The smallest share of a Newton step that the line search tries."""


class Circuit(NamedTuple):
    """A crossbar and its input. Each array broadcasts against `g[inputs, outputs]`.

    Attributes:
        g: The devices' conductances at small voltages, in siemens.
        volts: The voltage that drives each row.
        row_ohms: The resistance of the segment of a row that leads to each device.
        column_ohms: The resistance of the segment of a column that leaves each device.
        nonlinearity: `a` in 1/V, for devices that carry `g sinh(a V) / a`.
    """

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
    """The settings of a solve that shape its compiled program.

    Attributes:
        curve: A device's current over its conductance, from its voltage. None means a `sinh`.
        tolerance: The residual that is accepted, as a share of the largest input.
        steps: The most steps of Newton's method.
    """

    curve: Callable[[Array], Array] | None = None
    tolerance: float | None = None
    steps: int = STEPS

    def currents(self, circuit: Circuit, d: Array) -> Array:
        """Return each device's current, for the voltages `d` across the devices."""
        if self.curve:
            return circuit.g * self.curve(d)
        x = circuit.nonlinearity * d
        is_small = jnp.abs(x) < 0.1
        large = jnp.where(is_small, 1, x)
        series = 1 + x**2 / 6 * (1 + x**2 / 20 * (1 + x**2 / 42 * (1 + x**2 / 72)))
        return circuit.g * d * jnp.where(is_small, series, jnp.sinh(large) / large)

    def residual(self, circuit: Circuit, d: Array) -> Array:
        """Return the error in each device's voltage balance, which is 0 at the solution."""
        return d + circuit.drop(self.currents(circuit, d)) - circuit.volts


def currents(method: Method, gated: bool, circuit: Circuit) -> tuple[Array, Array]:
    """Return each column's current, or NaN, and the residual as a share of the largest input."""
    if gated:
        circuit = circuit._replace(g=jnp.where(circuit.volts == 0, 0, circuit.g))
    d, residual = _voltages(method, circuit)
    is_solved = residual <= tolerance_of(method, d)
    return method.currents(circuit, d).sum(0) * jnp.where(is_solved, 1, jnp.nan), residual


def tolerance_of(method: Method, like: Array) -> float:
    """Return a solve's tolerance for arrays of this type: by default, a few dozen roundings."""
    return method.tolerance or (1e-12 if like.dtype == jnp.float64 else 4e-6)


def _largest(a: Array) -> Array:
    return abs_max(a.ravel(), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _voltages(method: Method, circuit: Circuit) -> tuple[Array, Array]:
    """Return the voltages across the devices, and the residual as a share of the largest input."""
    scale = _largest(circuit.volts)
    scale, tolerance = jnp.where(scale == 0, 1, scale), tolerance_of(method, circuit.g)

    def squared_error(d: Array) -> Array:
        return jnp.sum((method.residual(circuit, d) / scale) ** 2)

    def worst_error(d: Array) -> Array:
        return _largest(method.residual(circuit, d)) / scale

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        d, count = state
        change, before = (
            _solve_linearised(method, circuit, d, method.residual(circuit, d)),
            squared_error(d),
        )

        def is_too_long(length: Array) -> Array:
            return ~(squared_error(d - length * change) < before) & (length > _SHORTEST)

        length = loops.while_loop(is_too_long, lambda length: length / 2, jnp.ones_like(before))
        return d - length * change, count + 1

    def goes_on(state: tuple[Array, Array]) -> Array:
        return (worst_error(state[0]) > tolerance) & (state[1] < method.steps)

    d, _ = loops.while_loop(goes_on, step, (jnp.zeros_like(circuit.g), jnp.int32(0)))
    return d, worst_error(d)


@_voltages.defjvp
def _voltages_jvp(
    method: Method, primals: tuple[Circuit], tangents: tuple[Circuit]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Differentiate the voltages through the circuit's equation, and not through Newton's steps."""
    d, residual = _voltages(method, *primals)
    _, imbalance = jax.jvp(lambda circuit: method.residual(circuit, d), primals, tangents)
    return (d, residual), (
        -_solve_linearised(method, primals[0], d, imbalance),
        jnp.zeros_like(residual),
    )


def _solve_linearised(method: Method, circuit: Circuit, d: Array, b: Array) -> Array:
    """Solve `(1 + K j'(d)) x = b`, in its symmetric form. If that fails, `x` is NaN."""
    slope = jax.jvp(functools.partial(method.currents, circuit), (d,), (jnp.ones_like(d),))[1]
    root, tolerance = jnp.sqrt(slope), 2 * tolerance_of(Method(), d)

    def solve(apply: Callable[[Array], Array], b: Array) -> Array:
        scale = jnp.where(_largest(b) == 0, 1, _largest(b))
        x, _ = cg(apply, b / scale, tol=tolerance, maxiter=_CG_STEPS)
        return jnp.where(_largest(apply(x) - b / scale) <= tolerance**0.5, x * scale, jnp.nan)

    def apply(z: Array) -> Array:
        return z + root * circuit.drop(root * z)

    return b - circuit.drop(root * lax.custom_linear_solve(apply, root * b, solve, symmetric=True))

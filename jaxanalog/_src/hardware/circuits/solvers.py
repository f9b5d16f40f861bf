"""The public functions of `ja.circuits`, which check their arguments and call the solvers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.hardware.circuits import linear_circuit, nonlinear_circuit
from jaxanalog._src.hardware.circuits.linear_circuit import Matrix
from jaxanalog._src.hardware.circuits.nonlinear_circuit import Circuit, Method


class ConvergenceError(ValueError):
    """The error that `solve`, or a read with `ja.Wires`, raises if it misses its tolerance.

    >>> issubclass(ConvergenceError, ValueError)
    True
    """


class Solution(NamedTuple):
    """The output currents that `solve` finds, and how well it found them.

        currents[j] = sum over i of the current through device (i, j)

    Attributes:
        currents: Each column's current in amperes, `[..., outputs]`. NaN if it was not solved.
        converged: Whether the circuit was solved for each input, `[...]`.
        residual: The largest error in a device's voltage balance, over the largest input, `[...]`.
    """

    currents: Array
    converged: Array
    residual: Array


def effective_conductance(g: ArrayLike, *, row_ohms: ArrayLike, column_ohms: ArrayLike) -> Array:
    """Return the matrix for which a linear crossbar's output currents are `volts @ matrix`.

    Driving the columns, and reading the rows, gives `volts @ matrix.T`. The solve is direct, so it
    has no tolerance and always ends. Its linear systems are differentiated implicitly, with respect
    to all three arguments. A traced argument that is negative gives NaN.

    Args:
        g: Conductances in siemens, `[..., inputs, outputs]`.
        row_ohms: The resistance of one segment of a row, in ohms.
        column_ohms: The resistance of one segment of a column, in ohms.

    >>> effective_conductance([[0.25]], row_ohms=1, column_ohms=3)
    Array([[0.125]], dtype=float32)
    """
    g = _conductances(g)
    wires, signature = _wires(g, row_ohms, column_ohms), "(m,n)->(m,n)"
    matrix: Array
    if any(map(checks.is_traced, (g, *wires.values()))) or jax.default_backend() != "cpu":
        with_jax = functools.partial(linear_circuit.matrix, **wires)
        matrix = jnp.vectorize(with_jax, signature=signature)(g)
    else:  # NumPy needs no compiling.
        with_numpy = np.vectorize(lambda g: linear_circuit.solved(g, **wires), signature=signature)
        matrix = jax.device_put(with_numpy(g))
    return matrix


def solve(
    g: ArrayLike,
    volts: ArrayLike,
    *,
    row_ohms: ArrayLike,
    column_ohms: ArrayLike,
    gated: bool = False,
    nonlinearity: ArrayLike | None = None,
    curve: Callable[[Array], Array] | None = None,
    tolerance: float | None = None,
    max_steps: int = nonlinear_circuit.STEPS,
) -> Solution:
    """Solve a crossbar whose circuit depends on its input, once for each input.

    An input that is not solved raises `ConvergenceError`. Under a transformation such as `jit`, its
    currents are NaN and `converged` is False. The derivatives are implicit.

    Args:
        g: Conductances in siemens at small voltages, `[inputs, outputs]`.
        volts: The voltages that drive the rows, `[..., inputs]`.
        row_ohms: The resistance of one segment of a row, in ohms.
        column_ohms: The resistance of one segment of a column, in ohms.
        gated: Whether an input of exactly 0 disconnects its row's devices.
        nonlinearity: `a` in 1/V, for devices that carry `g sinh(a V) / a`.
        curve: A rising function `f(V)` of each element, for devices that carry `g f(V)`.
        tolerance: The largest `residual`; by default 4e-6, or 1e-12 in float64.
        max_steps: The most steps of Newton's method.

    >>> solve([[0.25]], [2.0], row_ohms=1, column_ohms=3).currents.round(5)
    Array([0.25], dtype=float32)
    """
    g, volts = _conductances(g), _real("volts", volts)
    if g.ndim != 2:
        raise ValueError(f"g has shape {g.shape}; use [inputs, outputs], or jax.vmap")
    if volts.shape[-1:] != g.shape[:1]:
        raise ValueError(f"volts has shape {volts.shape}; use [..., {len(g)}]")
    if checks.is_anywhere(~jnp.isfinite(volts)):
        raise ValueError("volts is not finite everywhere; remove its NaN and infinite values")
    if curve is not None and nonlinearity is not None:
        raise ValueError("curve and nonlinearity each give the devices' current; pass one of them")
    g = g.astype(jnp.result_type(g, volts))
    method = Method(
        checks.optional(checks.function)("curve", curve, arguments=("volts",)),
        checks.optional(checks.number)("tolerance", tolerance, above=0, below=1),
        checks.integer("max_steps", max_steps, at_least=1, at_most=2**30),
    )
    if curve is not None:
        checks.result("curve", curve(jnp.zeros_like(g)), g.shape)
    steepness = _amount("nonlinearity", 0 if nonlinearity is None else nonlinearity, g)
    inputs = volts.reshape(-1, len(g), 1).astype(g.dtype)
    wires = _wires(g, row_ohms, column_ohms).values()
    circuit = Circuit(*map(jnp.asarray, (g, inputs, *wires, steepness)))
    currents, residual = _each_input(method, checks.flag("gated", gated), circuit)
    limit, shape = nonlinear_circuit.tolerance_of(method, circuit.g), volts.shape[:-1]
    if checks.is_anywhere(failed := ~(residual <= limit)):
        raise ConvergenceError(
            f"volts has {failed.sum()} of {len(failed)} inputs that were not solved, with a"
            f" residual of {residual[failed.argmax()]:.2g} against a tolerance of {limit:g}; raise"
            " max_steps or tolerance, or use float64, and give a curve that rises everywhere"
        )
    currents = currents.reshape(*shape, g.shape[1])
    return Solution(currents, ~failed.reshape(shape), residual.reshape(shape))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _each_input(method: Method, gated: bool, circuit: Circuit) -> tuple[Array, Array]:
    """Solve the circuit for each input in turn. `circuit.volts` is `[count, inputs, 1]`."""
    one = functools.partial(nonlinear_circuit.currents, method, gated)
    currents, residual = lax.map(lambda volts: one(circuit._replace(volts=volts)), circuit.volts)
    return currents, residual


def _real(name: str, value: object) -> Matrix:
    """Return a value as floats of at least 32 bits: NumPy's, unless it is traced."""
    try:
        array: Matrix = (jnp if any(map(checks.is_traced, jax.tree.leaves(value))) else np).asarray(
            value
        )
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} is {checks.describe(value)}; use real numbers")
    return array.astype(jax.dtypes.canonicalize_dtype(jnp.promote_types(array.dtype, jnp.float32)))


def _conductances(value: object) -> Matrix:
    """Return `g`, if it is a matrix of finite siemens. Bad traced entries become NaN."""
    g = _real("g", value)
    if g.ndim < 2 or not g.size:
        raise ValueError(f"g has shape {g.shape}; use conductances [inputs, outputs]")
    is_bad = ~((g >= 0) & (g < np.inf))
    if not checks.is_traced(is_bad) and is_bad.any():
        place = tuple(map(int, np.argwhere(is_bad)[0]))
        raise ValueError(
            f"g is {lax.stop_gradient(g)[place]:g} at {place}; use finite siemens >= 0, and for"
            " signed weights the difference of two arrays"
        )
    return jnp.where(is_bad, jnp.nan, g) if checks.is_traced(g) else g


def _amount(name: str, value: ArrayLike, like: Matrix) -> Matrix:
    """Return one number that is not negative, in the type of `like`. A bad traced one is NaN."""
    if not checks.is_traced(value):
        return np.asarray(checks.number(name, value, at_least=0), like.dtype)
    if jnp.ndim(value):
        raise ValueError(f"{name} is {checks.describe(value)}; use one number, or jax.vmap")
    return jnp.where(jnp.greater_equal(value, 0), value, jnp.nan).astype(like.dtype)


def _wires(g: Matrix, row_ohms: ArrayLike, column_ohms: ArrayLike) -> dict[str, Matrix]:
    given = {"row_ohms": row_ohms, "column_ohms": column_ohms}
    return {name: _amount(name, value, g) for name, value in given.items()}

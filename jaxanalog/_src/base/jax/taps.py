"""Collecting what layers see, even inside loops, maps and branches, which cannot return it.

A layer calls `tap`, which does nothing. The traced program is then evaluated with a state that is
carried through its control flow, and that a function updates at each tap.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax.interpreter import Evaluator, Value, as_arrays
from jaxanalog._src.base.jax.jaxprs import Marker, Program, all_equations

S = TypeVar("S")
TAP = Marker("tap")


def tap(name: Hashable, number: Array, *arrays: Array) -> Array:
    """Show a scalar and some arrays to a `Recorder`, and return a 1 of the scalar's type.

    Multiply a result by that 1. The tap then stays in the program for as long as the result does.
    """
    number, arrays = lax.stop_gradient((number, arrays))
    return TAP(jnp.ones_like(number), number, *arrays, name=name)


class Recorder(Evaluator[S]):
    """An evaluator whose state becomes `record(state, name, number, *arrays)` at each tap.

    Each lane of a `vmap` is recorded as a call of its own.
    """

    def __init__(self, record: Callable[..., S], state: S) -> None:
        super().__init__({TAP.name: self._tap}, state)
        self._record = record

    def _tap(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        def step(state: S, call: list[Array]) -> tuple[S, None]:
            return self._record(state, eqn.params["name"], *call), None

        ones, *seen = map(jnp.asarray, as_arrays(operands))
        calls = [a.reshape(ones.size, *a.shape[ones.ndim :]) for a in seen]
        self.state, _ = lax.scan(step, self.state, calls)
        return [ones]


def folded(
    record: Callable[..., S], state: S, function: Callable[..., object], *arguments: PyTree
) -> S:
    """Return a `Recorder`'s state after all the taps in `function(*arguments)`."""
    recorder = Recorder(record, state)
    recorder.run(Program.of(jax.make_jaxpr(function)(*arguments)), jax.tree.leaves(arguments))
    return recorder.state


def names(program: Program) -> Iterator[Hashable]:
    """Yield the name of each tap in a program."""
    return (eqn.params["name"] for eqn in all_equations(program.eqns) if TAP.made(eqn))

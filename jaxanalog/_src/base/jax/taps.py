"""Collecting what layers see, even inside loops, maps and branches, which cannot return it.

A layer binds a primitive that does nothing. The traced program is then evaluated with a state that
is carried through its control flow, and handed to a function at each such tap.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params

from jaxanalog._src.base.jax.jaxprs import batch_at_front
from jaxanalog._src.base.jax.walks import Walk

S = TypeVar("S")
Record = Callable[..., Any]
"""`record(state, name, number, *arrays)` returns the next state."""

_tap_p = Primitive("analog_tap")
_tap_p.def_abstract_eval(lambda number, *arrays, name: number)
batch_at_front(_tap_p)


def tap(name: Hashable, number: Array, *arrays: Array) -> Array:
    """Show a number and some arrays to `folded`. Return a 1, whose use keeps the tap alive."""
    return _tap_p.bind(*lax.stop_gradient((number, *arrays)), name=name)


def folded(record: Record, state: S, function: Callable[..., Any], *arguments: Any) -> S:
    """Return the state after each tap in `function(*arguments)` has been recorded."""
    program = jax.make_jaxpr(function)(*arguments)
    return _recording(record).run(program, jax.tree.leaves(arguments), state)[1]


def followed(record: Record, state: S, program: Any, inputs: Sequence[Any]) -> tuple[list[Any], S]:
    """Return a program's results, and the state after its taps.

    `record` also gets each equation that has no tap, as `record(state, equation)`.
    """
    return _recording(record)._replace(passing=record).run(program, inputs, state)


def names(program: Any) -> Iterator[Hashable]:
    """Yield the name of each tap in a program."""
    for eqn in getattr(program, "jaxpr", program).eqns:
        if eqn.primitive is _tap_p:
            yield eqn.params["name"]
        for inner in jaxprs_in_params(eqn.params):
            yield from names(inner)


def _recording(record: Record) -> Walk:
    def answer(state: Any, eqn: JaxprEqn, operands: list[Any]) -> tuple[list[Any], Any]:
        number, name = operands[0], eqn.params["name"]  # Under vmap there is an axis of calls.
        calls = [a.reshape(number.size, *a.shape[number.ndim :]) for a in operands]
        state, _ = lax.scan(lambda state, call: (record(state, name, *call), None), state, calls)
        return [jnp.ones_like(number)], state

    return Walk(lambda eqn: eqn.primitive is _tap_p, answer)

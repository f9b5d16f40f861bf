"""Collecting what layers see, even inside loops, maps and branches, which cannot return it.

A layer binds a primitive that does nothing. The traced program is then evaluated with a state that
is carried through its control flow, and handed to a function at each such tap.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Primitive, jaxprs_in_params, primitives

from jaxanalog._jaxprs import batch_at_front, bind, contains, scan_arity, scan_options

S = TypeVar("S")
Record = Callable[..., Any]
"""`record(state, name, number, *arrays)` returns the next state."""

_tap_p = Primitive("analog_tap")
_tap_p.def_abstract_eval(lambda number, *arrays, name: number)
batch_at_front(_tap_p)

_CALLS = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
}


def tap(name: Hashable, number: Array, *arrays: Array) -> Array:
    """Show a number and some arrays to `folded`. Return a 1, whose use keeps the tap alive."""
    return _tap_p.bind(*lax.stop_gradient((number, *arrays)), name=name)


def folded(record: Record, state: S, function: Callable[..., Any], *arguments: Any) -> S:
    """Return the state after each tap in `function(*arguments)` has been recorded."""
    program = jax.make_jaxpr(function)(*arguments)
    return _run(record, program, jax.tree.leaves(arguments), state)[1]


def followed(record: Record, state: S, program: Any, inputs: Sequence[Any]) -> tuple[list[Any], S]:
    """Return a program's results, and the state after its taps.

    `record` also gets each equation that has no tap, as `record(state, equation)`.
    """
    return _run(_Everything(record), program, inputs, state)


class _Everything(functools.partial):
    """The mark of such a `record`."""


def names(program: Any) -> Iterator[Hashable]:
    """Yield the name of each tap in a program."""
    for eqn in getattr(program, "jaxpr", program).eqns:
        if eqn.primitive is _tap_p:
            yield eqn.params["name"]
        for inner in jaxprs_in_params(eqn.params):
            yield from names(inner)


def _run(record: Record, program: Any, inputs: Sequence[Any], state: S) -> tuple[list[Any], S]:
    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        results, state = _step(record, eqn, read(eqn.invars), state)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars), state


def _step(record: Record, eqn: JaxprEqn, operands: list[Any], state: Any) -> tuple[Any, Any]:
    primitive, params = eqn.primitive, eqn.params
    if primitive is _tap_p:  # Under vmap there is an axis of calls.
        number = operands[0]
        calls = [a.reshape(number.size, *a.shape[number.ndim :]) for a in operands]
        state, _ = lax.scan(lambda s, call: (record(s, params["name"], *call), None), state, calls)
        return [jnp.ones_like(number)], state
    if not contains(eqn, lambda inner: inner.primitive is _tap_p):
        return bind(eqn, operands), record(state, eqn) if isinstance(record, _Everything) else state
    if primitive in _CALLS:
        return _run(record, params[_CALLS[primitive]], operands, state)
    if primitive is primitives.cond_p:
        branches = [
            lambda state, b=b: _run(record, b, operands[1:], state) for b in params["branches"]
        ]
        return lax.switch(operands[0], branches, state)
    if primitive is primitives.scan_p:
        return _scan(record, eqn, operands, state)
    if primitive is primitives.while_p:
        return _while(record, eqn, operands, state)
    raise ValueError(
        f"the model has analog layers inside {primitive.name}, where they cannot be watched; call"
        " them outside it"
    )


def _scan(record: Record, eqn: JaxprEqn, operands: list[Any], state: Any) -> tuple[Any, Any]:
    n_consts, n_carry = scan_arity(eqn)
    consts, first = operands[:n_consts], operands[n_consts : n_consts + n_carry]

    def body(carry: tuple, xs: list[Any]) -> tuple:
        results, state = _run(record, eqn.params["jaxpr"], [*consts, *carry[0], *xs], carry[1])
        return (results[:n_carry], state), results[n_carry:]

    sliced = operands[n_consts + n_carry :]
    stacked: list[Any]
    (last, state), stacked = lax.scan(body, (first, state), sliced, **scan_options(eqn))
    return [*last, *stacked], state


def _while(record: Record, eqn: JaxprEqn, operands: list[Any], state: Any) -> tuple[Any, Any]:
    n_test = eqn.params["cond_nconsts"]
    n_consts = n_test + eqn.params["body_nconsts"]

    def goes_on(carry: tuple) -> Array:
        return _run(record, eqn.params["cond_jaxpr"], operands[:n_test] + carry[0], carry[1])[0][0]

    def body(carry: tuple) -> tuple:
        due = goes_on(carry)  # Under vmap, each entry has its own.
        consts = operands[n_test:n_consts]
        new, state = _run(record, eqn.params["body_jaxpr"], consts + carry[0], carry[1])
        masks = (lax.broadcast_in_dim(due, jnp.shape(a), range(due.ndim)) for a in new)
        return list(map(jnp.where, masks, new, carry[0])), state

    return lax.while_loop(lambda carry: goes_on(carry).any(), body, (operands[n_consts:], state))

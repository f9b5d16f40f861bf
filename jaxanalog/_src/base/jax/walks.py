"""Going through a traced program: evaluating it with a state, or following what depends on what."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, primitives

from jaxanalog._src.base.jax.jaxprs import bind, contains, scan_arity, scan_options

S = TypeVar("S")
Marks = frozenset[Any]

_CALLS = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
}


class Walk(NamedTuple):
    """An evaluation that carries a state through the program's loops and branches.

    Attributes:
        is_sought: Whether an equation is one for `answer`.
        answer: `answer(state, equation, operands)` returns its results, and the next state.
        passing: `passing(state, equation)` returns the state after one that holds none of those.
    """

    is_sought: Callable[[JaxprEqn], bool]
    answer: Callable[[Any, JaxprEqn, list[Any]], tuple[Sequence[Any], Any]]
    passing: Callable[[Any, JaxprEqn], Any] = lambda state, eqn: state

    def run(self, program: Any, inputs: Sequence[Any], state: S) -> tuple[list[Any], S]:
        """Return a program's results, and the state after it."""
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            results, state = self._step(eqn, read(eqn.invars), state)
            values.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars), state

    def _step(self, eqn: JaxprEqn, operands: list[Any], state: Any) -> tuple[Any, Any]:
        primitive, params = eqn.primitive, eqn.params
        if self.is_sought(eqn):
            return self.answer(state, eqn, operands)
        if not contains(eqn, self.is_sought):
            return bind(eqn, operands), self.passing(state, eqn)
        if primitive is primitives.remat_p:
            run = jax.checkpoint(self.run, static_argnums=0, policy=params["policy"])
            return run(params["jaxpr"], operands, state)
        if primitive in _CALLS:
            return self.run(params[_CALLS[primitive]], operands, state)
        if primitive is primitives.cond_p:
            branches = [lambda s, b=b: self.run(b, operands[1:], s) for b in params["branches"]]
            return lax.switch(operands[0], branches, state)
        if primitive is primitives.scan_p:
            return self._scan(eqn, operands, state)
        if primitive is primitives.while_p:
            return self._while(eqn, operands, state)
        raise ValueError(
            f"the model has analog layers inside {primitive.name}, where they cannot be watched;"
            " call them outside it"
        )

    def _scan(self, eqn: JaxprEqn, operands: list[Any], state: Any) -> tuple[Any, Any]:
        n_consts, n_carry = scan_arity(eqn)
        consts, first = operands[:n_consts], operands[n_consts : n_consts + n_carry]

        def body(carry: tuple, xs: list[Any]) -> tuple:
            results, state = self.run(eqn.params["jaxpr"], [*consts, *carry[0], *xs], carry[1])
            return (results[:n_carry], state), results[n_carry:]

        sliced = operands[n_consts + n_carry :]
        stacked: list[Any]
        (last, state), stacked = lax.scan(body, (first, state), sliced, **scan_options(eqn))
        return [*last, *stacked], state

    def _while(self, eqn: JaxprEqn, operands: list[Any], state: Any) -> tuple[Any, Any]:
        n_test = eqn.params["cond_nconsts"]
        n_consts = n_test + eqn.params["body_nconsts"]

        def goes_on(carry: tuple) -> Array:
            return self.run(eqn.params["cond_jaxpr"], operands[:n_test] + carry[0], carry[1])[0][0]

        def body(carry: tuple) -> tuple:
            due = goes_on(carry)  # Under vmap, each entry has its own.
            consts = operands[n_test:n_consts]
            new, state = self.run(eqn.params["body_jaxpr"], consts + carry[0], carry[1])
            masks = (lax.broadcast_in_dim(due, jnp.shape(a), range(due.ndim)) for a in new)
            return list(map(jnp.where, masks, new, carry[0])), state

        start = (operands[n_consts:], state)
        return lax.while_loop(lambda carry: goes_on(carry).any(), body, start)


def carried_on(eqn: JaxprEqn, operands: list[Marks]) -> Marks:
    """The rule of `marked` by which results have the marks of all operands."""
    return Marks().union(*operands)


def marked(
    rule: Callable[[JaxprEqn, list[Marks]], Marks],
    program: Any,
    inputs: Sequence[Marks],
    consts: Sequence[Marks] = (),
) -> list[Marks]:
    """Return the marks of a program's results, from those of its inputs and constants.

    `rule(equation, marks of its operands)` gives those of an equation's results. Calls, loops and
    branches are entered instead.
    """
    jaxpr = getattr(program, "jaxpr", program)
    marks = dict(zip(jaxpr.invars, inputs, strict=True))
    marks.update(zip(jaxpr.constvars, consts, strict=False))

    def read(atoms: Sequence[Any]) -> list[Marks]:
        return [Marks() if isinstance(a, Literal) else marks.get(a, Marks()) for a in atoms]

    for eqn in jaxpr.eqns:
        marks.update(zip(eqn.outvars, _marks_of(rule, eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _marks_of(rule: Callable[..., Marks], eqn: JaxprEqn, operands: list[Marks]) -> list[Marks]:
    primitive, params = eqn.primitive, eqn.params
    if primitive in _CALLS or primitive.name == "shard_map":
        return marked(rule, params[_CALLS.get(primitive, "jaxpr")], operands)
    if primitive is primitives.cond_p:
        branches = [marked(rule, branch, operands[1:]) for branch in params["branches"]]
        return [operands[0].union(*options) for options in zip(*branches, strict=True)]
    if primitive is primitives.scan_p:
        return _marks_of_loop(rule, params["jaxpr"], operands, *scan_arity(eqn))
    if primitive is primitives.while_p:
        n_test, n_consts = params["cond_nconsts"], params["body_nconsts"]
        last = _marks_of_loop(
            rule, params["body_jaxpr"], operands[n_test:], n_consts, len(eqn.outvars)
        )
        (test,) = marked(rule, params["cond_jaxpr"], operands[:n_test] + last)
        return [marks | test for marks in last]
    return [rule(eqn, operands)] * len(eqn.outvars)


def _marks_of_loop(
    rule: Callable[..., Marks], body: Any, operands: list[Marks], n_consts: int, n_carry: int
) -> list[Marks]:
    """Go through a loop's body until the carried values gain no further marks."""
    carried = slice(n_consts, n_consts + n_carry)
    while True:
        results = marked(rule, body, operands)
        joined = [old | new for old, new in zip(operands[carried], results, strict=False)]
        if joined == operands[carried]:
            return joined + results[n_carry:]
        operands[carried] = joined

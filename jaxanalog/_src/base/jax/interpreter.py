"""The one interpreter of traced programs, and the two usual ways of running it.

`Interpreter` goes through a program's equations, and hands each to the rule that its client has
registered, or enters it, or treats it in the default way. A subclass says what a value is:

- `Evaluator` computes arrays, and carries a state through loops and branches. Its rules rewrite
  equations or record what they see.
- `Dependence` computes nothing. It finds the inputs on which each value depends.

This evaluator turns each sine into a cosine and counts them, inside a scan too:

>>> def cosine(eqn, operands):
...     evaluator.state += 1
...     return [jnp.cos(operands[0])]
>>> evaluator = Evaluator({"sin": cosine}, state=0)
>>> loop = jax.make_jaxpr(lambda x: lax.map(jnp.sin, x))(jnp.zeros(2))
>>> evaluator.run(Program.of(loop), [jnp.zeros(2)])[0].tolist(), int(evaluator.state)
([1.0, 1.0], 2)
"""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxanalog._src.base.jax import jaxprs
from jaxanalog._src.base.jax.jaxprs import Atom, Call, Cond, Nested, Program, Scan, While

V = TypeVar("V")
S = TypeVar("S")
Rule = Callable[[JaxprEqn, list[V]], Sequence[V] | None]
"""`rule(equation, operands)` returns the results, or None to leave the equation as it is."""


class Interpreter(abc.ABC, Generic[V]):
    """A run through a program, with a value of type `V` for each of its arrays.

    Attributes:
        rules: The rules by the name of a primitive, such as "dot_general", or of a `Marker`.
    """

    def __init__(self, rules: Mapping[str, Rule[V]] | None = None) -> None:
        self.rules = dict(rules or {})

    def run(self, program: Program, inputs: Sequence[V]) -> list[V]:
        """Return the values of a program's results."""
        values = self.first_values(program, inputs)
        for eqn, spent in zip(program.eqns, program.last_uses(), strict=True):
            self.advance(values, [eqn])
            for var in spent:  # Without jit, a model's activations would all stay in memory.
                del values[var]
        return self.read(values, program.outvars)

    def first_values(self, program: Program, inputs: Sequence[V]) -> dict[Var, V]:
        """Return the values of a program's constants and inputs."""
        constants = {var: self.constant(array) for var, array in program.constants.items()}
        return constants | dict(zip(program.invars, inputs, strict=True))

    def read(self, values: Mapping[Var, V], atoms: Iterable[Atom]) -> list[V]:
        """Return the values of some variables and literals."""
        return [self.literal(a.val) if isinstance(a, Literal) else values[a] for a in atoms]

    def advance(self, values: dict[Var, V], eqns: Iterable[JaxprEqn]) -> None:
        """Add the results of some equations to `values`."""
        for eqn in eqns:
            results = self.equation(eqn, self.read(values, eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))

    def equation(self, eqn: JaxprEqn, operands: list[V]) -> Sequence[V]:
        """Return an equation's results: by its rule, by entering it, or by `default`."""
        if self.has_rule(eqn):
            results = self.rules[jaxprs.name_of(eqn)](eqn, operands)
            if results is not None:
                return results
        nested = jaxprs.nested(eqn)
        if nested is None or not self.enters(nested, operands):
            return self.default(eqn, operands)
        match nested:
            case Call():
                return self.call(nested, operands)
            case Cond():
                return self.cond(nested, operands)
            case Scan():
                return self.scan(nested, operands)
            case While():
                return self.while_loop(nested, operands)
        return self.unknown(nested, operands)

    def has_rule(self, eqn: JaxprEqn) -> bool:
        """Return whether a registered rule is to be asked about an equation."""
        return jaxprs.name_of(eqn) in self.rules

    def enters(self, nested: Nested, operands: list[V]) -> bool:
        """Return whether to go into an equation's programs. Otherwise `default` gets it whole."""
        return True

    @abc.abstractmethod
    def constant(self, array: Array) -> V:
        """Return the value of an array that a program closes over."""

    def literal(self, number: Array) -> V:
        """Return the value of a number that is written out in a program."""
        return self.constant(number)

    @abc.abstractmethod
    def default(self, eqn: JaxprEqn, operands: list[V]) -> Sequence[V]:
        """Return the results of an equation that no rule has answered, and that is not entered."""

    def call(self, call: Call, operands: list[V]) -> Sequence[V]:
        """Return the results of a jit, a remat, a custom derivative or a `shard_map`."""
        return self.run(call.body, operands)

    def cond(self, cond: Cond, operands: list[V]) -> Sequence[V]:
        """Return the results of a choice among branches."""
        return self.unknown(cond, operands)

    def scan(self, scan: Scan, operands: list[V]) -> Sequence[V]:
        """Return a scan's last carry and its stacked outputs."""
        return self.unknown(scan, operands)

    def while_loop(self, loop: While, operands: list[V]) -> Sequence[V]:
        """Return a while loop's last carry."""
        return self.unknown(loop, operands)

    def unknown(self, nested: Nested, operands: list[V]) -> Sequence[V]:
        """Return the results of an equation that this interpreter has no way to enter."""
        return self.default(nested.eqn, operands)


class StandIn(abc.ABC):
    """The base of a pytree that takes an array's place in an `Evaluator`, to tell rules about it.

    A stand-in for a parameter can hold its name, say. Stand-ins go into calls, branches and loops,
    and a scan slices the first axis of each leaf. A stand-in becomes its array where no rule takes
    it, in a loop's carry, and in the results of a loop or a branch.
    """

    @abc.abstractmethod
    def array(self) -> Array:
        """Return the array that this stands for."""


Value = Array | StandIn


def as_arrays(values: Iterable[Value]) -> list[Array]:
    """Return an evaluator's values with each stand-in replaced by its array."""
    return [value.array() if isinstance(value, StandIn) else value for value in values]


class Evaluator(Interpreter[Value], Generic[S]):
    """An interpreter that computes a program's arrays, and can itself be traced.

    It enters only what holds an equation with a rule, and binds everything else unchanged. A loop,
    a branch or a remat that it enters is built again around the new body. A jit is inlined, and so
    is a function with a custom derivative, which need not fit the rewritten body.

    Attributes:
        state: A pytree that rules may read and replace. It is carried through the program's loops
            and branches, so its structure, shapes and types must stay the same.
    """

    def __init__(self, rules: Mapping[str, Rule[Value]], state: S) -> None:
        super().__init__(rules)
        self.state = state

    def enters(self, nested: Nested, operands: list[Value]) -> bool:
        return any(map(self.has_rule, jaxprs.equations_within(nested.eqn)))

    def constant(self, array: Array) -> Value:
        return array

    def default(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        return jaxprs.bind(eqn, as_arrays(operands))

    def _run_from(self, program: Program, inputs: list[Value], state: S) -> tuple[list[Array], S]:
        """Return a program's arrays and the next state, as a function that JAX can trace."""
        self.state = state
        return as_arrays(self.run(program, inputs)), self.state

    def call(self, call: Call, operands: list[Value]) -> Sequence[Value]:
        if isinstance(call, jaxprs.ShardMap):  # Each replica would have a state of its own.
            return self.unknown(call, operands)
        if not isinstance(call, jaxprs.Remat):
            return self.run(call.body, operands)

        def body(operands: list[Value], state: S) -> tuple[list[Value], S]:
            self.state = state
            return self.run(call.body, operands), self.state

        recomputed = jax.checkpoint(body, policy=call.eqn.params["policy"])
        results, self.state = recomputed(operands, self.state)
        return list(results)

    def cond(self, cond: Cond, operands: list[Value]) -> Sequence[Value]:
        branches = [functools.partial(self._run_from, b, operands[1:]) for b in cond.branches]
        results, self.state = lax.switch(as_arrays(operands[:1])[0], branches, self.state)
        return list(results)

    def scan(self, scan: Scan, operands: list[Value]) -> Sequence[Value]:
        consts, first, xs = scan.split(operands)

        def step(
            carry: tuple[list[Array], S], x: list[Value]
        ) -> tuple[tuple[list[Array], S], list[Array]]:
            results, state = self._run_from(scan.body, [*consts, *carry[0], *x], carry[1])
            return (results[: scan.n_carry], state), results[scan.n_carry :]

        (last, self.state), stacked = scan.run(step, (as_arrays(first), self.state), xs)
        return [*last, *stacked]

    def while_loop(self, loop: While, operands: list[Value]) -> Sequence[Value]:
        test_consts, body_consts, first = loop.split(operands)

        def goes_on(carry: tuple[list[Array], S]) -> Array:
            return self._run_from(loop.test, [*test_consts, *carry[0]], carry[1])[0][0]

        def trip(carry: tuple[list[Array], S]) -> tuple[list[Array], S]:
            is_due = goes_on(carry)  # Under vmap, each lane has its own flag.
            new, state = self._run_from(loop.body, [*body_consts, *carry[0]], carry[1])
            masks = (lax.broadcast_in_dim(is_due, jnp.shape(a), range(is_due.ndim)) for a in new)
            return list(map(jnp.where, masks, new, carry[0])), state

        start = (as_arrays(first), self.state)
        last, self.state = lax.while_loop(lambda carry: goes_on(carry).any(), trip, start)
        return last

    def unknown(self, nested: Nested, operands: list[Value]) -> Sequence[Value]:
        raise ValueError(
            f"the model has analog layers inside {nested.eqn.primitive.name}, where they cannot be"
            " watched; call them outside it"
        )


Sources = frozenset[str]
"""The names of the inputs on which a value depends."""


class Dependence(Interpreter[Sources]):
    """An interpreter that finds which inputs reach each value, without running the program.

    Unless a rule says otherwise, an equation's results depend on all its operands. A rule may be
    asked several times about an equation in a loop.
    """

    def constant(self, array: Array) -> Sources:
        return Sources()

    def default(self, eqn: JaxprEqn, operands: list[Sources]) -> Sequence[Sources]:
        return [Sources().union(*operands)] * len(eqn.outvars)

    def cond(self, cond: Cond, operands: list[Sources]) -> Sequence[Sources]:
        branches = [self.run(branch, operands[1:]) for branch in cond.branches]
        return [operands[0].union(*options) for options in zip(*branches, strict=True)]

    def scan(self, scan: Scan, operands: list[Sources]) -> Sequence[Sources]:
        return self._fixed_point(scan.body, *scan.split(operands))

    def while_loop(self, loop: While, operands: list[Sources]) -> Sequence[Sources]:
        test_consts, body_consts, first = loop.split(operands)
        last = self._fixed_point(loop.body, body_consts, first, [])
        (test,) = self.run(loop.test, test_consts + last)
        return [sources | test for sources in last]

    def _fixed_point(
        self, body: Program, consts: list[Sources], carry: list[Sources], xs: list[Sources]
    ) -> list[Sources]:
        """Go through a loop's body until the carry gains no further sources."""
        while True:
            results = self.run(body, consts + carry + xs)
            joined = [old | new for old, new in zip(carry, results, strict=False)]
            if joined == carry:
                return carry + results[len(carry) :]
            carry = joined

"""JAX's traced programs, in one form for every supported version of JAX.

Only this file knows how a version stores a program's constants or a loop's operands, and it
registers the markers with JAX. `interpreter` runs the programs.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar, cast

import jax
from jax import Array, lax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, primitives  # type: ignore[attr-defined]
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr

from jaxanalog._src.base.jax.name_scopes import SIMULATION

T = TypeVar("T")
Carry = TypeVar("Carry")
Y = TypeVar("Y")
Atom = Var | core.Literal
"""An operand or result in a program: a variable, or a number that is written out."""
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp convert_element_type copy cos cosh custom_jvp_call div eq erf
    erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite jit le le_to log log1p logistic lt
    lt_to max min mul ne neg nextafter not or pow rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)
"""The names of the operations that treat each element on its own, and of the calls around them."""


class Program(NamedTuple):
    """A jaxpr, with the arrays that it closes over."""

    constants: dict[Var, Array]
    invars: Sequence[Var]
    eqns: Sequence[JaxprEqn]
    outvars: Sequence[Atom]

    @classmethod
    def of(cls, jaxpr: core.Jaxpr | ClosedJaxpr) -> "Program":
        """Return a jaxpr's program. Constants that have no values become its first inputs."""
        # JAX 0.10 has open and closed jaxprs. In 0.12 they are one class.
        constants = dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False))
        invars = [*jaxpr.constvars[len(constants) :], *jaxpr.invars]
        return cls(constants, invars, jaxpr.eqns, jaxpr.outvars)

    def last_uses(self) -> list[set[Var]]:
        """Return, for each equation, the operands that nothing after it needs."""
        needed, spent = {a for a in self.outvars if isinstance(a, Var)}, []
        for eqn in reversed(self.eqns):
            spent.append({a for a in eqn.invars if isinstance(a, Var)} - needed)
            needed |= spent[-1]
        return spent[::-1]


def without_dead_code(closed: ClosedJaxpr) -> Program:
    """Return a jaxpr's program without the equations that none of its results needs."""
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.constvars, *closed.invars])
    jaxpr, _ = dce_jaxpr(jaxpr, True, instantiate=True)
    constants = dict(zip(jaxpr.invars, closed.consts, strict=False))
    return Program(constants, jaxpr.invars[len(constants) :], jaxpr.eqns, jaxpr.outvars)


def type_of(atom: Atom) -> jax.core.ShapedArray:
    """Return the shape, type and sharding of an operand or a result."""
    return cast(jax.core.ShapedArray, atom.aval)


def bind(eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """Return the results of an equation for these operands. Simulation stays marked as such."""
    primitive = eqn.primitive
    is_simulation = SIMULATION in str(eqn.source_info.name_stack)
    scope = jax.named_scope(SIMULATION) if is_simulation else contextlib.nullcontext()
    with eqn.ctx.manager, scope:
        result = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
    return list(result) if primitive.multiple_results else [result]


def equations_within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield the equations of the programs that an equation holds, at any depth."""
    for jaxpr in core.jaxprs_in_params(eqn.params):
        yield from all_equations(jaxpr.eqns)


def all_equations(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yield each equation, followed by the equations within it."""
    for eqn in eqns:
        yield eqn
        yield from equations_within(eqn)


def operations_of(function: Callable[[], object]) -> set[str]:
    """Return the names of the operations in a function, at any depth."""
    return {name_of(eqn) for eqn in all_equations(jax.make_jaxpr(function)().eqns)}


@dataclasses.dataclass(frozen=True)
class Nested:
    """An equation that holds programs. A subclass says how it runs them, where that is known."""

    eqn: JaxprEqn

    @property
    def programs(self) -> list[Program]:
        """The programs that the equation holds."""
        return [Program.of(jaxpr) for jaxpr in core.jaxprs_in_params(self.eqn.params)]


@dataclasses.dataclass(frozen=True)
class Call(Nested):
    """An equation that runs `body` once on its operands."""

    body: Program


class Jit(Call):
    """A call of a function under `jax.jit`."""


class Remat(Call):
    """A call of a function under `jax.checkpoint`."""


class CustomDerivative(Call):
    """A call of a `jax.custom_jvp` or `jax.custom_vjp` function. `body` is the plain function."""


class ShardMap(Call):
    """A `jax.shard_map` or a `jax.pmap`. `body` works on one shard of each operand."""


@dataclasses.dataclass(frozen=True)
class Cond(Nested):
    """A `lax.cond` or `lax.switch`. The first operand picks the branch, which gets the others."""

    branches: list[Program]


@dataclasses.dataclass(frozen=True)
class Scan(Nested):
    """A `lax.scan`, whose `body` takes `(*consts, *carry, *xs)` and returns `(*carry, *ys)`."""

    body: Program
    n_consts: int
    n_carry: int

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Return the constants, the first carry and the scanned operands."""
        end = self.n_consts + self.n_carry
        return [*operands[: self.n_consts]], [*operands[self.n_consts : end]], [*operands[end:]]

    def run(
        self, step: Callable[[Carry, list[T]], tuple[Carry, Y]], carry: Carry, xs: list[T]
    ) -> tuple[Carry, Y]:
        """Return `lax.scan(step, carry, xs)`, with this scan's length, direction and unrolling."""
        options = {name: self.eqn.params[name] for name in ("length", "reverse", "unroll")}
        return lax.scan(step, carry, xs, **options)


@dataclasses.dataclass(frozen=True)
class While(Nested):
    """A `lax.while_loop`. `test` and `body` each take constants of their own, and the carry."""

    test: Program
    body: Program

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Return the test's constants, the body's constants and the first carry."""
        start = self.eqn.params["cond_nconsts"]
        end = start + self.eqn.params["body_nconsts"]
        return [*operands[:start]], [*operands[start:end]], [*operands[end:]]


# By name, since JAX does not export the primitive of `shard_map`.
_CALLS: dict[str, type[Call]] = {
    primitives.jit_p.name: Jit,
    primitives.closed_call_p.name: Call,
    primitives.remat_p.name: Remat,
    primitives.custom_jvp_call_p.name: CustomDerivative,
    primitives.custom_vjp_call_p.name: CustomDerivative,
    "shard_map": ShardMap,
}


def nested(eqn: JaxprEqn) -> Nested | None:
    """Return an equation's call, branches or loop, or None if it holds no program."""
    primitive, params = eqn.primitive, eqn.params
    if call := _CALLS.get(primitive.name):
        return call(eqn, Program.of(params["jaxpr" if "jaxpr" in params else "call_jaxpr"]))
    if primitive is primitives.cond_p:
        return Cond(eqn, [Program.of(branch) for branch in params["branches"]])
    if primitive is primitives.while_p:
        return While(eqn, Program.of(params["cond_jaxpr"]), Program.of(params["body_jaxpr"]))
    if primitive is primitives.scan_p:
        if "num_consts" in params:  # JAX 0.10
            n_consts, n_carry = params["num_consts"], params["num_carry"]
        else:
            n_consts, n_carry, _ = map(len, params["ft_in"].unpack())
        return Scan(eqn, Program.of(params["jaxpr"]), n_consts, n_carry)
    return Nested(eqn) if list(core.jaxprs_in_params(params)) else None


Lanes = tuple[Sequence[Array], int | None]
"""A marker's operands under `vmap`, and the first operand's axis of lanes, if it has one."""


def _lanes_first(size: int, operands: Sequence[Array], axes: Sequence[int | None]) -> Lanes:
    pairs = zip(operands, axes, strict=True)
    return [batching.bdim_at_front(operand, axis, size) for operand, axis in pairs], 0


@dataclasses.dataclass(frozen=True)
class Marker:
    """An identity function that leaves an equation in a traced program, for a rule to find.

    A marker returns its first operand. The other operands and the keywords are for the rule, and
    cost nothing in a compiled program. A derivative through a marker drops the equation.

    Attributes:
        name: The name under which an interpreter's rule for this marker is registered.
        under_vmap: A function of the number of lanes, the operands and their mapped axes. By
            default every operand gets the lanes as its first axis.
    """

    name: str
    under_vmap: Callable[[int, Sequence[Array], Sequence[int | None]], Lanes] = dataclasses.field(
        default=_lanes_first, repr=False
    )

    def __call__(self, /, *operands: Array, **params: Hashable) -> Array:
        return cast(Array, _marker_p.bind(*operands, marker=self, **params))

    def made(self, eqn: JaxprEqn) -> bool:
        """Return whether an equation is one of this marker's."""
        return name_of(eqn) == self.name


def name_of(eqn: JaxprEqn) -> str:
    """Return the name of an equation's marker, or else that of its primitive."""
    return str((eqn.params["marker"] if eqn.primitive is _marker_p else eqn.primitive).name)


class _MappedAxis(Protocol):
    """What `vmap` tells a batching rule about its axis."""

    size: int


def _first(first: T, *others: object, **params: object) -> T:
    return first


def _batched(
    mapped: _MappedAxis,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    marker: Marker,
    **params: Hashable,
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return marker(*operands, **params), None
    operands, axis = marker.under_vmap(mapped.size, operands, axes)
    return marker(*operands, **params), axis


_marker_p = core.Primitive("analog_marker")
_marker_p.def_impl(_first)
_marker_p.def_abstract_eval(_first)
mlir.register_lowering(_marker_p, lambda context, first, *others, **params: [first])
ad.primitive_jvps[_marker_p] = lambda primals, tangents, **params: (primals[0], tangents[0])
batching.fancy_primitive_batchers[_marker_p] = _batched

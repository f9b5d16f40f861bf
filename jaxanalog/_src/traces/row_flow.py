"""A value in the backward pass, as a sum of rows and everything else, and how operations act on it.

The rules cover the operations that merely carry a kernel's gradient to its parameter. Any other
operation on rows loses them, which is recorded so that it can be refused.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.jax import meshes, replicas
from jaxanalog._src.base.jax.jaxprs import bind, contains
from jaxanalog._src.traces.outer import outer_p, rows_of
from jaxanalog._src.traces.row_batches import Rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flow:
    """A value, and its parts. One with no part is known to be zero.

    Attributes:
        value: The ordinary value.
        rows: The part that comes from analog products.
        rest: The part that comes another way.
        carry: Inside a loop, names the carried input that is a further part.
        lost: The name of an operation that turned rows into `rest`.
    """

    value: Any
    rows: Rows | None = None
    rest: Any = None
    carry: object = dataclasses.field(default=None, metadata={"static": True})
    lost: str | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def plain(cls, value: Any) -> "Flow":
        """Return the flow of a value that has no rows."""
        return cls(value, rest=value)

    @property
    def is_zero(self) -> bool:
        """Whether the value has no part."""
        return self.rows is None and self.rest is None and self.carry is None


def opaque(value: Any, sources: Sequence[Flow], operation: str) -> Flow:
    """Return the result of an operation that keeps zeros, but not rows."""
    if all(source.is_zero for source in sources):
        return Flow(value)
    lost = next((source.lost for source in sources if source.lost), None)
    if any(source.rows is not None for source in sources):
        lost = lost or operation
    return Flow(value, rest=value, lost=lost)


def total(value: Any, terms: Sequence[Flow]) -> Flow:
    """Return the flow of `value`, which is the sum of `terms`."""
    carries = [term.carry for term in terms if term.carry is not None]
    rows = [term.rows for term in terms if term.rows is not None]
    stacks = {part.stack for part in rows}
    if not (carries or rows) or len(carries) > 1 or len(stacks) > 1 or any(t.lost for t in terms):
        return opaque(value, terms, "add")
    rests = [term.rest for term in terms if term.rest is not None]
    return Flow(
        value,
        functools.reduce(Rows.join, rows) if rows else None,
        functools.reduce(jnp.add, rests) if rests else None,
        carries[0] if carries else None,
    )


def over_replicas(flow: Flow, axes: replicas.Axes) -> Flow:
    """Return the sum of the flows that the replicas along some axes have."""
    value, rest = replicas.total((flow.value, flow.rest), axes)
    rows = None if flow.rows is None else flow.rows.gathered(axes)
    return dataclasses.replace(flow, value=value, rows=rows, rest=rest)


def step(eqn: JaxprEqn, operands: Sequence[Flow]) -> list[Flow]:
    """Evaluate one equation, without looking inside it."""
    name, values = eqn.primitive.name, [operand.value for operand in operands]
    if eqn.primitive is outer_p:
        with eqn.ctx.manager:
            return [Flow(values[0], rows_of(values, **eqn.params))]
    results = bind(eqn, values)
    if name == "add_any":
        return [total(results[0], operands)]
    if name in _RULES and len(results) == 1:
        rule, linear = _RULES[name]
        terms = [index for index in range(len(operands))[linear] if not operands[index].is_zero]
        if not terms:
            return [Flow(results[0])]
        source = operands[terms[0]]
        if len(terms) == 1 and source.rows is not None and source.carry is None:
            rows = rule(source.rows, eqn, values, terms[0])
            if rows is not None and rows.shape == results[0].shape:
                values[terms[0]] = source.rest
                rest = None if source.rest is None else bind(eqn, values)[0]
                return [Flow(results[0], rows, rest)]
    flows = [opaque(result, [*operands, Flow.plain(result)], name) for result in results]
    if hides_rows(eqn):
        return [dataclasses.replace(flow, lost=name) for flow in flows]
    return flows


def hides_rows(eqn: JaxprEqn) -> bool:
    """Return whether an analog product's gradient is made somewhere inside an equation."""
    return contains(eqn, lambda inner: inner.primitive is outer_p)


# A rule takes the rows of operand `index`, and returns those of the result, or None.


def _keep(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows:
    return rows


def _gather(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows | None:
    return None if eqn.params.get("axis_index_groups") else rows.gathered(eqn.params["axes"])


def _reshard(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows:
    result: Any = eqn.outvars[0].aval
    return rows.restack(lambda a, _: meshes.placed(a, (), result.sharding.mesh))


def _reshape(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows | None:
    result: Any = eqn.outvars[0].aval
    transposes = eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None
    if transposes or result.size != values[index].size:
        return None
    stack = result.shape[: result.ndim - len(rows.layout.shape)]
    if (*stack, *rows.layout.shape) != result.shape:
        return None
    return rows.restack(lambda a, tail: a.reshape(*stack, *tail))


def _sum(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows | None:
    axes = sorted(eqn.params["axes"], reverse=True)
    if any(axis >= len(rows.stack) for axis in axes):
        return None
    return functools.reduce(Rows.merge, axes, rows)


def _transpose(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows | None:
    order, n = tuple(eqn.params["permutation"]), len(rows.stack)
    if order[n:] != tuple(range(n, len(order))):
        return None
    return rows.restack(lambda a, tail: a.transpose(*order[:n], *range(n, a.ndim)))


def _pad(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows | None:
    padding, n = eqn.params["padding_config"], len(rows.stack)
    if index or any(map(any, padding[n:])):
        return None
    return rows.restack(
        lambda a, tail: lax.pad(a, jnp.zeros((), a.dtype), [*padding[:n], *[(0, 0, 0)] * len(tail)])
    )


def _insert(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows | None:
    n = len(rows.stack)
    if index != 1 or not n:
        return None

    def insert(a: Array, tail: tuple[int, ...]) -> Array:
        start = [*values[2 : 2 + n], *[jnp.zeros_like(values[2])] * len(tail)]
        return lax.dynamic_update_slice(jnp.zeros(values[0].shape[:n] + tail, a.dtype), a, start)

    return rows.restack(insert)


def _select(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows:
    return rows.select(values[0].astype(jnp.int32) == index - 1)


_Rule = Callable[[Rows, JaxprEqn, Sequence[Array], int], Rows | None]

# Each operation's rule, and the operands in which it is linear.
_RULES: dict[str, tuple[_Rule, slice]] = {
    **dict.fromkeys(
        ["convert_element_type", "copy", "device_put", "pvary", "sharding_constraint"],
        (_keep, slice(1)),
    ),
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze"], (_reshape, slice(1))),
    "reshard": (_reshard, slice(1)),
    "psum_invariant": (_gather, slice(1)),
    "reduce_sum": (_sum, slice(1)),
    "transpose": (_transpose, slice(1)),
    "pad": (_pad, slice(2)),
    "dynamic_update_slice": (_insert, slice(2)),
    "select_n": (_select, slice(1, None)),
}

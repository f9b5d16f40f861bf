"""Running a backward pass so that each gradient arrives with its rows.

Each value is followed as a sum of rows and everything else. The rules cover the operations that
merely carry a kernel's gradient to its parameter. Any other operation on rows loses them, which is
recorded so that `ja.grad` can refuse it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.jax import jaxprs, meshes, replicas
from jaxanalog._src.base.jax.interpreter import Interpreter
from jaxanalog._src.base.jax.jaxprs import Call, Cond, Nested, Program, Scan, bind, type_of
from jaxanalog._src.traces.recomputation import Saving, offloaded
from jaxanalog._src.traces.row_batches import OUTER, Rows, marked_rows, to_device


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parts:
    """The terms whose sum is a value of the backward pass. With no term, it is known to be zero.

    Attributes:
        rows: The term that comes from analog products.
        rest: The term that comes another way, in the value's shape.
        carry: Inside a scan, the identity of the carried input that is a further term.
        lost: The name of an operation that turned rows into `rest`.
    """

    rows: Rows | None = None
    rest: Array | None = None
    carry: object = dataclasses.field(default=None, metadata={"static": True})
    lost: str | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def is_zero(self) -> bool:
        """Whether there is no term."""
        return self.rows is None and self.rest is None and self.carry is None


class Flow(NamedTuple):
    """A value of the backward pass, and its parts."""

    value: Array
    parts: Parts

    @classmethod
    def plain(cls, value: Array) -> "Flow":
        """Return the flow of a value that has no rows."""
        return cls(value, Parts(rest=value))


def collect(
    pullback: Callable[[Array], Sequence[Array]],
    cotangent: Array,
    saving: Saving,
    axes: Sequence[replicas.Axes],
) -> list[Flow]:
    """Return the flow of each result of `pullback(cotangent)`, summed over its replica `axes`."""
    program, collector = Program.of(jax.make_jaxpr(pullback)(cotangent)), _Collector(saving)
    flows = collector.run(program, [Flow.plain(cotangent)])
    return [collector.stored(flow) for flow in map(_over_replicas, flows, axes)]


def _over_replicas(flow: Flow, axes: replicas.Axes) -> Flow:
    """Return the sum of the flows that the replicas along some axes have."""
    value, rest = replicas.total((flow.value, flow.parts.rest), axes)
    rows = None if flow.parts.rows is None else flow.parts.rows.gathered(axes)
    return Flow(value, dataclasses.replace(flow.parts, rows=rows, rest=rest))


def _without_rows(value: Array, sources: Sequence[Parts], operation: str) -> Flow:
    """Return the result of an operation that keeps zeros, but loses the rows of its sources."""
    if all(source.is_zero for source in sources):
        return Flow(value, Parts())
    lost = next((source.lost for source in sources if source.lost), None)
    if any(source.rows is not None for source in sources):
        lost = lost or operation
    return Flow(value, Parts(rest=value, lost=lost))


def _total(value: Array, terms: Sequence[Parts]) -> Flow:
    """Return the flow of `value`, which is the sum of `terms`."""
    carries = [term.carry for term in terms if term.carry is not None]
    rows = [term.rows for term in terms if term.rows is not None]
    stacks = {part.stack for part in rows}
    if not (carries or rows) or len(carries) > 1 or len(stacks) > 1 or any(t.lost for t in terms):
        return _without_rows(value, terms, "add")
    rests = [term.rest for term in terms if term.rest is not None]
    parts = Parts(
        functools.reduce(Rows.join, rows) if rows else None,
        functools.reduce(jnp.add, rests) if rests else None,
        carries[0] if carries else None,
    )
    return Flow(value, parts)


def _values(flows: Sequence[Flow]) -> list[Array]:
    return [flow.value for flow in flows]


def _parts(flows: Sequence[Flow]) -> list[Parts]:
    return [flow.parts for flow in flows]


def _holds_rows(eqn: JaxprEqn) -> bool:
    """Return whether an analog product's gradient is made somewhere inside an equation."""
    return any(map(OUTER.made, jaxprs.equations_within(eqn)))


class _Collector(Interpreter[Flow]):
    """The interpreter of a backward pass. Its scans and conds gain outputs for the rows."""

    def __init__(self, saving: Saving) -> None:
        linear = dict.fromkeys(_ROW_RULES, self._linear)
        super().__init__({OUTER.name: self._outer, "add_any": self._add, **linear})
        self._saving = saving

    def stored(self, flow: Flow) -> Flow:
        """Return a flow whose rows are in the memory in which they wait for the update."""
        rows = offloaded(self._saving, flow.parts.rows)
        return Flow(flow.value, dataclasses.replace(flow.parts, rows=rows))

    def constant(self, array: Array) -> Flow:
        return Flow.plain(array)

    def literal(self, number: Array) -> Flow:
        return Flow.plain(number) if np.any(number) else Flow(number, Parts())

    def _outer(self, eqn: JaxprEqn, operands: list[Flow]) -> list[Flow]:
        return [Flow(operands[0].value, Parts(marked_rows(eqn, _values(operands))))]

    def _add(self, eqn: JaxprEqn, operands: list[Flow]) -> list[Flow]:
        return [_total(bind(eqn, _values(operands))[0], _parts(operands))]

    def _linear(self, eqn: JaxprEqn, operands: list[Flow]) -> list[Flow] | None:
        """Carry rows through an operation of `_ROW_RULES`, if only one operand has any terms."""
        if len(eqn.outvars) != 1:
            return None
        rule, linear = _ROW_RULES[eqn.primitive.name]
        values, parts = _values(operands), _parts(operands)
        nonzero = [index for index in range(len(parts))[linear] if not parts[index].is_zero]
        if not nonzero:
            return [Flow(bind(eqn, values)[0], Parts())]
        index, source = nonzero[0], parts[nonzero[0]]
        if len(nonzero) > 1 or source.rows is None or source.carry is not None:
            return None
        rows = rule(source.rows, eqn, values, index)
        if rows is None or rows.shape != type_of(eqn.outvars[0]).shape:
            return None
        (result,), rest = bind(eqn, values), None
        if source.rest is not None:
            (rest,) = bind(eqn, [*values[:index], source.rest, *values[index + 1 :]])
        return [Flow(result, Parts(rows, rest))]

    def default(self, eqn: JaxprEqn, operands: list[Flow]) -> Sequence[Flow]:
        name, results = eqn.primitive.name, bind(eqn, _values(operands))
        if _holds_rows(eqn):
            return [Flow(result, Parts(rest=result, lost=name)) for result in results]
        return [_without_rows(a, [*_parts(operands), Parts(rest=a)], name) for a in results]

    def enters(self, nested: Nested, operands: list[Flow]) -> bool:
        if isinstance(nested, jaxprs.Jit):
            # A jit that has nothing to do with rows stays whole, so a tile's read stays compiled.
            is_plain = all(p.rest is not None and p.rows is None for p in _parts(operands))
            is_whole = bool(operands) and is_plain and len(nested.eqn.outvars) == 1
            return not is_whole or _holds_rows(nested.eqn)
        if isinstance(nested, Cond):  # `lax.switch` cannot choose by the platform.
            return nested.eqn.params.get("branches_platforms") is None
        return not isinstance(nested, jaxprs.CustomDerivative | jaxprs.ShardMap)

    def call(self, call: Call, operands: list[Flow]) -> Sequence[Flow]:
        if isinstance(call, jaxprs.Remat) and call.eqn.params["prevent_cse"]:
            operands = _behind_barriers(operands)
        return self.run(call.body, operands)

    def scan(self, scan: Scan, operands: list[Flow]) -> Sequence[Flow]:
        """The gradient of a kernel that the steps share is a carried sum. Stack its terms."""
        consts, first, xs = scan.split(operands)
        identities = [object() for _ in first]

        def step(
            carry: list[Array], x: list[Array]
        ) -> tuple[list[Array], tuple[list[Parts], list[Flow]]]:
            inputs = [_without_rows(flow.value, [flow.parts], "scan") for flow in consts]
            inputs += [Flow(a, Parts(carry=i)) for a, i in zip(carry, identities, strict=True)]
            inputs += [_without_rows(a, [p], "scan") for a, p in zip(x, _parts(xs), strict=True)]
            results = [self.stored(flow) for flow in self.run(scan.body, inputs)]
            new, ys = results[: scan.n_carry], results[scan.n_carry :]
            return _values(new), (list(map(_step_terms, _parts(first), _parts(new))), ys)

        last, outputs = scan.run(step, _values(first), _values(xs))
        all_terms, ys = outputs

        results = []
        for value, identity, start, terms in zip(last, identities, first, all_terms, strict=True):
            if terms.carry is identity:
                summed = _over_steps(terms, scan.eqn.params["reverse"])
                results.append(_total(value, [start.parts, summed]))
            else:
                results.append(_without_rows(value, [start.parts, terms], "scan"))
        for y in ys:
            results.append(
                y if y.parts.carry is None else _without_rows(y.value, [y.parts], "scan")
            )
        return results

    def cond(self, cond: Cond, operands: list[Flow]) -> Sequence[Flow]:
        """Every branch returns the parts of all branches, with zeros for those not taken."""
        runs = [functools.partial(self.run, branch, operands[1:]) for branch in cond.branches]
        shapes = [_parts(jax.eval_shape(run)) for run in runs]

        def branch(index: int) -> tuple[list[Array], list[list[Parts]]]:
            results = runs[index]()
            parts = jax.tree.map(replicas.zeros_like, shapes)
            parts[index] = to_device(_parts(results))
            return _values(results), parts

        branches = [functools.partial(branch, index) for index in range(len(runs))]
        values, parts = lax.switch(operands[0].value, branches)

        results = []
        for value, *options in zip(values, *parts, strict=True):
            if len({option.carry for option in options}) > 1:
                results.append(_without_rows(value, options, "cond"))
            else:
                others = [dataclasses.replace(option, carry=None) for option in options[1:]]
                results.append(_total(value, [options[0], *others]))
        return results


def _behind_barriers(operands: list[Flow]) -> list[Flow]:
    """Return a remat's operands so that XLA recomputes its results, and does not keep the first.

    Values that vary over the same replicas share a barrier. One for all would make them all vary.
    """
    operands, kinds = list(operands), [replicas.varying(flow.value) for flow in operands]
    for kind in dict.fromkeys(kinds):
        values = {i: flow.value for i, flow in enumerate(operands) if kinds[i] == kind}
        for i, value in lax.optimization_barrier(values).items():
            operands[i] = Flow(value, operands[i].parts)
    return operands


def _step_terms(first: Parts, new: Parts) -> Parts:
    """Return what a scan must stack of a new carry. With no rows, a scalar shows a `rest`."""
    if first.rows is None and first.carry is None and new.rows is None and new.rest is not None:
        return dataclasses.replace(new, rest=jnp.asarray(0.0))
    return new


def _over_steps(terms: Parts, is_reversed: bool) -> Parts:
    """Return the sum of a scan's stacked terms, with the rows in the order of the steps."""
    rows = terms.rows
    if rows is not None:
        rows = (rows.restack(lambda a, _: a[::-1]) if is_reversed else rows).merge(0)
    return Parts(rows, None if terms.rest is None else terms.rest.sum(0), lost=terms.lost)


# A row rule takes the rows of operand `index`, and returns the result's, or None if they are lost.


def _keep(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows:
    return rows


def _gather(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows | None:
    return None if eqn.params.get("axis_index_groups") else rows.gathered(eqn.params["axes"])


def _reshard(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows:
    mesh = type_of(eqn.outvars[0]).sharding.mesh
    return rows.restack(lambda a, _: meshes.placed(a, (), mesh))


def _reshape(rows: Rows, eqn: JaxprEqn, values: Sequence[Array], index: int) -> Rows | None:
    result = type_of(eqn.outvars[0])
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


_RowRule = Callable[[Rows, JaxprEqn, Sequence[Array], int], Rows | None]

# Each operation's rule, and the operands in which it is linear.
_ROW_RULES: dict[str, tuple[_RowRule, slice]] = {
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

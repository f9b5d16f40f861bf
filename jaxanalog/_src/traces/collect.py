"""Run a backward pass so that each gradient arrives with its rows, through loops and branches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, primitives

from jaxanalog._src.base.jax import replicas
from jaxanalog._src.base.jax.jaxprs import scan_arity, scan_options
from jaxanalog._src.traces.layer_inputs import to_device
from jaxanalog._src.traces.recomputation import Saving
from jaxanalog._src.traces.row_flow import Flow, hides_rows, opaque, over_replicas, step, total


def collect(
    pullback: Callable[[Array], Sequence[Array]],
    cotangent: Array,
    saving: Saving,
    axes: Sequence[replicas.Axes],
) -> list[Flow]:
    """Return the flow of each result of `pullback(cotangent)`, summed over its `axes`."""
    flows = _run(saving, jax.make_jaxpr(pullback)(cotangent), [Flow.plain(cotangent)])
    return [_placed(saving, flow) for flow in map(over_replicas, flows, axes)]


def _placed(saving: Saving, flow: Flow) -> Flow:
    return dataclasses.replace(flow, rows=saving._placed(flow.rows))


def _run(saving: Saving, program: Any, inputs: Sequence[Flow]) -> list[Flow]:
    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    flows = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(Flow.plain, consts), *inputs], strict=True)
    )

    def read(atom: Any) -> Flow:
        if isinstance(atom, Literal):
            return Flow.plain(atom.val) if np.any(atom.val) else Flow(atom.val)
        return flows[atom]

    for eqn in jaxpr.eqns:
        operands, control = [*map(read, eqn.invars)], _CONTROL.get(eqn.primitive)
        results = control(saving, eqn, operands) if control else step(eqn, operands)
        flows.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _jit(saving: Saving, eqn: JaxprEqn, operands: Sequence[Flow]) -> list[Flow]:
    is_plain = all(flow.rest is not None and flow.rows is None for flow in operands)
    if operands and is_plain and len(eqn.outvars) == 1 and not hides_rows(eqn):
        return step(eqn, operands)  # Outside jit, this keeps a tile's read compiled.
    return _run(saving, eqn.params["jaxpr"], operands)


def _call(saving: Saving, eqn: JaxprEqn, operands: Sequence[Flow]) -> list[Flow]:
    return _run(saving, eqn.params["call_jaxpr"], operands)


def _remat(saving: Saving, eqn: JaxprEqn, operands: Sequence[Flow]) -> list[Flow]:
    operands, kinds = list(operands), [replicas.varying(flow.value) for flow in operands]
    # Or XLA would keep the first results instead of recomputing. One barrier for all would make
    # what the replicas share vary.
    for kind in dict.fromkeys(kinds) if eqn.params["prevent_cse"] else ():
        held = {i: flow.value for i, flow in enumerate(operands) if kinds[i] == kind}
        for i, value in lax.optimization_barrier(held).items():
            operands[i] = dataclasses.replace(operands[i], value=value)
    return _run(saving, eqn.params["jaxpr"], operands)


def _parts(flow: Flow) -> Flow:
    return dataclasses.replace(flow, value=None)


def _scan(saving: Saving, eqn: JaxprEqn, operands: Sequence[Flow]) -> list[Flow]:
    """A kernel that the steps share is a carried sum, whose terms become further outputs."""
    n_consts, n_carry = scan_arity(eqn)
    consts, first = operands[:n_consts], operands[n_consts : n_consts + n_carry]
    names = [object() for _ in first]

    def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], Any]:
        inputs = [opaque(flow.value, [flow], "scan") for flow in consts]
        inputs += [Flow(value, carry=name) for value, name in zip(carry, names, strict=True)]
        inputs += [opaque(x, [f], "scan") for x, f in zip(xs, sliced, strict=True)]
        results = [_placed(saving, flow) for flow in _run(saving, eqn.params["jaxpr"], inputs)]
        terms = []
        for start, flow in zip(first, results, strict=False):
            if start.rows is None and start.carry is None and flow.rows is None:
                # A plain sum needs no terms: only whether there were any.
                flow = dataclasses.replace(flow, rest=None if flow.rest is None else 0.0)
            terms.append(_parts(flow))
        return [flow.value for flow in results[:n_carry]], (terms, results[n_carry:])

    sliced = operands[n_consts + n_carry :]
    last, (terms, stacked) = lax.scan(
        body,
        [flow.value for flow in first],
        [flow.value for flow in sliced],
        **scan_options(eqn),
    )

    results = []
    for value, name, start, term in zip(last, names, first, terms, strict=True):
        if term.carry is name:
            rows = term.rows
            if rows is not None:
                rows = rows.restack(lambda a, _: a[::-1]) if eqn.params["reverse"] else rows
                rows = rows.merge(0)
            rest = None if term.rest is None else term.rest.sum(0)
            results.append(total(value, [start, Flow(None, rows, rest, lost=term.lost)]))
        else:
            results.append(opaque(value, [start, term], "scan"))
    return results + [y if y.carry is None else opaque(y.value, [y], "scan") for y in stacked]


def _cond(saving: Saving, eqn: JaxprEqn, operands: Sequence[Flow]) -> list[Flow]:
    """Every branch returns the parts of all branches, with zeros for those of the others."""
    if eqn.params.get("branches_platforms") is not None:
        return step(eqn, operands)
    runs = [
        functools.partial(_run, saving, branch, operands[1:]) for branch in eqn.params["branches"]
    ]
    shapes = [[*map(_parts, jax.eval_shape(run))] for run in runs]

    def branch(index: int) -> tuple[list[Any], list[list[Flow]]]:
        results = runs[index]()
        parts = jax.tree.map(replicas.zeros_like, shapes)
        parts[index] = to_device([*map(_parts, results)])
        return [flow.value for flow in results], parts

    branches = [functools.partial(branch, index) for index in range(len(runs))]
    values, parts = lax.switch(operands[0].value, branches)

    results = []
    for value, *options in zip(values, *parts, strict=True):
        if len({option.carry for option in options}) > 1:
            results.append(opaque(value, options, "cond"))
        else:
            others = [dataclasses.replace(option, carry=None) for option in options[1:]]
            results.append(total(value, [options[0], *others]))
    return results


_CONTROL = {
    primitives.jit_p: _jit,
    primitives.closed_call_p: _call,
    primitives.remat_p: _remat,
    primitives.scan_p: _scan,
    primitives.cond_p: _cond,
}

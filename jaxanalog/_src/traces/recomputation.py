"""What a gradient keeps in the device's memory between the forward pass and the update."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, ad_checkpoint, lax
from jax.extend.core import JaxprEqn, Literal, Var, jaxpr_as_fun, primitives

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, setting
from jaxanalog._src.base.jax.jaxprs import bind, contains, scan_arity, scan_options
from jaxanalog._src.traces.layer_inputs import to_host
from jaxanalog._src.traces.row_batches import Rows

_INPUT = "analog_input"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Saving(Config):
    """The memory strategy of `ja.grad` and its kin. `Saving()` keeps everything on the device.

    Each setting works on its own, and none changes a result: recomputed reads have the same noise.

    Attributes:
        recompute: Keep only what enters each step of a scan, and each run of about `sqrt(n)` of `n`
            other analog layers. The backward pass computes the rest again.
        offload_inputs: Keep the analog layers' inputs in the host's memory, for the backward pass
            and in the traces.
        offload_errors: Keep the traces' errors there.
    """

    recompute: bool = setting(False, checks.flag)
    offload_inputs: bool = setting(False, checks.flag)
    offload_errors: bool = setting(False, checks.flag)

    def _placed(self, rows: Rows | None) -> Rows | None:
        """Return rows where they wait for the update."""
        if rows is None or not rows.count:
            return rows
        inputs = to_host(rows.inputs) if self.offload_inputs else rows.inputs
        return dataclasses.replace(
            rows, inputs=inputs, d=to_host(rows.d) if self.offload_errors else rows.d
        )

    def _policy(self, primitive: Any, *operands: Any, **params: Any) -> Any:
        if self.offload_inputs and primitive.name == "name" and params["name"] == _INPUT:
            return ad_checkpoint.Offloadable(src="device", dst="pinned_host")
        return ad_checkpoint.Recompute if self.recompute else ad_checkpoint.Saveable


def saved_input(x: Array) -> Array:
    """Mark what an analog product keeps for its backward pass."""
    return ad_checkpoint.checkpoint_name(x, _INPUT)


def following(saving: Saving, fun: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a function with the same results, whose residuals follow the strategy."""
    if not (saving.recompute or saving.offload_inputs):
        return fun

    def wrapped(argument: Any) -> Any:
        flat: list[Any] = []

        def arrays(argument: Any) -> list[Any]:
            flat[:] = jax.tree.flatten(fun(argument))
            return list(filter(checks.is_traced, flat[0]))

        program = jax.make_jaxpr(arrays)(argument)
        results = iter(_in_parts(saving, program, jax.tree.leaves(argument)))
        leaves = [next(results) if checks.is_traced(leaf) else leaf for leaf in flat[0]]
        return jax.tree.unflatten(flat[1], leaves)

    return wrapped


def _is_read(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.custom_vjp_call_p


def _is_split(eqn: JaxprEqn) -> bool:
    """Return whether an equation is looked into, to find parts that are saved on their own."""
    if eqn.primitive is primitives.jit_p:
        return contains(eqn, lambda inner: _is_read(inner) or inner.primitive is primitives.scan_p)
    return eqn.primitive is primitives.scan_p


def _in_parts(saving: Saving, program: Any, inputs: Sequence[Any]) -> list[Any]:
    """Evaluate a program, with a checkpoint around each step of a scan and each run of layers."""
    jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
    size = math.isqrt(max(sum(map(_is_read, jaxpr.eqns)) - 1, 0)) + 1
    reads = itertools.accumulate(map(_is_read, jaxpr.eqns))
    labels = [
        None if _is_split(e) else (n - 1) // size for e, n in zip(jaxpr.eqns, reads, strict=True)
    ]
    last_use = {v: i for i, e in enumerate(jaxpr.eqns) for v in e.invars if isinstance(v, Var)}
    last_use |= {v: len(labels) for v in jaxpr.outvars if isinstance(v, Var)}

    for label, run in itertools.groupby(range(len(labels)), labels.__getitem__):
        numbers = list(run)
        eqns = [jaxpr.eqns[number] for number in numbers]
        if label is None:
            for eqn in eqns:
                results = _split(saving, eqn, _read(values, eqn.invars))
                values.update(zip(eqn.outvars, results, strict=True))
        else:
            kept = [v for e in eqns for v in e.outvars if last_use.get(v, -1) > numbers[-1]]
            values.update(zip(kept, _checkpointed(saving, eqns, values, kept), strict=True))
    return _read(values, jaxpr.outvars)


def _read(values: dict[Var, Any], atoms: Sequence[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def _checkpointed(
    saving: Saving, eqns: list[JaxprEqn], values: dict[Var, Any], kept: list[Var]
) -> list[Any]:
    def run() -> list[Any]:
        own = dict(values)
        for eqn in eqns:
            own.update(zip(eqn.outvars, bind(eqn, _read(own, eqn.invars)), strict=True))
        return _read(own, kept)

    return jax.checkpoint(run, policy=saving._policy, prevent_cse=saving.recompute)()


def _whole(saving: Saving, program: Any, inputs: Sequence[Any]) -> list[Any]:
    """Evaluate a scan's step, in which only a further scan is worth checkpoints of its own."""
    if any(map(_is_split, program.eqns)):
        return _in_parts(saving, program, inputs)
    return jaxpr_as_fun(program)(*inputs)


def _split(saving: Saving, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    program = eqn.params["jaxpr"]
    if eqn.primitive is primitives.jit_p:
        return _in_parts(saving, program, operands)
    n_consts, n_carry = scan_arity(eqn)

    def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _whole(saving, program, [*operands[:n_consts], *carry, *xs])
        return results[:n_carry], results[n_carry:]

    step = jax.checkpoint(body, policy=saving._policy, prevent_cse=False)
    first, sliced = operands[n_consts : n_consts + n_carry], operands[n_consts + n_carry :]
    last, stacked = lax.scan(step, first, sliced, **scan_options(eqn))
    return [*last, *stacked]

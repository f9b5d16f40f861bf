"""What a gradient keeps in the JAX device's memory between the forward pass and the update."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
from jax import Array, ad_checkpoint
from jax.extend.core import JaxprEqn, Primitive, Var, jaxpr_as_fun, primitives

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.frozen_config import Config, setting
from jaxanalog._src.base.jax.interpreter import Evaluator, Value
from jaxanalog._src.base.jax.jaxprs import Nested, Program, Scan, equations_within
from jaxanalog._src.traces.row_batches import Rows, to_host

T = TypeVar("T")
_INPUT = "analog_input"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Saving(Config):
    """What `ja.grad` does to need less of the JAX device's memory. `Saving()` does nothing.

    Each setting works on its own, and none changes a result: recomputed reads have the same noise.

    Attributes:
        recompute: Keep only what enters each step of a scan, and each run of about `sqrt(n)` of `n`
            other analog layers. The backward pass computes the rest again.
        offload_inputs: Keep the analog layers' inputs in the host's memory, for the backward pass
            and in the traces.
        offload_errors: Keep the traces' errors in the host's memory.

    >>> Saving(recompute=True)  # For ja.grad(loss, saving=...).
    Saving(recompute=True)
    """

    recompute: bool = setting(False, checks.flag)
    offload_inputs: bool = setting(False, checks.flag)
    offload_errors: bool = setting(False, checks.flag)


def offloaded(saving: Saving, rows: Rows | None) -> Rows | None:
    """Return rows in the memory in which they wait for the update."""
    if rows is None or not rows.count:
        return rows
    inputs = to_host(rows.inputs) if saving.offload_inputs else rows.inputs
    errors = to_host(rows.d) if saving.offload_errors else rows.d
    return dataclasses.replace(rows, inputs=inputs, d=errors)


def saved_input(x: Array) -> Array:
    """Return `x`, named as the input that an analog product keeps for its backward pass."""
    return cast(Array, ad_checkpoint.checkpoint_name(x, _INPUT))


def checkpointed(saving: Saving, fun: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
    """Return a function with the results of `fun`, which keeps its residuals as `saving` says."""
    if not (saving.recompute or saving.offload_inputs):
        return fun

    def wrapped(argument: PyTree) -> PyTree:
        outputs: list[PyTree] = []  # They may hold text and other leaves that are no arrays.

        def arrays(argument: PyTree) -> list[Array]:
            outputs.append(fun(argument))
            return list(filter(checks.is_traced, jax.tree.leaves(outputs[-1])))

        program = Program.of(jax.make_jaxpr(arrays)(argument))
        results = iter(_Checkpointer(saving).run(program, jax.tree.leaves(argument)))
        return jax.tree.map(lambda a: next(results) if checks.is_traced(a) else a, outputs[-1])

    return wrapped


def _is_read(eqn: JaxprEqn) -> bool:
    """Return whether an equation is an analog product, each of which is a jit of this name."""
    return eqn.primitive is primitives.jit_p and eqn.params["name"] == "analog_product"


def _has_parts(eqn: JaxprEqn) -> bool:
    """Return whether an equation holds parts that get checkpoints of their own."""
    if eqn.primitive is primitives.jit_p and not _is_read(eqn):
        return any(_is_read(e) or e.primitive is primitives.scan_p for e in equations_within(eqn))
    return eqn.primitive is primitives.scan_p


class _Checkpointer(Evaluator[None]):
    """An evaluator that puts `jax.checkpoint` around each step of a scan and each run of layers."""

    def __init__(self, saving: Saving) -> None:
        super().__init__({}, None)
        self._saving = saving

    def _policy(self, primitive: Primitive, *operands: object, **params: object) -> object:
        if self._saving.offload_inputs and primitive.name == "name" and params["name"] == _INPUT:
            return ad_checkpoint.Offloadable(src="device", dst="pinned_host")
        return ad_checkpoint.Recompute if self._saving.recompute else ad_checkpoint.Saveable

    def _checkpoint(self, function: Callable[..., T], prevent_cse: bool) -> Callable[..., T]:
        policy = cast(Callable[..., bool], self._policy)  # JAX's annotation lacks offloading.
        return jax.checkpoint(function, policy=policy, prevent_cse=prevent_cse)

    def enters(self, nested: Nested, operands: list[Value]) -> bool:
        return _has_parts(nested.eqn)

    def run(self, program: Program, inputs: Sequence[Value]) -> list[Value]:
        eqns, values = program.eqns, self.first_values(program, inputs)
        reads_per_run = math.isqrt(max(sum(map(_is_read, eqns)) - 1, 0)) + 1
        run_numbers = [
            None if _has_parts(eqn) else (reads - 1) // reads_per_run
            for eqn, reads in zip(eqns, itertools.accumulate(map(_is_read, eqns)), strict=True)
        ]
        last_use = {v: i for i, eqn in enumerate(eqns) for v in eqn.invars if isinstance(v, Var)}
        last_use |= {v: len(eqns) for v in program.outvars if isinstance(v, Var)}

        end = 0
        for number, members in itertools.groupby(run_numbers):
            start, end = end, end + len(list(members))
            part = eqns[start:end]
            if number is None:
                self.advance(values, part)
            else:
                kept = [v for eqn in part for v in eqn.outvars if last_use.get(v, -1) >= end]
                values.update(zip(kept, self._in_checkpoint(values, part, kept), strict=True))
        return self.read(values, program.outvars)

    def _in_checkpoint(
        self, values: dict[Var, Value], eqns: Sequence[JaxprEqn], kept: list[Var]
    ) -> list[Value]:
        """Return the values of the variables `kept`, from some equations under one checkpoint."""

        def part() -> list[Value]:
            inner_values = dict(values)
            self.advance(inner_values, eqns)
            return self.read(inner_values, kept)

        return self._checkpoint(part, prevent_cse=self._saving.recompute)()

    def scan(self, scan: Scan, operands: list[Value]) -> Sequence[Value]:
        consts, first, xs = scan.split(operands)

        def step(carry: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
            inputs = [*consts, *carry, *x]
            if any(map(_has_parts, scan.body.eqns)):
                results = self.run(scan.body, inputs)
            else:  # The step's own checkpoint is enough.
                results = jaxpr_as_fun(scan.eqn.params["jaxpr"])(*inputs)
            return results[: scan.n_carry], results[scan.n_carry :]

        last, stacked = scan.run(self._checkpoint(step, prevent_cse=False), first, xs)
        return [*last, *stacked]

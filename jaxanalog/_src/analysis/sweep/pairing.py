"""Giving a chip the same read noise at every point of a sweep.

A read's noise follows its inputs, and those of later layers change with the hardware. Here such
reads are told apart by their turn instead.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, primitives

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.fingerprints import label_p
from jaxanalog._src.base.jax.jaxprs import contains
from jaxanalog._src.base.jax.walks import Marks, Walk, marked

_OF_THE_CHIP = Marks(["chip"])


def paired(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, whose reads are numbered if their inputs depend on the chip.

    The chip is what is traced among the things that the function closes over.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    numbered: set[int] = set()

    def follow(eqn: JaxprEqn, operands: list[Marks]) -> Marks:
        if eqn.primitive is label_p and operands[0]:
            numbered.add(id(eqn))
        return Marks().union(*operands)

    eqns = program.jaxpr.eqns
    if not any(_cannot_be_numbered(eqn) or contains(eqn, _cannot_be_numbered) for eqn in eqns):
        consts = [_OF_THE_CHIP if checks.is_traced(a) else Marks() for a in program.consts]
        marked(follow, program, [Marks()] * len(program.in_avals), consts)
    walk = Walk(lambda eqn: id(eqn) in numbered, _next_numbers)
    results, _ = walk.run(program, jax.tree.leaves(arguments), jnp.uint32(0))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _next_numbers(turn: Array, eqn: JaxprEqn, operands: list[Array]) -> tuple[list[Array], Array]:
    return [turn + prng.counters(operands[0].shape)], turn + operands[0].size


def _cannot_be_numbered(eqn: JaxprEqn) -> bool:
    """Return whether the reads here are repeated for a gradient, or are those of replicas."""
    is_repeat = eqn.primitive is primitives.remat_p and eqn.params["differentiated"]
    is_apart = is_repeat or eqn.primitive.name == "shard_map"
    return is_apart and contains(eqn, lambda inner: inner.primitive is label_p)

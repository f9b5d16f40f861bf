"""Giving a chip the same read noise at every point of a sweep.

A read's noise follows a fingerprint of its inputs, and the inputs of later layers change with the
hardware. Here such reads are told apart by their turn instead.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.fingerprints import LABEL
from jaxanalog._src.base.jax import jaxprs
from jaxanalog._src.base.jax.interpreter import Dependence, Evaluator, Sources, Value
from jaxanalog._src.base.jax.jaxprs import Program


def paired(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Return `function(*arguments)`, whose reads are numbered if their inputs depend on the chip.

    The chip is taken to be the traced arrays that the function closes over.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program, finder = Program.of(jaxpr), _LabelFinder()
    if not any(map(_cannot_be_numbered, jaxprs.all_equations(program.eqns))):
        finder.run(program, [Sources()] * len(program.invars))
    results = _Numberer(finder.labels).run(program, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _cannot_be_numbered(eqn: JaxprEqn) -> bool:
    """Return whether an equation holds reads of replicas, or reads repeated for a gradient."""
    nested = jaxprs.nested(eqn)
    is_repeat = isinstance(nested, jaxprs.Remat) and eqn.params["differentiated"]
    is_apart = is_repeat or isinstance(nested, jaxprs.ShardMap)
    return is_apart and any(map(LABEL.made, jaxprs.equations_within(eqn)))


class _LabelFinder(Dependence):
    """Finds the reads' labels that depend on the chip. `labels` has their equations' `id`s."""

    def __init__(self) -> None:
        super().__init__({LABEL.name: self._label})
        self.labels: set[int] = set()

    def constant(self, array: Array) -> Sources:
        return Sources(["chip"] if checks.is_traced(array) else [])

    def _label(self, eqn: JaxprEqn, operands: list[Sources]) -> None:
        if operands[0]:
            self.labels.add(id(eqn))


class _Numberer(Evaluator[Array]):
    """Replaces some labels by running numbers. The state is the next number."""

    def __init__(self, labels: set[int]) -> None:
        super().__init__({LABEL.name: self._label}, jnp.uint32(0))
        self._labels = labels

    def has_rule(self, eqn: JaxprEqn) -> bool:
        return id(eqn) in self._labels

    def _label(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        label = jaxprs.type_of(eqn.outvars[0])  # It has an axis for each vmap.
        numbers = self.state + prng.counters(label.shape)
        self.state += label.size
        return [numbers]

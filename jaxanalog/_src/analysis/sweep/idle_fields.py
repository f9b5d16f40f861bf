"""Refusing a swept field on which the metric does not depend."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxanalog._src.analysis.sweep.grid import Grid, Point
from jaxanalog._src.base.arrays import PyTree, is_key
from jaxanalog._src.base.jax import jaxprs, processes
from jaxanalog._src.base.jax.interpreter import Dependence, Sources


class Program(NamedTuple):
    """One compiled program of a sweep, which evaluates the points that differ in batched fields.

    Attributes:
        model: The model with the program's static settings.
        traced: The traced function of the model and a chunk of jobs. Its last arguments are the
            values of the batched fields, in the order of their names.
    """

    model: PyTree
    traced: jax.stages.Traced


def refuse_idle(grid: Grid, program_at: Callable[[int], Program]) -> None:
    """Refuse a field that changes nothing. `program_at(i)` is the grid's program number `i`."""
    points = [point for point, _ in grid.programs()]
    for name in grid.axes:
        if name in grid.batched:
            is_idle = not any(name in _used(grid, program_at(i)) for i in range(len(points)))
        else:
            pairs = _differing_in(name, points)
            is_idle = bool(pairs) and all(_is_same(*map(program_at, pair)) for pair in pairs)
        if is_idle:
            needs = ", which takes no gradient" if "backward" in name.split(".") else ""
            raise ValueError(
                f"{name} is swept, but has no effect on the metric{needs}; leave it out of over, or"
                " measure what it acts on"
            )


def _used(grid: Grid, program: Program) -> Sources:
    """Return the batched fields that reach the results."""
    jaxpr = jaxprs.Program.of(program.traced.jaxpr)
    fields = [Sources([name]) for name in sorted(grid.batched)]
    inputs = [Sources()] * (len(jaxpr.invars) - len(fields)) + fields
    return Sources().union(*Dependence().run(jaxpr, inputs))


def _differing_in(name: str, points: list[Point]) -> list[tuple[int, int]]:
    """Return the pairs of points that differ in this field alone."""
    return [
        (i, j)
        for (i, first), (j, second) in itertools.combinations(enumerate(points), 2)
        if [field for field in first if first[field] != second[field]] == [name]
    ]


def _is_same(first: Program, second: Program) -> bool:
    """Return whether two programs have equal arrays, and equal code once dead code is dropped."""
    if first.traced.lower().as_text() != second.traced.lower().as_text():
        return False
    arrays = ([a for a in jax.tree.leaves(one.model) if not is_key(a)] for one in (first, second))
    pairs = itertools.zip_longest(*(map(processes.local, leaves) for leaves in arrays))
    return all(np.array_equal(a, b) for a, b in pairs)

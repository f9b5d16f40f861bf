"""Refusing a swept field on which the metric does not depend."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxanalog._src.analysis.sweep.grid import Grid, Point
from jaxanalog._src.base.arrays import is_key
from jaxanalog._src.base.jax import processes
from jaxanalog._src.base.jax.walks import Marks, carried_on, marked


class Program(NamedTuple):
    """What evaluates some points: the model, and the traced function of it and of a chunk of jobs.

    The last arguments of that function are the values of the batched fields, by name.
    """

    model: Any
    traced: Any


def refuse_idle(grid: Grid, program_at: Callable[[int], Program]) -> None:
    """Refuse a field that changes nothing in any of the grid's programs, which have numbers."""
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


def _used(grid: Grid, program: Program) -> Marks:
    """Return the batched fields that reach the results."""
    jaxpr, fields = program.traced.jaxpr, [Marks([name]) for name in sorted(grid.batched)]
    inputs = [Marks()] * (len(jaxpr.in_avals) - len(fields)) + fields
    return Marks().union(*marked(carried_on, jaxpr, inputs))


def _differing_in(name: str, points: list[Point]) -> list[tuple[int, int]]:
    """Return the pairs of points that differ in this field alone."""
    return [
        (i, j)
        for (i, first), (j, second) in itertools.combinations(enumerate(points), 2)
        if [field for field in first if first[field] != second[field]] == [name]
    ]


def _is_same(first: Program, second: Program) -> bool:
    """Return whether both have the same arrays, and the same code once the unused is dropped."""
    if first.traced.lower().as_text() != second.traced.lower().as_text():
        return False
    arrays = ([a for a in jax.tree.leaves(one.model) if not is_key(a)] for one in (first, second))
    pairs = itertools.zip_longest(*(map(processes.local, own) for own in arrays))
    return all(np.array_equal(a, b) for a, b in pairs)

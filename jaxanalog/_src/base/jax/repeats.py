"""Finding the blocks of equations that a traced program repeats, as a deep model's does."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend import core
from jax.extend.core import JaxprEqn, Literal, Var

from jaxanalog._src.base.jax import jaxprs
from jaxanalog._src.base.jax.jaxprs import Atom, Program, type_of
from jaxanalog._src.base.jax.name_scopes import SIMULATION

FEWEST = 4
"""The fewest repeats for which a loop saves enough time in the compiler."""
_LARGE = 50
"""An equation that holds so many others is worth compiling only once."""
_MOST_LARGE = 64
"""The most large equations in one block."""

Place = tuple[int, int]
"""A result within a block: the number of its equation, and its number among that one's results."""


class Run(NamedTuple):
    """Consecutive blocks that do the same. Each may use the results of the block before it.

    Attributes:
        start: The number of the first equation in the program.
        blocks: Each block's equations.
        places: For each operand of a block in turn, where it is made, or None if before the run.
            Equations of the block before have negative numbers.
    """

    start: int
    blocks: list[Sequence[JaxprEqn]]
    places: list[Place | None]

    @property
    def end(self) -> int:
        """The number of the first equation after the run."""
        return self.start + len(self.blocks) * len(self.blocks[0])

    def operands(self) -> Iterator[tuple[Atom, ...]]:
        """Yield each operand, as the blocks have it."""
        return zip(*([a for eqn in b for a in eqn.invars] for b in self.blocks), strict=True)

    def results(self) -> Iterator[tuple[Var, ...]]:
        """Yield each result, as the blocks have it."""
        return zip(*([v for eqn in b for v in eqn.outvars] for b in self.blocks), strict=True)


def identity(atom: Atom) -> Hashable:
    """Return what two operands of one type share if they are the same."""
    return np.asarray(atom.val).tobytes() if isinstance(atom, Literal) else atom


def runs(eqns: Sequence[JaxprEqn]) -> Iterator[Run]:
    """Yield runs with large equations in them. They are in order, and do not overlap."""
    kinds, done = list(map(_Kinds().of_equation, eqns)), 0
    makers = {var: (i, n) for i, eqn in enumerate(eqns) for n, var in enumerate(eqn.outvars)}
    large = [i for i, eqn in enumerate(eqns) if _is_large(eqn)]

    def places(start: int, first: int, length: int) -> list[Place | None]:
        atoms = (atom for eqn in eqns[first : first + length] for atom in eqn.invars)
        made = (makers.get(atom) if isinstance(atom, Var) else None for atom in atoms)
        return [(m[0] - first, m[1]) if m and m[0] >= start else None for m in made]

    def run_from(start: int, length: int) -> Run | None:
        firsts = range(start, len(eqns), length)
        alike = itertools.takewhile(
            lambda i: kinds[i : i + length] == kinds[start : start + length], firsts
        )
        if len(found := list(alike)) < FEWEST:
            return None
        links = places(start, start + length, length)
        if places(start, start, length) != [p if p and p[0] >= 0 else None for p in links]:
            return None
        later = itertools.takewhile(lambda i: places(start, i, length) == links, found[1:])
        blocks = [eqns[i : i + length] for i in (start, *later)]
        return Run(start, blocks, links) if len(blocks) >= FEWEST else None

    for number, anchor in enumerate(large):
        for twin in large[number + 1 : number + 1 + _MOST_LARGE]:
            if anchor < done or kinds[twin] != kinds[anchor]:
                continue
            start, length = anchor, twin - anchor
            while start > max(done, anchor - length + 1):
                if kinds[start - 1] != kinds[start - 1 + length]:
                    break
                start -= 1
            if run := run_from(start, length) or run_from(anchor, length):
                yield run
                done = run.end


def _is_large(eqn: JaxprEqn) -> bool:
    return any(True for _ in itertools.islice(jaxprs.equations_within(eqn), _LARGE, None))


class _Kinds:
    """Numbers that are equal for equations that compute the same, whatever their derivatives."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._programs: dict[int, int] = {}

    def _number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def of_equation(self, eqn: JaxprEqn) -> int:
        """Return the kind of an equation."""
        params = eqn.params
        if isinstance(jaxprs.nested(eqn), jaxprs.CustomDerivative):
            params = {"call_jaxpr": params["call_jaxpr"]}
        settings = tuple((name, self._of_setting(value)) for name, value in sorted(params.items()))
        types = tuple(map(type_of, eqn.invars)), tuple(map(type_of, eqn.outvars))
        is_simulation = SIMULATION in str(eqn.source_info.name_stack)
        return self._number((eqn.primitive, settings, types, eqn.ctx, is_simulation))

    def _of_setting(self, value: object) -> Hashable:
        if type(value) is tuple:
            return tuple(map(self._of_setting, value))
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return type(value), value
        if id(value) not in self._programs:
            self._programs[id(value)] = self._of_program(Program.of(value))
        return self._programs[id(value)]

    def _of_program(self, program: Program) -> int:
        given = [*program.constants, *program.invars]
        made = (var for eqn in program.eqns for var in eqn.outvars)
        names = {var: number for number, var in enumerate([*given, *made])}

        def named(atoms: Sequence[Atom]) -> Hashable:
            return tuple(names[a] if isinstance(a, Var) else (identity(a), a.aval) for a in atoms)

        body = tuple((self.of_equation(eqn), named(eqn.invars)) for eqn in program.eqns)
        constants = tuple(map(id, program.constants.values()))
        return self._number((constants, tuple(map(type_of, given)), body, named(program.outvars)))

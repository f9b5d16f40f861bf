"""Running the repeated blocks of a deep model as a scan, so that they are compiled once.

A loss's program is searched for equations that repeat, with analog products among them. The scan
has the same results. It stores what XLA might have fused away, so only small blocks are rolled up.
"""

import collections
import enum
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree, is_float
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.jax.interpreter import Evaluator, Value, as_arrays
from jaxanalog._src.base.jax.jaxprs import Atom, Program, bind, equations_within, type_of
from jaxanalog._src.traces.recomputation import interpreted, is_read

_FEWEST = 4
"""The fewest repeats for which a scan saves enough time in the compiler."""
_MOST_READS = 16
"""The most analog products in one block."""
_MOST_BYTES = 2**22
"""The most that one block's parameters may take, and its intermediate arrays too."""
_MOST_TRIES = 1000
"""The most starts of a run that are tried in a program, which bounds the time of the search."""


def rolled(fun: Callable[[PyTree], PyTree], floats: Sequence[Array]) -> Callable[[PyTree], PyTree]:
    """Return a function with the results of `fun`, which takes arrays like `floats`."""
    kernels = collections.Counter(a.shape for a in floats if jnp.ndim(a) > 1)
    if max(kernels.values(), default=0) < _FEWEST or not meshes.mesh_of(floats).empty:
        return fun
    is_compiled = checks.is_traced(lax.iota(jnp.int32, 1))
    return interpreted(fun, _run) if is_compiled else fun


class _Origin(enum.IntEnum):
    """What a value depends on. It has the highest origin of its sources."""

    CONSTANTS = 0
    PARAMETERS = 1
    READS = 2


class _Run(NamedTuple):
    """Blocks of equal equations that follow each other, and how values get in and out.

    Attributes:
        start: The number of the first equation.
        blocks: Each block's equations.
        sources: For each operand of the first block, what a step of the scan uses in its place.
        carried: Each value that the scan carries: its first value, and its next in the first block.
        stacked: For each value that the scan steps through, the blocks' own.
        kept: For each result that is used after the run, the blocks' own.
    """

    start: int
    blocks: list[Sequence[JaxprEqn]]
    sources: list[list[Atom | tuple[str, int]]]
    carried: list[tuple[Atom, Var]]
    stacked: list[tuple[Atom, ...]]
    kept: list[tuple[Var, ...]]

    @property
    def end(self) -> int:
        return self.start + len(self.blocks) * len(self.blocks[0])


def _run(program: Program, inputs: list[Value]) -> list[Value]:
    """Return a program's results, with a scan for each run."""
    evaluator, done = Evaluator({}, None), 0
    values = evaluator.first_values(program, inputs)
    for run in _Finder(program).runs():
        evaluator.advance(values, program.eqns[done : run.start])
        _scan(evaluator, run, values)
        done = run.end
    evaluator.advance(values, program.eqns[done:])
    return evaluator.read(values, program.outvars)


def _scan(evaluator: Evaluator[None], run: _Run, values: dict[Var, Value]) -> None:
    """Add those of a run's results to `values` that are used later."""

    def step(carry: list[Value], own: list[Value]) -> tuple[list[Value], list[Value]]:
        given, inner = {"carried": carry, "stacked": own}, dict(values)
        for eqn, sources in zip(run.blocks[0], run.sources, strict=True):
            operands = [
                given[s[0]][s[1]] if isinstance(s, tuple) else evaluator.read(inner, [s])[0]
                for s in sources
            ]
            inner.update(zip(eqn.outvars, evaluator.equation(eqn, operands), strict=True))
        return [inner[var] for _, var in run.carried], [inner[first] for first, *_ in run.kept]

    first = evaluator.read(values, [atom for atom, _ in run.carried])
    stacks = [jnp.stack(as_arrays(evaluator.read(values, atoms))) for atoms in run.stacked]
    _, results = lax.scan(step, first, stacks, len(run.blocks))  # type: ignore[arg-type]
    for variables, stack in zip(run.kept, as_arrays(results), strict=True):
        values.update(zip(variables, jnp.unstack(stack), strict=True))


def _bytes(atoms: Iterable[Atom]) -> int:
    return sum(type_of(a).size * type_of(a).dtype.itemsize for a in atoms)


def _identity(atom: Atom) -> Hashable:
    return np.asarray(atom.val).tobytes() if isinstance(atom, Literal) else atom


def _kind(eqn: JaxprEqn) -> Hashable:
    """Return what two equations share if they do the same. Functions compare by identity."""
    types = tuple(map(type_of, eqn.invars))
    if eqn.effects:
        return object()
    if eqn.primitive is not primitives.custom_jvp_call_p:
        return eqn.primitive, tuple(eqn.params.items()), types
    # Each call of such a function, `relu` say, has programs of its own. So their texts compare.
    body = Program.of(eqn.params["call_jaxpr"])
    if eqn.params["symbolic_zeros"] or body.constants or not all(map(is_float, types)):
        return object()
    derivative = jax.make_jaxpr(lambda *a: jax.jvp(lambda *a: bind(eqn, a), a, a))(*types)
    return object() if derivative.consts else (tuple(map(_kind, body.eqns)), str(derivative))


class _Finder:
    """The search for a program's runs."""

    def __init__(self, program: Program) -> None:
        self._eqns, self._parameters = program.eqns, set(program.invars)
        self._reads = [
            i
            for i, eqn in enumerate(self._eqns)
            if any(map(is_read, [eqn, *equations_within(eqn)]))
        ]
        self._tries = itertools.count()
        numbers: dict[Hashable, int] = {}
        self._kinds = [numbers.setdefault(_kind(eqn), len(numbers)) for eqn in self._eqns]
        self._origins: dict[Var, _Origin] = dict.fromkeys(program.invars, _Origin.PARAMETERS)
        self._makers: dict[Var, tuple[int, int]] = {}
        self._last_uses: dict[Var, int] = {}
        reads = set(self._reads)
        for i, eqn in enumerate(self._eqns):
            origin = max(map(self._origin, eqn.invars), default=_Origin.CONSTANTS)
            self._origins |= dict.fromkeys(eqn.outvars, _Origin.READS if i in reads else origin)
            self._makers |= {var: (i, place) for place, var in enumerate(eqn.outvars)}
            self._last_uses |= {a: i for a in eqn.invars if isinstance(a, Var)}
        self._last_uses |= {a: len(self._eqns) for a in program.outvars if isinstance(a, Var)}

    def _origin(self, atom: Atom) -> _Origin:
        is_followed = isinstance(atom, Var) and is_float(type_of(atom)) and atom in self._origins
        return self._origins[atom] if is_followed else _Origin.CONSTANTS  # type: ignore[index]

    def runs(self) -> Iterator[_Run]:
        """Yield runs that do not overlap, in the program's order."""
        done = 0
        for number, read in enumerate(self._reads):
            lengths = (later - read for later in self._reads[number + 1 :][:_MOST_READS])
            found = (self._around(read, length, done) for length in lengths if read >= done)
            if run := next(filter(None, found), None):
                yield run
                done = run.end

    def _around(self, read: int, length: int, earliest: int) -> _Run | None:
        """Return a run of blocks of this length, the first of which holds the equation `read`."""
        kinds, start, end = self._kinds, read, read
        while (
            start > max(earliest, read - length + 1)
            and kinds[start - 1] == kinds[start - 1 + length]
        ):
            start -= 1
        while end + length < len(kinds) and kinds[end] == kinds[end + length]:
            end += 1
        if end - start < (_FEWEST - 1) * length:
            return None
        if _bytes(var for eqn in self._eqns[start:][:length] for var in eqn.outvars) > _MOST_BYTES:
            return None
        for first in range(start, min(read, end - (_FEWEST - 1) * length) + 1):
            if next(self._tries) >= _MOST_TRIES:
                break
            if self._checked(first, length, _FEWEST):
                return self._checked(first, length, (end - first) // length + 1)
        return None

    def _checked(self, start: int, length: int, count: int) -> _Run | None:
        """Return so many blocks as a run, if a scan can stand for them.

        Rows reach a kernel through a scan's stacks, but not through its carries or its results. So
        a parameter must come in as it is, in a stack, and what is made of it must stay inside.
        """
        blocks = [self._eqns[start + i * length :][:length] for i in range(count)]
        run = _Run(start, blocks, [], [], [], [])
        for alike in zip(*blocks, strict=True):
            uses = zip(*(eqn.invars for eqn in alike), strict=True)
            sources = [self._source(run, atoms) for atoms in uses]
            run.sources.append([source for source in sources if source is not None])
            if len(run.sources[-1]) < len(sources):
                return None
            for made in zip(*(eqn.outvars for eqn in alike), strict=True):
                if any(self._last_uses.get(var, 0) >= run.end for var in made):
                    run.kept.append(made)
        crossing = [atom for atoms in (*run.carried, *run.kept) for atom in atoms]
        parameters = [a for atoms in run.stacked for a in atoms if self._origin(a)]
        size = _bytes(atoms[0] for atoms in run.stacked)
        is_safe = _Origin.PARAMETERS not in map(self._origin, crossing)
        is_safe &= len(set(parameters)) == len(parameters)
        return run if is_safe and size <= _MOST_BYTES else None

    def _source(self, run: _Run, atoms: tuple[Atom, ...]) -> Atom | tuple[str, int] | None:
        """Return what a step uses for an operand, given each block's, or None if nothing fits."""
        length = len(run.blocks[0])
        places = []  # Where each was made, counted from its block's start, or None before the run.
        for block, atom in enumerate(atoms):
            i, result = self._makers.get(atom, (-1, 0)) if isinstance(atom, Var) else (-1, 0)
            places.append((i - run.start - block * length, result) if i >= run.start else None)
        if len(set(places[1:])) > 1:
            return None
        if (place := places[1]) is not None:
            if place[0] >= 0:
                return atoms[0] if places[0] == place else None
            link = atoms[0], run.blocks[0][place[0]].outvars[place[1]]
            return None if places[0] else ("carried", _index(run.carried, link))
        if places[0]:
            return None
        origins = set(map(self._origin, atoms))
        if len(set(map(_identity, atoms))) == 1:
            return None if _Origin.PARAMETERS in origins else atoms[0]
        is_own = all(isinstance(a, Var) and a in self._parameters for a in atoms)
        is_stackable = is_own or origins == {_Origin.CONSTANTS}
        return ("stacked", _index(run.stacked, atoms)) if is_stackable else None


def _index(entries: list[PyTree], entry: tuple[Atom, ...]) -> int:
    """Return the place of some atoms in a list, to which they are added if they are new."""
    for i, other in enumerate(entries):
        if all(a is b for a, b in zip(entry, other, strict=True)):
            return i
    entries.append(entry)
    return len(entries) - 1

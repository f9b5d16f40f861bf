"""Running a program's repeated blocks as a scan, so that XLA compiles one block and not each.

This is for a program whose gradient has been taken already. Rolled up before that, a model would
get errors of zero in layers that are owed none, and an analog backward pass makes noise of those.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.extend.core import Var

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import jaxprs, repeats
from jaxanalog._src.base.jax.interpreter import Evaluator, Value
from jaxanalog._src.base.jax.jaxprs import Atom, Program, type_of
from jaxanalog._src.base.jax.repeats import Run

T = TypeVar("T")

_MOST_BYTES = 2**22
"""The most that one block may take from stacks and leave in them. Those arrays are copied."""
_PLAIN = Evaluator({}, None)
"""Without rules, it binds each equation as it is."""


def rolled(function: Callable[[], T]) -> T:
    """Return `function()`, with a scan for each run of small blocks. It is traced once."""
    flattened: list[PyTree] = []

    def traced() -> list[Array]:
        flattened.extend(jax.tree.flatten(function()))
        return list(filter(checks.is_traced, flattened[0]))

    closed = jax.make_jaxpr(traced)()
    program = jaxprs.without_dead_code(closed)
    found = () if closed.effects else repeats.runs(program.eqns)
    uses = [*(eqn.invars for eqn in program.eqns), program.outvars]
    last_uses = {a: i for i, atoms in enumerate(uses) for a in atoms if isinstance(a, Var)}
    loops = [loop for run in found if (loop := _Loop(run, last_uses)).is_small]
    arrays = iter(_with_loops(program, loops) if loops else core.jaxpr_as_fun(closed)())
    leaves, structure = flattened
    return cast(T, structure.unflatten(next(arrays) if checks.is_traced(a) else a for a in leaves))


class _Values(dict[Var, Value]):
    """The values of a program's variables. Some are also known as entries of stacks."""

    def __init__(self, values: Iterable[tuple[Var, Value]]) -> None:
        super().__init__(values)
        self._entries: dict[Hashable, tuple[Array, int]] = {}

    def of(self, atom: Atom) -> Array:
        """Return the value of a variable or a literal."""
        return cast(Array, _PLAIN.read(self, [atom])[0])

    def unstack(self, variables: Sequence[Var], stack: Array) -> None:
        """Give each variable its entry of a stack."""
        self.update(zip(variables, jnp.unstack(stack), strict=True))
        self._entries |= {var: (stack, i) for i, var in enumerate(variables)}

    def stack(self, atoms: Sequence[Atom]) -> tuple[Array, np.ndarray]:
        """Return a stack that holds these values, a new one if need be, and their indices in it."""
        known = [self._entries.get(repeats.identity(atom)) for atom in atoms]
        if (first := known[0]) and all(entry and entry[0] is first[0] for entry in known):
            return first[0], np.array([entry[1] for entry in known if entry], np.uint32)
        stack = jnp.stack([self.of(atom) for atom in atoms], dtype=type_of(atoms[0]).dtype)
        self._entries |= {a: (stack, i) for i, a in enumerate(atoms) if isinstance(a, Var)}
        return stack, np.arange(len(atoms), dtype=np.uint32)


class _Loop:
    """A run as a scan: what it carries from block to block, steps through, and keeps for later."""

    def __init__(self, run: Run, last_uses: dict[Var, int]) -> None:
        self.run = run
        self._carried: dict[Hashable, tuple[Atom, Var]] = {}
        self._stacked: dict[Hashable, tuple[Atom, ...]] = {}
        self._names: list[Hashable] = []
        for place, atoms in zip(run.places, run.operands(), strict=True):
            name = type_of(atoms[0]), tuple(map(repeats.identity, atoms))
            if place and place[0] < 0:
                self._carried[name] = atoms[0], run.blocks[0][place[0]].outvars[place[1]]
            elif not place and len(set(name[1])) > 1:
                self._stacked[name] = atoms
            self._names.append(name)
        self._kept = [
            made for made in run.results() if any(last_uses.get(var, 0) >= run.end for var in made)
        ]

    @property
    def is_small(self) -> bool:
        """Whether the stacks are small, and hold only numbers in the JAX device's memory."""
        types = [type_of(atoms[0]) for atoms in (*self._stacked.values(), *self._kept)]
        return all(
            isinstance(a, jax.core.ShapedArray)
            and isinstance(a.size, int)
            and a.dtype != jax.dtypes.float0
            and a.memory_space == jax.memory.Space.Device
            for a in types
        ) and (sum(a.size * a.dtype.itemsize for a in types) <= _MOST_BYTES)

    def advance(self, values: _Values) -> None:
        """Add those of the run's results to `values` that are used after it."""
        stacks = [values.stack(atoms) for atoms in self._stacked.values()]

        def block(carry: list[Array], indices: PyTree) -> tuple[list[Array], list[Array]]:
            own = [
                lax.dynamic_index_in_dim(stack, index, keepdims=False)
                for (stack, _), index in zip(stacks, indices, strict=True)
            ]
            given = dict(zip([*self._carried, *self._stacked], carry + own, strict=True))
            inner, names = _Values(values.items()), iter(self._names)
            for eqn in self.run.blocks[0]:
                pairs = zip(eqn.invars, names, strict=False)
                operands = [given[name] if name in given else inner.of(a) for a, name in pairs]
                inner.update(zip(eqn.outvars, jaxprs.bind(eqn, operands), strict=True))
            carry = [inner.of(var) for _, var in self._carried.values()]
            return carry, [inner.of(first) for first, *_ in self._kept]

        first = [values.of(atom) for atom, _ in self._carried.values()]
        _, kept = lax.scan(block, first, [indices for _, indices in stacks], len(self.run.blocks))
        for variables, stack in zip(self._kept, kept, strict=True):
            values.unstack(variables, stack)


def _results(program: Program, loops: Sequence[_Loop], *constants: Array) -> list[Array]:
    values, done = _Values(zip(program.constants, constants, strict=True)), 0
    for loop in loops:
        _PLAIN.advance(values, program.eqns[done : loop.run.start])
        loop.advance(values)
        done = loop.run.end
    _PLAIN.advance(values, program.eqns[done:])
    return [jnp.asarray(values.of(atom)) for atom in program.outvars]


def _with_loops(program: Program, loops: Sequence[_Loop]) -> list[Array]:
    """Return a program's results. A further derivative is that of the program without the loops."""
    results = jax.custom_jvp(functools.partial(_results, program, loops))

    def unrolled(primals: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def of_moving(*arrays: Array) -> list[Array]:
            given = dict(enumerate(primals)) | dict(zip(moving, arrays, strict=True))
            return _results(program, (), *given.values())

        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])

    results.defjvp(unrolled, symbolic_zeros=True)
    return results(*program.constants.values())

"""Counting a model's reads and operations in its traced program, without running it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import taps
from jaxanalog._src.base.jax.interpreter import Interpreter
from jaxanalog._src.base.jax.jaxprs import Cond, Nested, Program, Scan, type_of
from jaxanalog._src.base.jax.name_scopes import SIMULATION
from jaxanalog._src.read.attention import Arrays


class Site(NamedTuple):
    """A place in a program where a layer is called.

    Attributes:
        path: The layer's path.
        times: How often the call runs, over all steps, lanes and stacked layers.
        rows: The input vectors of one call.
    """

    path: str
    times: int
    rows: int


class Counts(NamedTuple):
    """What a traced call does.

    Attributes:
        operations: The multiply-adds of all products and convolutions.
        sites: The calls that `mark` recorded.
        arrays: The gain cells of each attention, once for each time that it runs.
    """

    operations: int
    sites: list[Site]
    arrays: list[Arrays]


def mark(path: str, rows: int, x: Array, anchor: Array) -> Array:
    """Return `x`, and record a site. `anchor` is a scalar that is mapped wherever the layer is."""
    x = jnp.asarray(x)
    return x * taps.tap(Site(path, 1, rows), anchor, x).astype(x.dtype)


def is_array(leaf: object) -> bool:
    """Return whether a leaf is an array, or a `jax.ShapeDtypeStruct` in its place."""
    return isinstance(leaf, Array | np.ndarray | jax.ShapeDtypeStruct)


def program_of(function: Callable[..., object], *arguments: PyTree) -> Program:
    """Trace a call. The program's inputs are the arrays; other leaves keep their values."""
    leaves, structure = jax.tree.flatten(arguments)

    def of_arrays(arrays: list[Array]) -> None:
        supply = iter(arrays)
        function(
            *jax.tree.unflatten(structure, [next(supply) if is_array(a) else a for a in leaves])
        )

    return Program.of(jax.make_jaxpr(of_arrays)(list(filter(is_array, leaves))))


def count(function: Callable[..., object], *arguments: PyTree) -> Counts:
    """Count a call. A cond counts as its costliest branch, and a while loop as one trip."""
    return _Counter().counted(program_of(function, *arguments))


def digital_multiply_adds(eqn: JaxprEqn) -> int:
    """Return the multiply-adds of an equation, less those that simulate the tiles."""
    counter = _Counter(skipped_scope=SIMULATION)
    counter.equation(eqn, [None] * len(eqn.invars))
    return counter.operations


class _Counter(Interpreter[None]):
    """An interpreter with no values, which adds up the equations outside a name scope."""

    def __init__(self, skipped_scope: str | None = None) -> None:
        products = {"dot_general": self._product, "conv_general_dilated": self._convolution}
        super().__init__({**products, taps.TAP.name: self._site})
        self._skipped_scope = skipped_scope
        self.operations = 0
        self.sites: list[Site] = []
        self.arrays: list[Arrays] = []

    def counted(self, program: Program) -> Counts:
        """Return the counts of one run of a program, without adding them to this counter's."""
        counter = _Counter(self._skipped_scope)
        counter.run(program, [None] * len(program.invars))
        return Counts(counter.operations, counter.sites, counter.arrays)

    def _add(self, counts: Counts, times: int = 1) -> None:
        self.operations += times * counts.operations
        self.sites += [site._replace(times=times * site.times) for site in counts.sites]
        self.arrays += counts.arrays * times

    def _product(self, eqn: JaxprEqn, operands: list[None]) -> None:
        shape, summed = type_of(eqn.invars[0]).shape, eqn.params["dimension_numbers"][0][0]
        self.operations += type_of(eqn.outvars[0]).size * math.prod(shape[i] for i in summed)

    def _convolution(self, eqn: JaxprEqn, operands: list[None]) -> None:
        kernel = type_of(eqn.invars[1])
        features = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        self.operations += type_of(eqn.outvars[0]).size * kernel.size // max(features, 1)

    def _site(self, eqn: JaxprEqn, operands: list[None]) -> None:
        if isinstance(site := eqn.params["name"], Site):
            self.sites.append(site._replace(times=type_of(eqn.outvars[0]).size))
        elif isinstance(site, Arrays):
            self.arrays.append(site)

    def equation(self, eqn: JaxprEqn, operands: list[None]) -> Sequence[None]:
        if self._skipped_scope and self._skipped_scope in str(eqn.source_info.name_stack):
            return self.default(eqn, operands)
        return super().equation(eqn, operands)

    def constant(self, array: Array) -> None:
        return None

    def default(self, eqn: JaxprEqn, operands: list[None]) -> Sequence[None]:
        return [None] * len(eqn.outvars)

    def cond(self, cond: Cond, operands: list[None]) -> Sequence[None]:
        self._add(max(map(self.counted, cond.branches), key=lambda counts: counts.operations))
        return self.default(cond.eqn, operands)

    def scan(self, scan: Scan, operands: list[None]) -> Sequence[None]:
        self._add(self.counted(scan.body), scan.eqn.params["length"])
        return self.default(scan.eqn, operands)

    def unknown(self, nested: Nested, operands: list[None]) -> Sequence[None]:
        """Count each program once, as for a while loop."""
        for program in nested.programs:
            self._add(self.counted(program))
        return self.default(nested.eqn, operands)

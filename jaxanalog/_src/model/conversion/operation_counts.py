"""Counting a model's reads and operations in its traced program, without running it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params, primitives
from jax.interpreters import mlir

from jaxanalog._src.base.jax.jaxprs import batch_at_front
from jaxanalog._src.read.cost_events import SIMULATION

_mark_p = Primitive("analog_mark")


class Site(NamedTuple):
    """A place where a layer is called: how often it runs, over all stacked layers, and its rows."""

    path: str
    times: int
    rows: int


class Counts(NamedTuple):
    """The multiply-adds of all products and convolutions, and the marked sites."""

    operations: int
    sites: list[Site]


def mark(path: str, rows: int, x: Array, anchor: Array) -> Array:
    """Return `x`, and record a site. `anchor` is a number that is mapped as the layer is."""
    x, anchor = jax.numpy.asarray(x), lax.stop_gradient(anchor)
    one = _mark_p.bind(lax.stop_gradient(x), anchor, path=path, rows=rows)
    return x * one.astype(x.dtype)


def _ones(x: Array, anchor: Array, **params: Any) -> Array:
    return jax.numpy.ones_like(anchor)


_mark_p.def_impl(_ones)
_mark_p.def_abstract_eval(lambda x, anchor, **params: anchor)
mlir.register_lowering(_mark_p, mlir.lower_fun(_ones, multiple_results=False))
batch_at_front(_mark_p)


def program_of(function: Callable[..., Any], *arguments: Any) -> Any:
    """Trace a call. Arrays and `jax.ShapeDtypeStruct`s are abstract; the rest stays as it is."""
    leaves, structure = jax.tree.flatten(arguments)

    def of_arrays(arrays: list[Any]) -> None:
        supply = iter(arrays)
        function(
            *jax.tree.unflatten(structure, [next(supply) if is_array(a) else a for a in leaves])
        )

    return jax.make_jaxpr(of_arrays)(list(filter(is_array, leaves)))


def count(function: Callable[..., Any], *arguments: Any) -> Counts:
    """Count a call. A branch counts as its costliest option, and a `while_loop` as one trip."""
    return _counted(program_of(function, *arguments))


def is_array(leaf: Any) -> bool:
    """Return whether a leaf is an array, or stands for one."""
    return isinstance(leaf, Array | np.ndarray | jax.ShapeDtypeStruct)


def digital_products(eqn: JaxprEqn) -> int:
    """Return the multiply-adds of an equation, less those that simulate the tiles."""
    return _of_equation(eqn, SIMULATION).operations


def _counted(jaxpr: Any, skipped: str | None = None) -> Counts:
    return _total([_of_equation(eqn, skipped) for eqn in jaxpr.eqns])


def _total(parts: list[Counts], times: int = 1) -> Counts:
    sites = [site._replace(times=site.times * times) for part in parts for site in part.sites]
    return Counts(times * sum(part.operations for part in parts), sites)


def _of_equation(eqn: JaxprEqn, skipped: str | None) -> Counts:
    if skipped and skipped in str(eqn.source_info.name_stack):
        return Counts(0, [])
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive is _mark_p:
        return Counts(0, [Site(eqn.params["path"], avals[-1].size, eqn.params["rows"])])
    if eqn.primitive is lax.dot_general_p:
        summed = eqn.params["dimension_numbers"][0][0]
        return Counts(avals[-1].size * math.prod(avals[0].shape[i] for i in summed), [])
    if eqn.primitive is lax.conv_general_dilated_p:
        outputs = avals[1].shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return Counts(avals[-1].size * avals[1].size // max(outputs, 1), [])
    parts = [_counted(inner, skipped) for inner in jaxprs_in_params(eqn.params)]
    if eqn.primitive is primitives.cond_p:
        return max(parts, key=lambda part: part.operations)
    return _total(parts, eqn.params["length"] if eqn.primitive is primitives.scan_p else 1)

"""A compiled step that is bound to its model, and so spends next to no time in Python."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import PyTreeDef

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import compiler_options, staging
from jaxanalog._src.frontends.nnx.nnx_grad import is_stateful

R = TypeVar("R")
_Values = dict[int, PyTree]
"""Some variables' values, by the variables' numbers."""


def jit_step(fun: Callable[..., R], *objects: PyTree, donate: bool = False) -> Callable[..., R]:
    """Return `fun` compiled, with `objects` as its first arguments. It updates them in place.

    `nnx.jit` takes the objects apart at each call, which can take longer than a small step. This
    does so only after they have changed, as by `eval()`. On a CPU it also lets XLA use its widest
    vector instructions. Call the step outside any JAX transformation.

    Args:
        fun: A function of the objects, and then of arrays. It may change the values of the objects'
            variables, and nothing else about them.
        *objects: NNX objects, such as a model and its optimizer.
        donate: Write the new values over the old arrays, which saves time and memory. Whatever
            else holds those arrays loses them, as an `nnx.clone` does.

    >>> import jax.numpy as jnp, jaxanalog as ja
    >>> def count(counter, n):
    ...     counter[...] += n
    >>> counter = nnx.Variable(jnp.int32(0))
    >>> ja.nnx.jit_step(count, counter)(2)
    >>> int(counter[...])
    2
    """
    checks.instance("fun", fun, kind=Callable, example="a function")
    for i, node in enumerate(objects or [None]):
        example = "an NNX object, such as a model; give arrays to the step itself"
        checks.instance(f"objects[{i}]", node, kind=(nnx.Pytree, nnx.Variable), example=example)
    return _BoundStep(fun, objects, checks.flag("donate", donate))


class _Form(NamedTuple):
    """All that a program fixes about some objects: everything but their values and arrays."""

    graph: PyTree
    variables: PyTreeDef


def _split(objects: PyTree) -> tuple[_Form, list[PyTree], PyTree]:
    """Return the objects' form, their variables, and their other arrays."""
    parts: tuple[PyTree, ...] = nnx.split(objects, nnx.Variable, ...)
    graph, state, arrays = parts
    variables = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    values = {id(variable.get_raw_value()) for variable in variables}  # A value may be a tree.
    structure = jax.tree.structure(state, is_leaf=lambda node: id(node) in values)
    return _Form(graph, structure), variables, arrays


class _BoundStep(Generic[R]):
    """A function with its objects, and what they held when they were last taken apart."""

    def __init__(self, fun: Callable[..., R], objects: PyTree, donate: bool) -> None:
        self._fun, self._objects, self._donate = fun, objects, donate
        self._programs: list[_Program[R]] = []  # A form need not be hashable.
        self._take_apart()

    def _take_apart(self) -> None:
        form, self._variables, arrays = _split(self._objects)
        if all(program.form != form for program in self._programs):
            self._programs.append(_Program(self._fun, form, self._donate))
        self._program = next(program for program in self._programs if program.form == form)
        self._arrays = arrays or None
        self._views = [view for _, node in nnx.iter_graph(self._objects) for view in _views(node)]
        # An optimizer's many variables only copy the metadata of the parameters.
        self._described = [v for v in self._variables if not isinstance(v, nnx.OptState)]
        self._seen = self._contents()

    def _contents(self) -> list[object]:
        metadata = [variable.get_metadata().values() for variable in self._described]
        return list(itertools.chain(*self._views, *metadata))

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> R:
        if staging.is_transformed():
            raise TypeError("a jit_step was called inside a JAX transformation; use nnx.jit there")
        if not _are_same(self._contents(), self._seen):
            self._take_apart()
        values = {i: variable.get_raw_value() for i, variable in enumerate(self._variables)}
        changed, result = self._program(values, self._arrays, args, kwargs)
        for i, value in changed.items():
            self._variables[i].set_raw_value(value)
        return result


def _views(node: PyTree) -> list[Collection[object]]:
    """Return live views of what a module or a container holds."""
    if isinstance(node, dict):
        return [node.keys(), node.values()]
    if isinstance(node, nnx.Pytree) or dataclasses.is_dataclass(node):
        return [getattr(node, "__dict__", {}).values()]
    return [node] if isinstance(node, list) else []


class _Program(Generic[R]):
    """A function compiled for one form of its objects. It returns only what it changes."""

    def __init__(self, fun: Callable[..., R], form: _Form, donate: bool) -> None:
        self.form = form
        self._donated: list[int] | None = None if donate else []
        self._pure = pure = jax.jit(functools.partial(_pure, fun, form))

        @jax.jit(donate_argnums=0, compiler_options=compiler_options.for_step())
        def step(donated: _Values, others: _Values, *rest: PyTree) -> tuple[_Values, R]:
            changed, result = pure(donated | others, *rest)
            return donated | changed, result

        self._step: Callable[..., tuple[_Values, R]] = step

    def __call__(self, values: _Values, *rest: PyTree) -> tuple[_Values, R]:
        if self._donated is None:
            self._donated = list(self._pure.eval_shape(values, *rest)[0])
        donated = {i: values.pop(i) for i in self._donated}
        ids = set(map(id, donated.values()))
        if len(ids) < len(donated) or not ids.isdisjoint(map(id, values.values())):
            donated = jax.tree.map(jnp.copy, donated)  # Two variables share an array.
        return self._step(donated, values, *rest)


def _pure(
    fun: Callable[..., R],
    form: _Form,
    values: _Values,
    arrays: PyTree,
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
) -> tuple[_Values, R]:
    """Return the values that change, and the result. `arrays` are those outside any variable."""
    variables = jax.tree.unflatten(form.variables, [values[i] for i in sorted(values)])
    objects = nnx.merge(form.graph, variables, arrays or {})
    given = list(filter(is_stateful, jax.tree.leaves((args, kwargs), is_stateful)))
    old = {i: jax.tree.flatten(value) for i, value in values.items()}
    old_given, old_arrays = jax.tree.flatten(given), jax.tree.leaves(arrays)
    result = fun(*objects, *args, **kwargs)
    if not _is_still(given, *old_given):
        raise TypeError("fun changes an NNX object that the step was called with; bind that too")
    new_form, variables, arrays = _split(objects)
    if new_form != form or not _are_same(jax.tree.leaves(arrays), old_arrays):
        raise ValueError(
            "fun changes more than the values of variables, as by eval(), sow() or a layer's first"
            " override; make that change before the step, or use nnx.jit"
        )
    new = enumerate(variable.get_raw_value() for variable in variables)
    return {i: value for i, value in new if not _is_still(value, *old[i])}, result


def _are_same(some: list[object], others: list[object]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _is_still(tree: PyTree, leaves: list[object], structure: PyTreeDef) -> bool:
    """Return whether a tree has the very leaves, and the structure, that it had."""
    return _are_same(jax.tree.leaves(tree), leaves) and jax.tree.structure(tree) == structure

"""A compiled step that is bound to its model, and so spends next to no time in Python."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

import jax
from flax import nnx
from jax.tree_util import PyTreeDef

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import compiler_options

R = TypeVar("R")
_Values = dict[int, PyTree]
"""Some variables' values, by the variables' numbers."""


def jit_step(fun: Callable[..., R], *objects: PyTree, donate: bool = False) -> Callable[..., R]:
    """Return `functools.partial(nnx.jit(fun), *objects)`, in a form that runs faster.

    `nnx.jit` takes the objects apart at each call, which can take longer than a small step. This
    does so only after they have changed, as by `eval()`. On a CPU it also lets XLA use its widest
    vector instructions. Call the step outside any JAX transformation.

    Args:
        fun: A function of the objects, and then of arrays. It may change the values of the objects'
            variables, and nothing else about them.
        *objects: NNX objects, such as a model and its optimizer.
        donate: Write the new values over the old arrays, which saves time and memory. An
            `nnx.clone` shares those arrays, and so loses them.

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


class _BoundStep(Generic[R]):
    """A function with its objects, and what they held when they were last taken apart."""

    def __init__(self, fun: Callable[..., R], objects: PyTree, donate: bool) -> None:
        self._objects = objects
        self._program_for = functools.cache(functools.partial(_Program, fun, donate))
        self._take_apart()

    def _take_apart(self) -> None:
        graph, variables, arrays = _split(self._objects)
        self._program = self._program_for(graph, jax.tree.structure(variables))
        self._variables, self._arrays = _variables_in(variables), arrays or None
        self._views = [_view(node) for _, node in nnx.iter_graph(self._objects)]
        # An optimizer's many variables only copy the metadata of the parameters.
        self._described = [v for v in self._variables if not isinstance(v, nnx.OptState)]
        self._seen = self._contents()

    def _contents(self) -> list[object]:
        metadata = [variable.get_metadata().values() for variable in self._described]
        return list(itertools.chain(*self._views, *metadata))

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> R:
        if not _are_same(self._contents(), self._seen):
            self._take_apart()
        values = {i: variable.get_raw_value() for i, variable in enumerate(self._variables)}
        changed, result = self._program(values, self._arrays, args, kwargs)
        for i, value in changed.items():
            self._variables[i].set_raw_value(value)
        return result


class _Program(Generic[R]):
    """A function compiled for one structure of its objects. It returns only what it changes."""

    def __init__(
        self, fun: Callable[..., R], donate: bool, graph: PyTree, structure: PyTreeDef
    ) -> None:
        self._donated: list[int] | None = None if donate else []
        self._pure = pure = jax.jit(functools.partial(_pure, fun, graph, structure))

        @jax.jit(donate_argnums=0, compiler_options=compiler_options.for_step())
        def step(donated: _Values, others: _Values, *rest: PyTree) -> tuple[_Values, R]:
            changed, result = pure(donated | others, *rest)
            return donated | changed, result

        self._step: Callable[..., tuple[_Values, R]] = step

    def __call__(self, values: _Values, *rest: PyTree) -> tuple[_Values, R]:
        if self._donated is None:
            self._donated = list(self._pure.eval_shape(values, *rest)[0])
        return self._step({i: values.pop(i) for i in self._donated}, values, *rest)


def _pure(
    fun: Callable[..., R],
    graph: PyTree,
    structure: PyTreeDef,
    values: _Values,
    arrays: PyTree,
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
) -> tuple[_Values, R]:
    """Return the values that change, and the result. `arrays` are those outside any variable."""
    if _variables_in((args, kwargs)):
        raise TypeError("the step got an NNX object, and would lose its changes; bind that too")
    objects = nnx.merge(graph, jax.tree.unflatten(structure, jax.tree.leaves(values)), arrays or {})
    result = fun(*objects, *args, **kwargs)
    new_graph, variables, new_arrays = _split(objects)
    is_alike = new_graph == graph and jax.tree.structure(variables) == structure
    if not (is_alike and _have_same_arrays(arrays, new_arrays)):
        raise ValueError(
            "fun changes more than the values of variables, as by sow() or eval(); make that"
            " change outside the step, or use nnx.jit"
        )
    new = enumerate(variable.get_raw_value() for variable in _variables_in(variables))
    return {i: value for i, value in new if not _have_same_arrays(values[i], value)}, result


def _split(objects: PyTree) -> tuple[PyTree, ...]:
    """Return the objects' graph, their variables, and their other arrays."""
    return nnx.split(objects, nnx.Variable, ...)


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _variables_in(tree: PyTree) -> list[PyTree]:
    return list(filter(_is_variable, jax.tree.leaves(tree, is_leaf=_is_variable)))


def _are_same(some: list[object], others: list[object]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _have_same_arrays(tree: PyTree, other: PyTree) -> bool:
    return _are_same(jax.tree.leaves(tree), jax.tree.leaves(other))


def _view(node: PyTree) -> Collection[object]:
    """Return a live view of what a module or a container holds."""
    held = vars(node) if isinstance(node, nnx.Pytree) else node
    return held.values() if isinstance(held, dict) else held if isinstance(held, list) else ()

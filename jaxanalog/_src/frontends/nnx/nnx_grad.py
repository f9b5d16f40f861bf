"""`nnx.grad` and `nnx.value_and_grad`, with traces for the analog parameters."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

import jax
from flax import nnx

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import replicas
from jaxanalog._src.traces import gradients
from jaxanalog._src.traces.recomputation import Saving

ArgNums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


class _Options(TypedDict):
    """The keywords that are passed on to `ja.value_and_grad`."""

    axis_name: replicas.AxisName
    indirect: gradients.Indirect
    saving: Saving
    traces: bool


def value_and_grad(
    fun: Callable[..., PyTree] | None = None,
    *,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    axis_name: replicas.AxisName = None,
    indirect: gradients.Indirect = "error",
    saving: Saving = Saving(),
    traces: bool = True,
) -> Callable[..., PyTree]:
    """Return `fun` with its gradient, as `nnx.value_and_grad` does, with traces for analog weights.

    Each analog parameter's gradient holds a `Trace`: the rows that an in-memory optimizer writes.

    A module's gradient is a `nnx.State` of its `nnx.Param`s, or of what a `nnx.DiffState`
    selects. Changes that `fun` makes to variables, such as RNG counts and batch statistics,
    reach the arguments. With `axis_name`, each `nnx.BatchStat` that changes becomes its mean
    over the replicas. `ja.value_and_grad` describes the options.

    >>> import jax.numpy as jnp, jaxanalog as ja
    >>> layer = ja.nnx.AnalogLinear(4, 2, rngs=nnx.Rngs(0))
    >>> loss, grads = ja.nnx.value_and_grad(lambda layer: layer(jnp.ones((3, 4))).sum())(layer)
    >>> grads["kernel"].get_value().n_rows
    3
    """
    options = _Options(axis_name=axis_name, indirect=indirect, saving=saving, traces=traces)
    if fun is None:
        return functools.partial(value_and_grad, argnums=argnums, has_aux=has_aux, **options)
    asked = argnums if isinstance(argnums, Sequence) else [argnums]
    wanted = [a if isinstance(a, nnx.DiffState) else nnx.DiffState(a, nnx.Param) for a in asked]

    @functools.wraps(fun)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        chosen = gradients.positions([diff.argnum for diff in wanted], len(args))
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_stateful)
        stateful = list(filter(is_stateful, leaves))

        def pure(*differentiated: PyTree) -> tuple[PyTree, PyTree]:
            copies = nnx.clone(stateful)
            supply = iter(copies)
            call_args, call_kwargs = jax.tree.unflatten(
                structure, [next(supply) if is_stateful(leaf) else leaf for leaf in leaves]
            )
            call_args = list(call_args)
            for i, values in zip(chosen, differentiated, strict=True):
                call_args[i] = jax.tree.map(_load, call_args[i], values, is_leaf=is_stateful)
            with _pooling_statistics(copies, replicas.named(axis_name)):
                value, aux = gradients.split_result(fun(*call_args, **call_kwargs), has_aux)
            return value, (aux, [nnx.state(copy) for copy in copies])

        seen: set[int] = set()
        states = [_select(args[i], d.filter, seen) for i, d in zip(chosen, wanted, strict=True)]
        both = gradients.value_and_grad(pure, range(len(states)), has_aux=True, **options)
        (value, (aux, changed)), grads = both(*states)
        for node, state in zip(stateful, changed, strict=True):
            nnx.update(node, state)
        return (value, aux) if has_aux else value, grads if asked is argnums else grads[0]

    return wrapped


def grad(
    fun: Callable[..., PyTree] | None = None,
    *,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    axis_name: replicas.AxisName = None,
    indirect: gradients.Indirect = "error",
    saving: Saving = Saving(),
    traces: bool = True,
) -> Callable[..., PyTree]:
    """Return the gradient of `fun`, as `nnx.grad` does, with a `Trace` for each analog parameter.

    `ja.nnx.value_and_grad` describes the arguments and the result.

    >>> import jax.numpy as jnp, jaxanalog as ja
    >>> layer = ja.nnx.AnalogLinear(4, 2, rngs=nnx.Rngs(0))
    >>> grads = ja.nnx.grad(lambda layer: layer(jnp.ones((3, 4))).sum())(layer)
    >>> isinstance(grads["kernel"].get_value(), ja.Trace)
    True
    """
    options = _Options(axis_name=axis_name, indirect=indirect, saving=saving, traces=traces)
    if fun is None:
        return functools.partial(grad, argnums=argnums, has_aux=has_aux, **options)
    both = value_and_grad(fun, argnums=argnums, has_aux=has_aux, **options)
    return gradients.drop_value(both, has_aux)


@contextlib.contextmanager
def _pooling_statistics(nodes: list[object], axes: replicas.Axes) -> Iterator[None]:
    """Replace each `nnx.BatchStat` that changes within the context by its mean over replicas."""
    found = [v for _, v in nnx.iter_graph(nodes) if isinstance(v, nnx.BatchStat)] if axes else []
    before = [variable.get_raw_value() for variable in found]
    yield
    for variable, old in zip(found, before, strict=True):
        if variable.get_raw_value() is not old:
            variable.set_value(replicas.mean(variable.get_value(), axes))


def is_stateful(node: object) -> bool:
    """Return whether a node is an NNX object or variable, which a function may change."""
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _select(argument: PyTree, wrt: nnx.filterlib.Filter, seen: set[int]) -> PyTree:
    """Replace each module by its state to differentiate. A shared variable goes to the first."""

    def is_new(path: object, variable: object) -> bool:
        return id(variable) not in seen

    def select(node: PyTree) -> PyTree:
        if not isinstance(node, nnx.Pytree):
            return node
        state = nnx.state(node, nnx.All(wrt, is_new))
        seen.update(id(variable) for _, variable in nnx.to_flat_state(state))
        return state

    return jax.tree.map(select, argument, is_leaf=is_stateful)


def _load(node: PyTree, value: PyTree) -> PyTree:
    """Return a module or variable after updating it from `value`; for another leaf, `value`."""
    if not is_stateful(node):
        return value
    nnx.update(node, value)
    return node

"""`nnx.grad` and `nnx.value_and_grad`, with traces for the analog parameters."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from jaxanalog._src.base.jax import replicas
from jaxanalog._src.traces import gradients
from jaxanalog._src.traces.recomputation import Saving

ArgNums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fun: Callable[..., Any] | None = None,
    *,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    axis_name: replicas.AxisName = None,
    indirect: gradients.Indirect = "error",
    saving: Saving = Saving(),
    traces: bool = True,
) -> Callable[..., Any]:
    """Like `nnx.value_and_grad`, but each analog parameter's gradient holds a `Trace`.

    A module's gradient is a `nnx.State` of its `nnx.Param`s, or of what a `nnx.DiffState`
    selects. Changes that `fun` makes to variables, such as RNG counts and batch statistics,
    reach the arguments. With `axis_name`, each `nnx.BatchStat` that changes becomes its mean
    over the replicas. `ja.value_and_grad` describes the options.
    """
    options: dict[str, Any] = {"indirect": indirect, "saving": saving, "traces": traces}
    options["axis_name"] = axis_name
    if fun is None:
        return functools.partial(value_and_grad, argnums=argnums, has_aux=has_aux, **options)
    asked = argnums if isinstance(argnums, Sequence) else [argnums]
    wanted = [a if isinstance(a, nnx.DiffState) else nnx.DiffState(a, nnx.Param) for a in asked]

    @functools.wraps(fun)
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        chosen = gradients.positions([diff.argnum for diff in wanted], len(args))
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        stateful = list(filter(_is_stateful, leaves))

        def pure(*differentiated: Any) -> tuple[Any, Any]:
            copies = nnx.clone(stateful)
            supply = iter(copies)
            own_args, own_kwargs = jax.tree.unflatten(
                structure, [next(supply) if _is_stateful(leaf) else leaf for leaf in leaves]
            )
            own_args = list(own_args)
            for i, values in zip(chosen, differentiated, strict=True):
                own_args[i] = jax.tree.map(_load, own_args[i], values, is_leaf=_is_stateful)
            with _pooling_statistics(copies, replicas.named(axis_name)):
                value, aux = gradients.split_result(fun(*own_args, **own_kwargs), has_aux)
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
    fun: Callable[..., Any] | None = None,
    *,
    argnums: ArgNums = 0,
    has_aux: bool = False,
    axis_name: replicas.AxisName = None,
    indirect: gradients.Indirect = "error",
    saving: Saving = Saving(),
    traces: bool = True,
) -> Callable[..., Any]:
    """Like `nnx.grad`, but each analog parameter's gradient holds a `Trace`."""
    options: dict[str, Any] = {"indirect": indirect, "saving": saving, "traces": traces}
    options["axis_name"] = axis_name
    if fun is None:
        return functools.partial(grad, argnums=argnums, has_aux=has_aux, **options)
    both = value_and_grad(fun, argnums=argnums, has_aux=has_aux, **options)
    return gradients.drop_value(both, has_aux)


@contextlib.contextmanager
def _pooling_statistics(nodes: list[Any], axes: replicas.Axes) -> Iterator[None]:
    found = [v for _, v in nnx.iter_graph(nodes) if isinstance(v, nnx.BatchStat)] if axes else []
    before = [variable.get_raw_value() for variable in found]
    yield
    for variable, old in zip(found, before, strict=True):
        if variable.get_raw_value() is not old:
            variable.set_value(replicas.mean(variable.get_value(), axes))


def _is_stateful(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _select(argument: Any, wrt: Any, seen: set[int]) -> Any:
    """Replace each module by its state to differentiate. A shared variable goes to the first."""

    def is_new(path: Any, variable: Any) -> bool:
        return id(variable) not in seen

    def select(node: Any) -> Any:
        if not isinstance(node, nnx.Pytree):
            return node
        state = nnx.state(node, nnx.All(wrt, is_new))
        seen.update(id(variable) for _, variable in nnx.to_flat_state(state))
        return state

    return jax.tree.map(select, argument, is_leaf=_is_stateful)


def _load(node: Any, value: Any) -> Any:
    if not _is_stateful(node):
        return value
    nnx.update(node, value)
    return node

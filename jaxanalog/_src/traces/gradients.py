"""`jax.grad` and `jax.value_and_grad`, with traces for the analog parameters."""

import collections
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree, is_float, is_key
from jaxanalog._src.base.jax import meshes, repeats, replicas, staging
from jaxanalog._src.base.jax.rolling import rolled
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.traces.collect import Flow, collect
from jaxanalog._src.traces.paths import content, is_analog, is_variable, map_parameters
from jaxanalog._src.traces.recomputation import Saving, checkpointed
from jaxanalog._src.traces.trace import make_trace, no_rows

Indirect = Literal["error", "digital"]


def value_and_grad(
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    axis_name: replicas.AxisName = None,
    indirect: Indirect = "error",
    saving: Saving = Saving(),
    traces: bool = True,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like `jax.value_and_grad`, but each analog parameter's gradient is a `Trace`.

    Integer, boolean and key leaves are not differentiated, and come back as they are.

    Args:
        fun: A function that returns a real scalar, or with `has_aux` a pair that starts with one.
        argnums: The positional arguments to differentiate.
        has_aux: Whether `fun` returns such a pair.
        axis_name: Under `jax.pmap` or `jax.shard_map`, the axis or axes along which the replicas
            simulate one chip, or `()` if each is its own. The value is then the mean over the
            replicas, and each gets that mean's gradients, with the rows of all. The arguments
            that are differentiated count as copies of one value. `aux` is each replica's own.
        indirect: What to do with gradient that reaches an analog parameter other than through
            its tiles, as from a weight penalty or a tied embedding. Pulses cannot carry it.
            "error" refuses it. With "digital", optimizers add it to the weights exactly.
        saving: What is kept in the JAX device's memory, recomputed, or offloaded.
        traces: With False, the gradients are ordinary ones, as for hardware-aware training.

    >>> import jaxanalog as ja
    >>> tile = ja.tile.init(None, jnp.ones((3, 2)))
    >>> loss, grads = value_and_grad(lambda t: ja.tile.mvm(None, t, jnp.ones((4, 3))).sum())(tile)
    >>> float(loss), grads.kernel
    (24.0, Trace(shape=(3, 2), rows=4))
    """
    checks.instance("fun", fun, kind=Callable, example="a function")
    checks.choice("indirect", indirect, options=("error", "digital"))
    checks.instance("saving", saving, kind=Saving, example="ja.Saving(recompute=True)")
    if not checks.flag("traces", traces) and (saving.offload_errors or indirect != "error"):
        name = "saving.offload_errors" if saving.offload_errors else "indirect"
        raise ValueError(f"{name} is set, which needs traces=True; set that, or leave it out")

    @functools.wraps(fun)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        chosen, axes = positions(argnums, len(args)), replicas.named(axis_name)
        for position in chosen:
            map_parameters(_refuse_stream, args[position])
        leaves, structure = jax.tree.flatten([args[position] for position in chosen])

        def of_floats(floats: list[Array]) -> tuple[Array, PyTree]:
            supply = iter(floats)
            trees = jax.tree.unflatten(
                structure, [next(supply) if is_float(x) else x for x in leaves]
            )
            given = dict(zip(chosen, trees, strict=True))
            result = fun(*(given.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            value, aux = split_result(result, has_aux)
            return replicas.spread(value, axes), aux

        floats = list(filter(is_float, leaves))
        shared = replicas.declared.value if axis_name is None else axes
        if shared == ():  # Or `shard_map` would sum over equal parameters.
            floats = replicas.spread(floats, jax.sharding.get_abstract_mesh().manual_axes)

        def both_passes() -> tuple[Array, PyTree, list[PyTree]]:
            with replicas.declared(shared):
                loss = checkpointed(saving, of_floats)
                value, pullback, aux = jax.vjp(loss, floats, has_aux=True)
            # Errors have the size that they would have in one batch, since tiles are not linear.
            share = jnp.full_like(value, 1 / replicas.size(axes))
            unsummed = [_unsummed(leaf, axes) for leaf in floats]
            if traces:
                return value, aux, collect(lambda d: pullback(d)[0], share, saving, unsummed)
            return value, aux, list(map(replicas.total, pullback(share)[0], unsummed))

        is_deep = _is_deep(floats) and saving == Saving()
        value, aux, found = rolled(both_passes) if is_deep else both_passes()
        if traces:
            gradient = functools.partial(_gradient, iter(found), indirect)
        else:
            gradient = functools.partial(_ordinary, iter(found))
        grads = tuple(map_parameters(gradient, args[position]) for position in chosen)
        value = replicas.mean(value, axes)
        result = (value, aux) if has_aux else value
        return result, grads if isinstance(argnums, Sequence) else grads[0]

    return wrapped


def grad(
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    axis_name: replicas.AxisName = None,
    indirect: Indirect = "error",
    saving: Saving = Saving(),
    traces: bool = True,
) -> Callable[..., PyTree]:
    """Like `jax.grad`, but each analog parameter's gradient is a `Trace`.

    The arguments are those of `ja.value_and_grad`.

    >>> import jaxanalog as ja
    >>> tile = ja.tile.init(None, jnp.ones((3, 2)))
    >>> grad(lambda tile: ja.tile.mvm(None, tile, jnp.ones((4, 3))).sum())(tile).kernel
    Trace(shape=(3, 2), rows=4)
    """
    both = value_and_grad(
        fun, argnums, has_aux, axis_name=axis_name, indirect=indirect, saving=saving, traces=traces
    )
    return drop_value(both, has_aux)


def drop_value(both: Callable[..., tuple[PyTree, PyTree]], has_aux: bool) -> Callable[..., PyTree]:
    """Turn a `value_and_grad` function into a `grad` function."""

    @functools.wraps(both)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def positions(argnums: int | Sequence[int], n_args: int) -> list[int]:
    """Return `argnums` as distinct positions from the front."""
    asked = [*map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums])]
    chosen = [position % n_args for position in asked if -n_args <= position < n_args]
    if len(set(chosen)) != len(asked):
        raise TypeError(
            f"argnums is {argnums}, and there are {n_args} positional arguments;"
            " name each at most once, and pass it by position"
        )
    return chosen


def split_result(result: PyTree, has_aux: bool) -> tuple[Array, PyTree]:
    """Return a function's scalar value and its auxiliary data."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"fun returned {checks.describe(result)}; has_aux needs (loss, aux)")
    value, aux = result if has_aux else (result, None)
    if not is_float(value) or jnp.ndim(value) or jnp.iscomplexobj(value):
        raise TypeError(
            f"fun returned {checks.describe(value)}; return a real scalar,"
            " and anything else beside it with has_aux=True"
        )
    return value, aux


def _is_deep(floats: Sequence[Array]) -> bool:
    """Return whether a program for one JAX device is being traced, with many alike kernels."""
    kernels = collections.Counter(jnp.shape(a) for a in floats if jnp.ndim(a) > 1)
    if max(kernels.values(), default=0) < repeats.FEWEST or not meshes.mesh_of(floats).empty:
        return False
    return staging.is_recorded()


def _unsummed(leaf: Array, axes: replicas.Axes) -> replicas.Axes:
    """Return the axes over which a leaf's gradient is still to be summed.

    `shard_map` itself sums over the axes along which it knows the leaf to be the same.
    """
    return tuple(a for a in axes if a in replicas.varying(leaf) or not replicas.is_tracked(a))


def _refuse_stream(path: str, parameter: PyTree) -> None:
    if is_variable(parameter) and is_key(content(parameter)):
        raise TypeError(
            f"{path} is an NNX random stream, which would give the same noise at every step;"
            " use ja.nnx.value_and_grad, or differentiate the nnx.Param state alone"
        )


def _ordinary(gradients: Iterator[Array], path: str, parameter: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: next(gradients) if is_float(leaf) else leaf, parameter)


def _gradient(flows: Iterator[Flow], indirect: Indirect, path: str, parameter: PyTree) -> PyTree:
    """Return one parameter's gradient, taking a flow for each of its float leaves."""
    name = path or "the argument"
    is_boxed = is_analog(parameter) and not is_variable(parameter)  # An `AnalogWeight`.
    box = jax.tree.structure(parameter) if is_boxed else None

    def convert(leaf: PyTree) -> PyTree:
        if not is_float(leaf):
            return leaf
        value, parts = next(flows)
        # Rows that arrive at an unmarked array also give a trace. An optimizer can then refuse it,
        # rather than train a tile digitally.
        if parts.rows is None and not is_analog(parameter):
            return value
        if parts.lost:
            raise ValueError(
                f"{name} goes through {parts.lost!r} in the backward pass, so pulses cannot follow"
                " its gradient; hand it to its layer unchanged, or use plain jax.grad"
            )
        if parts.rest is not None and indirect == "error":
            raise ValueError(
                f"{name} also gets gradient from outside its tiles, as from a penalty or a tied"
                " use; remove that, or pass indirect='digital' to apply it without pulses"
            )
        rows = no_rows(Layout.of(leaf.shape)) if parts.rows is None else parts.rows
        return make_trace(rows, parts.rest, box, meshes.spec_of(leaf))

    if box is None:
        return jax.tree.map(convert, parameter)
    leaf, *more = jax.tree.leaves(parameter)
    if more:
        raise ValueError(
            f"{name} is programmed or overridden; differentiate the plain variables, and call"
            " override inside the loss"
        )
    return convert(leaf) if is_float(leaf) else parameter

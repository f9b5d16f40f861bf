"""Sorting a tree's parameters into the analog ones, the digital ones, and those left alone."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxanalog._src.base.arrays import is_float, is_key
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.traces.analog_weight import is_analog
from jaxanalog._src.traces.applied_change import Change
from jaxanalog._src.traces.paths import content, map_parameters, parameters, with_content
from jaxanalog._src.traces.trace import Trace, is_trace
from jaxanalog._src.write.optim.algorithms.rule import check_dtype


def analog_weights(params: Any) -> dict[str, Array]:
    """Return the analog parameters' arrays by path."""
    marked = {path: content(p) for path, p in parameters(params).items() if is_analog(p)}
    weights = {path: w for path, w in marked.items() if w is not None}  # optax can mask them.
    if not weights:
        raise ValueError(
            "params holds no analog parameter, so nothing would be pulsed; use analog layers,"
            " and keep their kernels' marks (AnalogWeight in Linen, AnalogParam in NNX)"
        )
    for path, w in weights.items():
        check_dtype(path, w.dtype)
    return weights


def analog_traces(grads: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, Trace]:
    """Return the traces of exactly the parameters that have devices of these shapes."""
    found = {path: content(parameter) for path, parameter in parameters(grads).items()}
    for path, shape in shapes.items():
        if path not in found:
            raise ValueError(f"the gradients lack {path}; use the tree that was passed to init")
        if not is_trace(found[path]):
            raise TypeError(
                f"{path} has a plain gradient, but pulses need its inputs and errors;"
                " use ja.value_and_grad, or in NNX ja.nnx.value_and_grad"
            )
        if found[path].shape != shape:
            raise ValueError(
                f"{path} has a trace of shape {found[path].shape} for devices of shape {shape};"
                " join stacked traces with ja.traces.join_stacked"
            )
    for path, gradient in found.items():
        if is_trace(gradient) and path not in shapes:
            raise ValueError(
                f"{path} is read on tiles, but was not marked as analog at init; wrap it in"
                " ja.AnalogWeight (ja.nnx.AnalogParam in NNX)"
            )
    return {path: found[path] for path in shapes}


def digital_part(tree: Any, analog: Collection[str]) -> Any:
    """Return `tree` with everything masked but the digital float arrays."""
    return float_part(tree, lambda path: path not in analog)


def float_part(tree: Any, is_kept: Callable[[str], bool]) -> Any:
    """Return `tree` with everything masked but the float arrays at some paths."""

    def keep(path: str, parameter: Any) -> Any:
        trainable = is_kept(path) and all(map(is_float, jax.tree.leaves(parameter)))
        return parameter if trainable else optax.MaskedNode()

    return map_parameters(keep, tree)


def all_updates(
    params: Any, analog: dict[str, Array], digital: Any, pulsed: Collection[str] = ()
) -> Any:
    """Return updates in the structure of `params`, from those of its two parts.

    Those of the `pulsed` parameters refuse to be altered.
    """

    def pick(path: str, parameter: Any, update: Any) -> Any:
        if path in analog:
            change = meshes.typed_like(content(parameter), analog[path])
            return with_content(parameter, Change.of(change) if path in pulsed else change)
        return (
            jax.tree.map(_no_change, parameter) if isinstance(update, optax.MaskedNode) else update
        )

    return map_parameters(pick, params, digital)


@jax.tree_util.register_static
class _SameKey:
    """The update of a PRNG key, to which no array can be added."""

    def __radd__(self, key: Array) -> Array:
        return key


_SAME_KEY = _SameKey()


def _no_change(leaf: Any) -> Any:
    return _SAME_KEY if is_key(leaf) else jnp.zeros_like(leaf)

"""Each kind of Linen layer that has a product: its geometry for some inputs, and its arithmetic."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from jaxanalog._src.base.layout import Axes
from jaxanalog._src.read.layers.conv import conv, local_conv
from jaxanalog._src.read.layers.dense import check_features, dense
from jaxanalog._src.read.layers.einsum import Equation, einsum
from jaxanalog._src.read.layers.geometry import Geometry
from jaxanalog._src.read.layers.window import Window


class Use(NamedTuple):
    """One call of a layer. `product` takes the inputs and the weights."""

    inputs: Any
    geometry: Geometry
    product: Callable[..., Array]
    mask: Any = None
    out_dtype: Any = None


def _stored_shape(layer: Any) -> tuple[int, ...] | None:
    stored = layer.get_variable("params", "kernel")
    if isinstance(stored, Mapping):
        raise ValueError(
            "kernel is a stored programming; load it with flax.serialization.from_state_dict, into"
            " variables that are programmed into the same memory"
        )
    return None if stored is None else jax.tree.leaves(stored)[0].shape


def _in_features(layer: Any, inputs: Any, window: Window | None = None) -> int:
    """Return the inputs' features, which must be those of the kernel if there is one."""
    shape, stored = jnp.shape(inputs), _stored_shape(layer)
    axis, groups = (-1 if window.is_flipped else -2, window.groups) if window else (-2, 1)
    check_features(shape, stored and stored[axis] * groups, len(window.size) if window else 0)  # type: ignore[arg-type]
    return shape[-1]


def _fitting(layer: Any, inputs: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if (stored := _stored_shape(layer)) not in (None, shape):
        raise ValueError(
            f"inputs has shape {jnp.shape(inputs)}, which needs a kernel of {shape}; use inputs for"
            f" this one, of {stored}"
        )
    return shape


def _tuple(value: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def _dense(layer: Any, inputs: Any) -> Use:
    geometry = Geometry.dense(_in_features(layer, inputs), layer.features, layer.use_bias)
    return Use(inputs, geometry, dense)


def _dense_general(layer: Any, inputs: Any) -> Use:
    sizes, features = jnp.shape(inputs), _tuple(layer.features)
    equation = Equation.general(
        len(sizes), _tuple(layer.axis), _tuple(layer.batch_dims), len(features)
    )
    taken = (sizes[equation.inputs.index(c)] for c in equation.kernel if c in equation.inputs)
    geometry = Geometry.einsum(
        equation, _fitting(layer, inputs, (*taken, *features)), layer.use_bias
    )
    return Use(inputs, geometry, functools.partial(einsum, equation=equation))


def _einsum(layer: Any, inputs: Any, einsum_str: str | None = None) -> Use:
    equation = Equation.of(nn.merge_param("einsum_str", layer.einsum_str, einsum_str), layer.shape)
    geometry = Geometry.einsum(equation, layer.shape, layer.use_bias)
    product = functools.partial(einsum, equation=equation)
    return Use(inputs, geometry, product, out_dtype=layer.preferred_element_type)


def _conv(layer: Any, inputs: Any) -> Use:
    window = (Window.transposed if isinstance(layer, nn.ConvTranspose) else Window.of)(vars(layer))
    n_in = _in_features(layer, inputs, window)
    geometry = Geometry.conv(window, n_in, layer.features, layer.use_bias)
    product, dtype = (
        functools.partial(conv, window=window),
        vars(layer).get("preferred_element_type"),
    )
    return Use(inputs, geometry, product, layer.mask, dtype)


def _local_conv(layer: Any, inputs: Any) -> Use:
    window, sizes = Window.of(vars(layer)), jnp.shape(inputs)
    rank = len(window.size)
    check_features(sizes, None, rank)
    positions = window.positions(sizes[-rank - 1 : -1])
    shape = _fitting(
        layer, inputs, (*positions, math.prod(window.size) * sizes[-1], layer.features)
    )
    bias = (*positions, layer.features) if layer.use_bias else None
    geometry = Geometry(shape, bias, math.prod(positions), Axes((rank,), (*range(rank), rank + 1)))
    return Use(inputs, geometry, functools.partial(local_conv, window=window), layer.mask)


USES: dict[type, Callable[..., Use]] = {
    nn.Dense: _dense,
    nn.DenseGeneral: _dense_general,
    nn.Einsum: _einsum,
    nn.Conv: _conv,
    nn.ConvTranspose: _conv,
    nn.ConvLocal: _local_conv,
}
_HOOKS = ("dot_general", "dot_general_cls", "conv_general_dilated", "conv_general_dilated_cls")


def twin_of(kind: type) -> Any:
    """Return the Flax layer that a class is, if it is one of these."""
    return next((twin for twin in USES if issubclass(kind, twin)), None)


def bare_call(kind: Any) -> Callable[..., Any]:
    """Return a class's `__call__` without Linen's wrapper, to be run inside another one."""
    return inspect.unwrap(kind.__call__)


def changes_its_kernel(kind: Any) -> bool:
    """Return whether a layer may use another kernel than it stores, as a standardised one does."""
    return kind.param is not nn.Module.param


def refuse_hooks(layer: Any) -> None:
    """Refuse the arguments that replace a layer's product."""
    for name in _HOOKS:
        if vars(layer).get(name) is not None:
            raise TypeError(
                f"{name} is given, but the tiles make this layer's product; leave it out"
            )

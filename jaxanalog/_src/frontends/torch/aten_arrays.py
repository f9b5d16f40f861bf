"""ATen's core operations on arrays: element by element, on shapes, by index, and reductions.

Each function has ATen's name and arguments. `exported_graph` casts its result to ATen's type.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base.arrays import PyTree

Operation = Callable[..., PyTree]
Axes = Sequence[int] | int | None


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(a, b)
    if rounding_mode == "trunc" and jnp.issubdtype(jnp.result_type(a, b), jnp.integer):
        return (a - jnp.fmod(a, b)) // b
    return jnp.trunc(a / b) if rounding_mode else jnp.divide(a, b)


def _power(a: Array, b: Array | float) -> Array:
    """A whole exponent stays one, which is faster, and has a derivative for a negative base."""
    return jnp.power(a, int(b) if isinstance(b, float) and b.is_integer() else b)


_SAME_NAME = (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "cos", "cosh"),
    *("exp", "exp2", "expm1", "floor", "fmod", "log", "log10", "log1p", "log2", "maximum"),
    *("minimum", "reciprocal", "remainder", "round", "sign", "sin", "sinh", "sqrt", "tan", "tanh"),
    "trunc",
)
ARITHMETIC: dict[str, Operation] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME},
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else alpha * b),
    "mul": jnp.multiply,
    "div": _divide,
    "pow": _power,
    "neg": jnp.negative,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "clamp": lambda a, min=None, max=None: jnp.clip(a, min, max),
    "hardtanh": lambda a, min_val=-1, max_val=1: jnp.clip(a, min_val, max_val),
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "leaky_relu": lambda a, negative_slope=0.01: jax.nn.leaky_relu(a, negative_slope),
    "elu": lambda a, alpha=1, scale=1, input_scale=1: (
        scale * jnp.where(a > 0, a, alpha * jnp.expm1(input_scale * jnp.minimum(a, 0)))
    ),
}
"""The operations whose tensors are first cast to the type of their result, if that is a float."""


def _axes(dim: Axes) -> tuple[int, ...] | None:
    """An empty list stands for all axes."""
    return (dim,) if isinstance(dim, int) else tuple(dim or ()) or None


def _reduction(function: Operation) -> Operation:
    def reduce(a: Array, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> PyTree:
        return function(a, _axes(dim) if a.ndim else None, keepdims=keepdim)

    return reduce


def _extreme(value: Operation, place: Operation) -> Operation:
    def find(a: Array, dim: int | None = None, keepdim: bool = False) -> PyTree:
        found = value(a, dim, keepdims=keepdim)
        return found if dim is None else (found, place(a, dim, keepdims=keepdim))

    return find


def _variance(
    a: Array, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Array:
    return jnp.var(
        a, _axes(dim), correction=1 if correction is None else correction, keepdims=keepdim
    )


def _sort(
    a: Array, dim: int = -1, descending: bool = False, stable: bool = True
) -> tuple[Array, Array]:
    order = jnp.argsort(a, dim, descending=descending)
    return jnp.take_along_axis(a, order, dim), order


def _top(a: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Array]:
    return [lax.slice_in_dim(part, 0, k, axis=dim) for part in _sort(a, dim, largest)]


def _along(a: Array, dim: int, index: object) -> tuple[object, ...]:
    return (*[slice(None)] * (dim % a.ndim), index)


def _slice(
    a: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    first, last, _ = slice(start, end).indices(a.shape[dim])
    return lax.slice_in_dim(a, first, max(first, last), step, dim)


def _slice_scatter(
    a: Array,
    src: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    return a.at[_along(a, dim, slice(*slice(start, end, step).indices(a.shape[dim])))].set(src)


def _squeeze(a: Array, dim: Axes = None) -> Array:
    axes = range(a.ndim) if dim is None else _axes(dim) or ()
    return jnp.squeeze(a, [axis for axis in axes if a.ndim and a.shape[axis] == 1])


def _expand(a: Array, size: Sequence[int], implicit: bool = False) -> Array:
    own = (1,) * (len(size) - a.ndim) + a.shape
    return jnp.broadcast_to(
        a, [old if new < 0 else new for old, new in zip(own, size, strict=True)]
    )


def _concatenate(tensors: Sequence[Array], dim: int = 0) -> Array:
    """An empty vector goes with any shape."""
    return jnp.concatenate([a for a in tensors if a.shape != (0,)] or tensors, dim)


def _pairs(a: Array, pad: Sequence[int]) -> list[tuple[int, int]]:
    """Return the padding of each axis, from PyTorch's list, which starts at the last axis."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (a.ndim - len(pairs)) + pairs[::-1]


def _places(a: Array, dim: int, index: Array) -> tuple[Array, ...]:
    """Return the index of `gather` and `scatter`, which may be smaller than the array."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


def _cut_to(src: Array | float, index: Array) -> ArrayLike:
    return src[tuple(map(slice, index.shape))] if isinstance(src, Array) and src.ndim else src


def _index(indices: Sequence[Array | None]) -> tuple[Array | slice, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(
    a: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    if (
        len(indices) == 1
        and (mask := indices[0]) is not None
        and mask.dtype == bool
        and not values.ndim
    ):
        is_set = mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim))
        return jnp.where(is_set, a + values if accumulate else values, a)
    place = a.at[_index(indices)]
    return place.add(values) if accumulate else place.set(values)


def _strided(
    a: Array, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Array:
    """Read an array as its storage would be. `exported_graph` hands it over in that order."""
    steps = (
        index * step for index, step in zip(np.indices(size, sparse=True), stride, strict=True)
    )
    return a.ravel()[np.broadcast_to(sum(steps, storage_offset or 0), size)]


def _windows(a: Array, dim: int, size: int, step: int) -> Array:
    starts = np.arange(0, a.shape[dim] - size + 1, step)
    windows = jnp.take(a, starts[:, None] + np.arange(size), dim)
    return jnp.moveaxis(windows, dim % a.ndim + 1, -1)


def _unchanged(a: Array, *args: object, **options: object) -> Array:
    return a


def _full(size: Sequence[int], fill_value: float = 0, **options: object) -> Array:
    return jnp.full(size, fill_value)


def _arange(start: float, end: float, step: float = 1, **options: object) -> np.ndarray:
    return np.arange(start, end, step)


_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_LOGIC = (
    *(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor", "not")),
    *("isinf", "isnan", "where"),
)
ARRAYS: dict[str, Operation] = {
    **{name: getattr(jnp, ours) for name, ours in _COMPARISONS.items()},
    **{name: getattr(jnp, name) for name in _LOGIC},
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "prod", "amax", "amin")},
    **{name: _reduction(getattr(jnp, name)) for name in ("any", "all")},
    "argmax": lambda a, dim=None, keepdim=False: jnp.argmax(a, dim, keepdims=keepdim),
    "argmin": lambda a, dim=None, keepdim=False: jnp.argmin(a, dim, keepdims=keepdim),
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "var": _variance,
    "linalg_vector_norm": lambda a, ord=2, dim=None, keepdim=False, dtype=None: (
        jnp.linalg.vector_norm(a, axis=_axes(dim), keepdims=keepdim, ord=ord)
    ),
    "cumsum": lambda a, dim, dtype=None: jnp.cumsum(a, dim),
    "sort": _sort,
    "topk": _top,
    **dict.fromkeys(("alias", "clone", "_to_copy", "lift_fresh_copy"), _unchanged),
    "detach": lax.stop_gradient,
    "copy": lambda a, src, non_blocking=False: jnp.broadcast_to(src, a.shape),
    "view": jnp.reshape,
    "permute": lambda a, dims: a.transpose(dims),
    "unsqueeze": jnp.expand_dims,
    "squeeze": _squeeze,
    "expand": _expand,
    "repeat": jnp.tile,
    "flip": lambda a, dims: jnp.flip(a, tuple(dims)),
    "diagonal": lambda a, offset=0, dim1=0, dim2=1: jnp.diagonal(a, offset, dim1, dim2),
    "as_strided": _strided,
    "unfold": _windows,
    "cat": _concatenate,
    "split_with_sizes": lambda a, sizes, dim=0: jnp.split(
        a, list(itertools.accumulate(sizes))[:-1], dim
    ),
    "slice": _slice,
    "select": lambda a, dim, index: lax.index_in_dim(a, index, dim, keepdims=False),
    "slice_scatter": _slice_scatter,
    "select_scatter": lambda a, src, dim, index: a.at[_along(a, dim, index)].set(src),
    "constant_pad_nd": lambda a, pad, value=0: lax.pad(
        a, jnp.asarray(value, a.dtype), [(*pair, 0) for pair in _pairs(a, pad)]
    ),
    **{f"reflection_pad{n}d": lambda a, pad: jnp.pad(a, _pairs(a, pad), "reflect") for n in "123"},
    **{f"replication_pad{n}d": lambda a, pad: jnp.pad(a, _pairs(a, pad), "edge") for n in "123"},
    # Where PyTorch would refuse an index, these give NaN.
    "index": lambda a, indices: a.at[_index(indices)].get(mode="fill"),
    "index_select": lambda a, dim, index: jnp.take(a, jnp.atleast_1d(index), dim),
    "gather": lambda a, dim, index, sparse_grad=False: a.at[_places(a, dim, index)].get(
        mode="fill"
    ),
    "index_put": _index_put,
    "scatter": lambda a, dim, index, src: a.at[_places(a, dim, index)].set(_cut_to(src, index)),
    "scatter_add": lambda a, dim, index, src: a.at[_places(a, dim, index)].add(_cut_to(src, index)),
    "arange": _arange,
    "full": _full,
    "empty": _full,
    "empty_strided": lambda size, stride, **options: _full(size),
    "empty_permuted": lambda size, layout, **options: _full(size),
    "full_like": lambda a, fill_value, **options: _full(a.shape, fill_value),
    "fill": lambda a, value: jnp.broadcast_to(value, a.shape),
    "scalar_tensor": lambda value, **options: _full((), value),
}

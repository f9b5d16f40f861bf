"""How each kind of layer's arrays correspond to PyTorch's."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxanalog._src.base.layout import Axes
from jaxanalog._src.read.layers.geometry import Geometry

Kind = Literal[
    "dense",
    "conv",
    "norm",
    "attention",
    "cell",
    "gru",
    "rnn",
    "bidirectional",
    "sequential",
    "other",
]
_Change = Callable[..., Sequence[np.ndarray]]

_OF_NORMS = {"scale": "weight", "mean": "running_mean", "var": "running_var"}
_GATES = [
    (["dense_i"], ["dense_h"]),
    (["i"], ["h"]),
    (["ii", "if", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    (["ii", "if_", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    (["ir", "iz", "in"], ["hr", "hz", "hn"]),
]
"""The input-side and the hidden-side layers of Flax's cells, in PyTorch's order of gates."""


class Module(NamedTuple):
    """A module of either Flax API."""

    kind: Kind
    geometry: Geometry | None = None

    @classmethod
    def of(cls, kind: Kind, geometry: Geometry) -> "Module":
        """Return a layer that has a product. PyTorch has no dense layer with groups."""
        return cls(kind, geometry if kind == "conv" or geometry.groups == 1 else None)


class Link(NamedTuple):
    """Arrays of one module, by their names within it, in both forms."""

    flax: tuple[str, ...]
    torch: tuple[str, ...]
    to_torch: _Change
    to_flax: _Change


Shapes = dict[str, tuple[int, ...]]


def _one(flax: str, torch: str, there: Callable, back: Callable) -> Link:
    return Link((flax,), (torch,), lambda a: [there(a)], lambda a: [back(a)])


def plain(module: Module, name: str, shape: tuple[int, ...], channels: int = 1) -> Link:
    """Return the link of a module's own array. A dense layer may take an image's channels."""
    geometry = module.geometry
    if geometry and name == "kernel":
        return _conv(geometry) if geometry.window else _dense(geometry, channels)
    if geometry and name == "bias":
        return _one(name, name, np.ravel, lambda a: a.reshape(shape))
    names = _OF_NORMS if module.kind == "norm" else {"embedding": "weight"}
    return _one(name, names.get(name, name), np.asarray, np.asarray)


def _dense(geometry: Geometry, channels: int) -> Link:
    """Flax flattens an image with the channels last, and PyTorch with the channels first."""
    axes = geometry.axes or Axes.usual(len(geometry.shape))
    n_in, n_out = axes.sizes(geometry.shape)

    def there(kernel: np.ndarray) -> np.ndarray:
        matrix = axes.to_matrix(kernel)  # type: ignore[arg-type]
        return np.asarray(matrix.reshape(-1, channels, n_out).T.reshape(n_out, n_in))

    def back(weight: np.ndarray) -> np.ndarray:
        matrix = weight.reshape(n_out, channels, -1).T.reshape(n_in, n_out)
        return np.asarray(axes.from_matrix(matrix, geometry.shape))  # type: ignore[arg-type]

    return _one("kernel", "weight", there, back)


def _conv(geometry: Geometry) -> Link:
    window, rank = geometry.window, len(geometry.shape) - 2
    is_mirrored = bool(window and window.is_transposed and not window.is_flipped)
    order = (rank, rank + 1, *range(rank)) if is_mirrored else (rank + 1, rank, *range(rank))
    mirrored = tuple(range(rank)) if is_mirrored else ()
    return _one(
        "kernel",
        "weight",
        lambda kernel: np.flip(kernel, mirrored).transpose(order),
        lambda weight: np.flip(weight.transpose(np.argsort(order)), mirrored),
    )


def _packed(torch: str, parts: dict[str, Link], shapes: Shapes) -> Link:
    """Return the link of several submodules' arrays, which PyTorch joins along its first axis."""
    names, links = tuple(f"{owner}/{link.flax[0]}" for owner, link in parts.items()), parts.values()
    blanks = (np.empty(shapes[name], bool) for name in names)
    ends = np.cumsum([len(link.to_torch(a)[0]) for link, a in zip(links, blanks, strict=True)])

    def there(*arrays: np.ndarray) -> list[np.ndarray]:
        return [np.concatenate([k.to_torch(a)[0] for k, a in zip(links, arrays, strict=True)])]

    def back(whole: np.ndarray) -> list[np.ndarray]:
        return [k.to_flax(a)[0] for k, a in zip(links, np.split(whole, ends[:-1]), strict=True)]

    return Link(names, (torch,), there, back)


def _pack(
    torch: str, name: str, owners: list[str], inner: dict[str, Module], shapes: Shapes
) -> Link:
    return _packed(torch, {o: plain(inner[o], name, shapes[f"{o}/{name}"]) for o in owners}, shapes)


def attention(inner: dict[str, Module], shapes: Shapes) -> Iterator[Link]:
    """Yield the links to `torch.nn.MultiheadAttention`, given the submodules and their arrays."""
    parts = ["query", "key", "value"]
    if any(f"{part}/kernel" not in shapes for part in (*parts, "out")):
        return
    if len({shapes[f"{part}/kernel"][0] for part in parts}) == 1:
        yield _pack("in_proj_weight", "kernel", parts, inner, shapes)
    else:
        yield from (
            _pack(f"{part[0]}_proj_weight", "kernel", [part], inner, shapes) for part in parts
        )
    if "query/bias" in shapes:
        yield _pack("in_proj_bias", "bias", parts, inner, shapes)
    yield _pack("out_proj.weight", "kernel", ["out"], inner, shapes)
    if "out/bias" in shapes:
        yield _pack("out_proj.bias", "bias", ["out"], inner, shapes)


def cell(inner: dict[str, Module], shapes: Shapes, is_gru: bool) -> Iterator[Link]:
    """Yield the links to PyTorch's LSTM, GRU or RNN cell."""
    for sides in _GATES:
        if all(f"{layer}/kernel" in shapes for side in sides for layer in side):
            yield _pack("weight_ih", "kernel", sides[0], inner, shapes)
            yield _pack("weight_hh", "kernel", sides[1], inner, shapes)
            yield _biases(sides, shapes, is_gru)
            return


def _biases(sides: tuple[list[str], list[str]], shapes: Shapes, is_gru: bool) -> Link:
    """PyTorch has two biases for each gate. Flax mostly has one, which takes their sum."""
    width = shapes[f"{sides[0][0]}/kernel"][-1]
    places = {
        f"{layer}/bias": (side, slice(n * width, (n + 1) * width))
        for side, layers in enumerate(sides)
        for n, layer in enumerate(layers)
        if f"{layer}/bias" in shapes
    }
    is_held = np.zeros((2, width * len(sides[0])), bool)
    for place in places.values():
        is_held[place] = True

    def there(*arrays: np.ndarray) -> list[np.ndarray]:
        both = np.zeros(is_held.shape, arrays[0].dtype)
        for place, array in zip(places.values(), arrays, strict=True):
            both[place] = array
        return list(both)

    def back(*pair: np.ndarray) -> list[np.ndarray]:
        spare = np.where(is_held, 0, pair)
        if is_gru and np.split(spare[1], 3)[2].any():
            raise ValueError(
                "has a bias that the reset gate multiplies, which nnx.GRUCell lacks; use Linen's"
                " cell, or one of your own"
            )
        return [(np.stack(pair) + spare[::-1])[place] for place in places.values()]

    return Link(tuple(places), ("bias_ih", "bias_hh"), there, back)


def n_inputs(geometry: Geometry) -> int:
    """Return the rows of a kernel's matrix."""
    return math.prod(
        geometry.shape[i] for i in (geometry.axes or Axes.usual(len(geometry.shape))).rows
    )

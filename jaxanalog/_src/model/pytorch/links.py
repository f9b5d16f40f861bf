"""How each kind of layer's arrays correspond to PyTorch's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxanalog._src.base.layout import Axes
from jaxanalog._src.read.geometry import Geometry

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
"""The kinds of module whose arrays or keys differ in PyTorch. A "cell" is an LSTM or RNN cell."""
Shapes = dict[str, tuple[int, ...]]
_Conversion = Callable[[np.ndarray], np.ndarray]

_NORM_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}
_GATES = [
    (["dense_i"], ["dense_h"]),
    (["i"], ["h"]),
    (["ii", "if", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    (["ii", "if_", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    (["ir", "iz", "in"], ["hr", "hz", "hn"]),
]
"""The input-side and the hidden-side layers of Flax's cells, in PyTorch's order of gates."""


class Module(NamedTuple):
    """A module of either Flax API: its kind, and its kernel's geometry if it has a product."""

    kind: Kind
    geometry: Geometry | None = None

    @classmethod
    def of(cls, kind: Kind, geometry: Geometry) -> "Module":
        """Return a layer with a product. PyTorch has no dense layer with groups to match."""
        return cls(kind, geometry if kind == "conv" or geometry.groups == 1 else None)


class Link(NamedTuple):
    """The correspondence between some arrays of a Flax module and some of PyTorch's.

    Attributes:
        flax: The names of Flax's arrays, within the module.
        torch: The names of PyTorch's arrays, within the module.
        to_torch: Takes Flax's arrays, in that order, and returns PyTorch's.
        to_flax: Takes PyTorch's arrays, and returns Flax's.
    """

    flax: tuple[str, ...]
    torch: tuple[str, ...]
    to_torch: Callable[..., Sequence[np.ndarray]]
    to_flax: Callable[..., Sequence[np.ndarray]]


def _one_to_one(flax: str, torch: str, to_torch: _Conversion, to_flax: _Conversion) -> Link:
    return Link((flax,), (torch,), lambda a: [to_torch(a)], lambda a: [to_flax(a)])


def single(module: Module, name: str, shape: tuple[int, ...], channels: int = 1) -> Link:
    """Return the link of one array of a module. `channels` are those of a flattened input image."""
    geometry = module.geometry
    if geometry and name == "kernel":
        return _conv(geometry) if geometry.window else _dense(geometry, channels)
    if geometry and name == "bias":
        return _one_to_one(name, name, np.ravel, lambda a: a.reshape(shape))
    names = _NORM_NAMES if module.kind == "norm" else {"embedding": "weight"}
    return _one_to_one(name, names.get(name, name), np.asarray, np.asarray)


def _axes(geometry: Geometry) -> Axes:
    return geometry.axes or Axes.usual(len(geometry.shape))


def matrix_shape(geometry: Geometry) -> tuple[int, int]:
    """Return the numbers of inputs and outputs of a kernel's matrix."""
    return _axes(geometry).sizes(geometry.shape)


def _dense(geometry: Geometry, channels: int) -> Link:
    """Return a dense kernel's link. Flax flattens images channels last, PyTorch channels first."""
    axes, (n_in, n_out) = _axes(geometry), matrix_shape(geometry)

    def to_torch(kernel: np.ndarray) -> np.ndarray:
        matrix = axes.to_matrix(kernel)  # type: ignore[arg-type]
        return np.asarray(matrix.reshape(-1, channels, n_out).T.reshape(n_out, n_in))

    def to_flax(weight: np.ndarray) -> np.ndarray:
        matrix = weight.reshape(n_out, channels, -1).T.reshape(n_in, n_out)
        return np.asarray(axes.from_matrix(matrix, geometry.shape))  # type: ignore[arg-type]

    return _one_to_one("kernel", "weight", to_torch, to_flax)


def _conv(geometry: Geometry) -> Link:
    """Return a convolution kernel's link. PyTorch's transposed convolution mirrors its window."""
    window, rank = geometry.window, len(geometry.shape) - 2
    is_mirrored = bool(window and window.is_transposed and not window.is_flipped)
    order = (rank, rank + 1, *range(rank)) if is_mirrored else (rank + 1, rank, *range(rank))
    mirrored = tuple(range(rank)) if is_mirrored else ()
    return _one_to_one(
        "kernel",
        "weight",
        lambda kernel: np.flip(kernel, mirrored).transpose(order),
        lambda weight: np.flip(weight.transpose(np.argsort(order)), mirrored),
    )


def _packed(
    torch: str, name: str, layers: list[str], submodules: dict[str, Module], shapes: Shapes
) -> Link:
    """Return the link of some layers' arrays `name`, which PyTorch joins along the first axis."""
    paths = tuple(f"{layer}/{name}" for layer in layers)
    parts = [single(submodules[layer], name, shapes[f"{layer}/{name}"]) for layer in layers]

    def pieces(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        return [part.to_torch(array)[0] for part, array in zip(parts, arrays, strict=True)]

    ends = np.cumsum([len(piece) for piece in pieces(np.empty(shapes[p], bool) for p in paths)])

    def to_flax(whole: np.ndarray) -> list[np.ndarray]:
        split = np.split(whole, ends[:-1])
        return [part.to_flax(piece)[0] for part, piece in zip(parts, split, strict=True)]

    return Link(paths, (torch,), lambda *arrays: [np.concatenate(pieces(arrays))], to_flax)


def attention(submodules: dict[str, Module], shapes: Shapes) -> Iterator[Link]:
    """Yield the links to `torch.nn.MultiheadAttention`, given the submodules and their arrays."""
    parts = ["query", "key", "value"]
    if any(f"{part}/kernel" not in shapes for part in (*parts, "out")):
        return
    if len({shapes[f"{part}/kernel"][0] for part in parts}) == 1:
        yield _packed("in_proj_weight", "kernel", parts, submodules, shapes)
    else:
        for part in parts:
            yield _packed(f"{part[0]}_proj_weight", "kernel", [part], submodules, shapes)
    if "query/bias" in shapes:
        yield _packed("in_proj_bias", "bias", parts, submodules, shapes)
    yield _packed("out_proj.weight", "kernel", ["out"], submodules, shapes)
    if "out/bias" in shapes:
        yield _packed("out_proj.bias", "bias", ["out"], submodules, shapes)


def recurrent_cell(submodules: dict[str, Module], shapes: Shapes, is_gru: bool) -> Iterator[Link]:
    """Yield the links to PyTorch's LSTM, GRU or RNN cell."""
    for sides in _GATES:
        if all(f"{layer}/kernel" in shapes for side in sides for layer in side):
            yield _packed("weight_ih", "kernel", sides[0], submodules, shapes)
            yield _packed("weight_hh", "kernel", sides[1], submodules, shapes)
            yield _biases(sides, shapes, is_gru)
            return


def _biases(sides: tuple[list[str], list[str]], shapes: Shapes, is_gru: bool) -> Link:
    """Return the link of a recurrent cell's biases.

    PyTorch has two for each gate, on the input side and the hidden side. Where Flax has only one,
    it takes their sum.
    """
    width = shapes[f"{sides[0][0]}/kernel"][-1]
    places = {
        f"{layer}/bias": (side, slice(n * width, (n + 1) * width))
        for side, layers in enumerate(sides)
        for n, layer in enumerate(layers)
        if f"{layer}/bias" in shapes
    }
    is_in_flax = np.zeros((2, width * len(sides[0])), bool)
    for place in places.values():
        is_in_flax[place] = True

    def to_torch(*arrays: np.ndarray) -> list[np.ndarray]:
        both = np.zeros(is_in_flax.shape, arrays[0].dtype)
        for place, array in zip(places.values(), arrays, strict=True):
            both[place] = array
        return list(both)

    def to_flax(*pair: np.ndarray) -> list[np.ndarray]:
        unmatched = np.where(is_in_flax, 0, pair)
        if is_gru and np.split(unmatched[1], 3)[2].any():
            raise ValueError(
                "has a bias that the reset gate multiplies, which nnx.GRUCell lacks; use Linen's"
                " cell, or one of your own"
            )
        return [(np.stack(pair) + unmatched[::-1])[place] for place in places.values()]

    return Link(tuple(places), ("bias_ih", "bias_hh"), to_torch, to_flax)

"""The protocol that front ends implement, and the choice of the front end for a model.

A front end knows where one framework keeps its layers and its keys. Operations on whole models are
written against `FrontEnd`. Only checkpoints and cost counts ask whether a model is NNX's, since its
variables can be shared and are changed in place.

To add a front end, subclass `FrontEnd` in a file of its own and call `register` there.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.model.pytorch import state_dicts
from jaxanalog._src.tile import bare_tile, tile_crossbars
from jaxanalog._src.tile.analog_matrix import AnalogMatrix
from jaxanalog._src.tile.tile_state import TileState

M = TypeVar("M")
K = TypeVar("K")
Destination: TypeAlias = jax.Device | jax.sharding.Sharding
Arguments = tuple[PyTree, ...]
Keywords = Mapping[str, PyTree]
TracedCall = Callable[[PyTree, Arguments, Keywords], None]
"""`call(state, args, kwargs)` runs a model, for a tracer to watch."""


class FrontEnd(Protocol):
    """Lists a model's analog layers, replaces them, and gives them keys.

    Only `crossbars` and `with_crossbars` must be written. The other methods' defaults suit a model
    that is an immutable pytree with no mode, and that is passed a key with each call.
    """

    def crossbars(self, model: PyTree, *, required: bool = True) -> Crossbars:
        """Return each analog layer's crossbar by path. If `required`, raise when there is none."""

    def with_crossbars(self, model: M, changed: Crossbars) -> M:
        """Return a new model in which the layers at these paths have these crossbars."""

    def with_overrides(self, model: M, changed: Crossbars) -> M:
        """Return the model with these crossbars' overrides. A mutable model changes in place."""
        return self.with_crossbars(model, changed)

    def biases(self, model: PyTree) -> Mapping[str, Array | None]:
        """Return each analog layer's bias by path, whether that bias is analog or digital."""
        return {path: crossbar.bias for path, crossbar in self.crossbars(model).items()}

    def with_biases(self, model: M, changed: Mapping[str, Array]) -> M:
        """Return a new model with other digital biases. By default layers have none."""
        return model

    def key_argument(self, key: K) -> tuple[K, ...]:
        """Return `(key,)` if users' functions of the model are passed a key, and otherwise `()`."""
        return (key,)

    def with_streams(self, model: M, key: Array | None, only_missing: bool = False) -> M:
        """Return the model with new streams of noise from `key`, if its layers keep streams.

        With `only_missing`, a layer that has a stream keeps it.
        """
        return model

    def as_function(self, model: PyTree, key: Array) -> Callable[..., object] | None:
        """Return the model as a function of a batch, or None if the user must say how it runs."""
        return None

    def without_key(self, apply: Callable[..., object], key: Array) -> Callable[..., object]:
        """Return a user's `apply` as a function of `(model, *batch)`, if it also wants a key."""
        return apply

    def evaluate(self, model: PyTree) -> None:
        """Put all of a model in evaluation mode, in place, if the model keeps a mode."""
        return None

    def for_inference(self, model: M) -> M:
        """Return the model with its analog layers in evaluation mode. Refuse one that trains."""
        return model

    def moved(self, model: M, device: Destination) -> M:
        """Return the model on a JAX device or a sharding."""
        moved: M = jax.device_put(model, device)
        return moved

    def network(self, code: object, model: PyTree) -> "Network":
        """Return the model together with the code that runs it, such as a Linen module."""
        raise TypeError(f"model is {checks.describe(code)}; use the module, and then its variables")


class Inventory(NamedTuple):
    """A network's weights, as a summary counts them.

    Attributes:
        crossbars: The crossbar of each analog layer, by path.
        digital: The shape of each other weight matrix, by path.
        parameters: The number of the digital model's parameters. A kernel that several analog
            layers share counts once for each, since it lies on each one's tiles.
    """

    crossbars: Crossbars
    digital: dict[str, tuple[int, ...]]
    parameters: int


class Network(Protocol):
    """A model together with its code, for the operations that also look at its digital parts."""

    @property
    def model(self) -> PyTree:
        """The model as its front end takes it. A call may change it without harm to the user's."""

    def inventory(self) -> Inventory:
        """Return the analog and the digital weights."""

    def inputs(self, args: Arguments) -> Arguments:
        """Return the arguments that are the network's inputs, among those after its model."""
        return args

    def call(self, model: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Run the code on `model`, with the arguments that the user gave."""

    def traceable(self, crossbars: Crossbars) -> tuple[TracedCall, PyTree]:
        """Return a pure function that runs the model on these crossbars, and its state."""


class LayeredNetwork(Network, Protocol):
    """A network that is made of modules, so that PyTorch's weights can be matched with its own."""

    def describe(self) -> state_dicts.Model:
        """Return the modules, parameters and batch statistics, as a state dict needs them."""

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> PyTree:
        """Return the model with other values of some parameters and batch statistics, by path."""


class TileFrontEnd(FrontEnd):
    """The front end of a bare tile, an `AnalogMatrix`, or a container of those."""

    def crossbars(self, model: PyTree, *, required: bool = True) -> Crossbars:
        return tile_crossbars.crossbars(model)

    def with_crossbars(self, model: M, changed: Crossbars) -> M:
        return tile_crossbars.with_crossbars(model, changed)

    def as_function(self, model: PyTree, key: Array) -> Callable[..., object] | None:
        if isinstance(model, AnalogMatrix):
            return model.with_key(key).__matmul__
        if isinstance(model, TileState):
            return functools.partial(bare_tile.forward, key, model)
        return None


_BY_NODE_TYPE: dict[type, FrontEnd] = {}


def register(node_type: type, front_end: FrontEnd) -> None:
    """Make `front_end` serve each model that is or contains a node of this type, and such code."""
    _BY_NODE_TYPE[node_type] = front_end


register(TileState, TileFrontEnd())


def front_end_of(model: PyTree) -> FrontEnd:
    """Return the front end of a model. Flax is imported only for its own models."""
    if front_end := _by_nodes(model):
        return front_end
    if isinstance(model, Mapping):  # Linen's variables have no type of their own.
        return _linen()
    raise TypeError(
        f"model is a {type(model).__name__}; use an NNX module, a TileState, the params of"
        " ja.convert, or in Linen the variables"
    )


def network_of(code: object, args: Arguments) -> tuple[Network, Arguments]:
    """Return the network that the call `code(*args)` runs, and the arguments that are its inputs.

    An NNX module is both code and model. Any other code takes its model as the first argument.
    """
    if is_nnx(code):
        return front_end_of(code).network(code, code), args
    model = args[0] if args else None
    front_end = _BY_NODE_TYPE.get(type(code)) or _by_nodes(model) or _linen()
    return front_end.network(code, model), args[1:]


def is_nnx(model: PyTree) -> bool:
    """Return whether a model is an NNX module, or a container of some."""
    return "flax.nnx" in sys.modules and _contains(model, sys.modules["flax.nnx"].Module)


def _by_nodes(model: PyTree) -> FrontEnd | None:
    if is_nnx(model):
        from jaxanalog._src.frontends.nnx.nnx_front_end import NNXFrontEnd

        return NNXFrontEnd()
    kinds = reversed(_BY_NODE_TYPE.items())  # A subclass is registered after its base.
    return next((found for kind, found in kinds if _contains(model, kind)), None)


def _linen() -> FrontEnd:
    from jaxanalog._src.frontends.linen.linen_front_end import LinenFrontEnd

    return LinenFrontEnd()


def _contains(model: PyTree, kind: type) -> bool:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)

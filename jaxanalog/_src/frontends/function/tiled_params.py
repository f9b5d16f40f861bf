"""The parameters of a converted function, in which each analog array has become a `TiledWeight`."""

import dataclasses
from collections.abc import Callable
from typing import TypeGuard, TypeVar

import jax
from jax import Array
from jax.tree_util import PyTreeDef

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.model.conversion import kernel_placement
from jaxanalog._src.read.analog_weight import AnalogWeight, layer_placement
from jaxanalog._src.read.crossbar import Crossbar, Placement
from jaxanalog._src.tile.tile_state import TileState, crossbar_of, with_crossbar
from jaxanalog._src.traces.paths import content, is_wrapper

P = TypeVar("P")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TiledWeight(TileState):
    """One of a function's parameters on its tiles, with the fields of a `ja.tile.TileState`.

    `weights` has the parameter's own axes, whichever of them are the tiles' rows.

    Attributes:
        shape: The parameter's shape. `weights` has more axes if the function splits one of these
            into rows and columns.
        box: The structure of what was around the array, such as an `nnx.Param`, or None.
    """

    shape: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    box: PyTreeDef | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, crossbar: Crossbar, parameter: PyTree) -> "TiledWeight":
        """Return what takes a parameter's place once it lies on a crossbar."""
        shape = content(parameter).shape
        box = jax.tree.structure(parameter) if is_wrapper(parameter) else None
        bare = cls(
            AnalogWeight(crossbar.kernel), None, crossbar.placement.tile, None, shape=shape, box=box
        )
        return with_crossbar(bare, crossbar)

    def __repr__(self) -> str:
        return f"TiledWeight({self.shape}{', programmed' if self.memory else ''})"

    def __jax_array__(self) -> Array:
        raise TypeError(
            "an analog weight is being used digitally; call the apply that ja.convert returned, or"
            " take the arrays with ja.to_digital(params)"
        )

    @property
    def placement(self) -> Placement:
        return dataclasses.replace(
            layer_placement(self.kernel), tile=self.config, memory=self.memory
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A leaf that is no array, such as an activation function, hidden from jit and from optax."""

    value: object


def is_tiled(node: object) -> TypeGuard[TiledWeight]:
    """Return whether a node of the parameters lies on tiles."""
    return isinstance(node, TiledWeight)


def path_of(keys: tuple[object, ...]) -> str:
    """Return the path of a leaf, such as "layers/0/weight"."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def map_weights(function: Callable[[str, TiledWeight], object], params: PyTree) -> PyTree:
    """Return the parameters with `function(path, weight)` for each weight, and no `Static`."""

    def one(keys: tuple[object, ...], node: object) -> object:
        if is_tiled(node):
            array = function(path_of(keys), node)
            return array if node.box is None else jax.tree.unflatten(node.box, [array])
        return node.value if isinstance(node, Static) else node

    return jax.tree.map_with_path(
        one, params, is_leaf=lambda n: isinstance(n, TiledWeight | Static)
    )


def is_unit(node: object) -> bool:
    """Return whether a node is one parameter: a weight on tiles, or a Flax wrapper of an array."""
    return is_tiled(node) or is_wrapper(node)


def by_path(params: PyTree) -> dict[str, PyTree]:
    """Return each parameter by its path. That is a leaf, or a node for which `is_unit` holds."""
    found = {}
    for keys, node in jax.tree.leaves_with_path(params, is_leaf=is_unit):
        if path_of(keys) in found:
            raise ValueError(f"two parameters have the path {path_of(keys)!r}; rename one")
        found[path_of(keys)] = node
    return found


def weights_in(params: PyTree) -> dict[str, TiledWeight]:
    """Return the parameters that lie on tiles, by path."""
    return {path: node for path, node in by_path(params).items() if is_tiled(node)}


def to_digital(params: P) -> P:
    """Return the parameters of `ja.convert` as the original function takes them.

    Learned scales, clips and adapters move into the weights. Programmed ones give their targets.

    >>> import jax.numpy as jnp, jaxanalog as ja
    >>> _, params = ja.convert(lambda w, x: x @ w, ja.TileConfig(), jnp.eye(2), jnp.ones(2))
    >>> ja.to_digital(params).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    if not weights_in(params):
        raise TypeError(f"params is {checks.describe(params)}; use those that ja.convert returned")
    digital: P = map_weights(digital_array, params)
    return digital


def digital_array(path: str, weight: TiledWeight) -> Array:
    """Return the array with which the digital function computes what a weight's tiles do."""
    return kernel_placement.digital(crossbar_of(weight))[0].reshape(weight.shape)

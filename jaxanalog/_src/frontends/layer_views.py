"""A model's analog layers and their tiles, as plain records that users read and replace."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.front_end import front_end_of
from jaxanalog._src.frontends.weight_access import checked_like, get_weights, set_weights
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.model import reconfiguration
from jaxanalog._src.model.conductance_maps import places
from jaxanalog._src.model.conversion.kernel_placement import digital
from jaxanalog._src.model.programming import named
from jaxanalog._src.read.crossbar import Crossbar
from jaxanalog._src.read.tile_config import TileConfig, check_tile

M = TypeVar("M")


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """An analog layer, as `layers` gives it. Arrays start with the axes of any stacked layers.

    Attributes:
        kernel: The kernel of the layer's digital twin: learned output scales are multiplied in.
        bias: The digital twin's bias, or None if the layer has no bias.
        tile: The config of the layer's tiles.
        memory: The memory that the layer is programmed into, or None.

    >>> import jaxanalog as ja
    >>> layer = ja.models.layers(ja.tile.init(None, jnp.eye(2)))[""]
    >>> layer.kernel.shape, layer.bias, layer.memory
    ((2, 2), None, None)
    """

    kernel: Array
    bias: Array | None
    tile: TileConfig
    memory: Memory | None

    def replace(self, **changes: object) -> Self:
        """Return this record with another `kernel`, `bias` or `tile`, for `map_layers`."""
        _check_fields(changes, ["kernel", "bias", "tile"])
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, eq=False)
class Tile:
    """One tile of a layer, with all its slices. Arrays start with the axes of any stacked layers.

    Attributes:
        layer: The layer's path.
        rows: The tile's rows of the layer's matrix, in which an analog bias is the last row.
        columns: The tile's columns of that matrix.
        weights: That part of the matrix, `[inputs, outputs]`, in the units of `get_weights`.
        device_weights: The weights that the devices are meant to hold, after any weight scaling.
            With slicing they are `[slices, inputs, outputs]`, and any offset column is the first.
        config: The tile's config.

    >>> import jaxanalog as ja
    >>> state = ja.tile.init(None, jnp.ones((3, 2)), ja.TileConfig(max_inputs=2))
    >>> tile = ja.models.tiles(state)["tile_1_0"]
    >>> tile.rows, tile.weights.shape
    (slice(2, 3, None), (1, 2))
    """

    layer: str
    rows: slice
    columns: slice
    weights: Array
    device_weights: Array
    config: TileConfig

    def replace(self, **changes: object) -> Self:
        """Return this record with other `weights`, for `map_tiles`."""
        _check_fields(changes, ["weights"])
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


Record = TypeVar("Record", Layer, Tile)


def _check_fields(names: Iterable[str], replaceable: list[str]) -> None:
    for name in names:
        checks.choice("the field to replace", name, options=replaceable)


def layers(model: PyTree) -> dict[str, Layer]:
    """Return the analog layers by path, such as "blocks/0/mlp". A shared layer has its first path.

    >>> import jaxanalog as ja
    >>> list(ja.models.layers({"encoder": ja.tile.init(None, jnp.eye(2))}))
    ['encoder']
    """
    crossbars, weights = front_end_of(model).crossbars(model), get_weights(model)
    return {
        path: Layer(*weights[path], crossbar.placement.tile, crossbar.placement.memory)
        for path, crossbar in crossbars.items()
    }


def tiles(model: PyTree) -> dict[str, Tile]:
    """Return all tiles by name, such as "blocks/0/mlp/tile_1_0": layer, row and column of tiles.

    >>> import jaxanalog as ja
    >>> list(ja.models.tiles(ja.tile.init(None, jnp.ones((3, 2)), ja.TileConfig(max_inputs=2))))
    ['tile_0_0', 'tile_1_0']
    """
    found = {}
    for path, crossbar in front_end_of(model).crossbars(model).items():
        matrix, device_matrix = _matrix(crossbar), crossbar.over_stack(_device_matrix)
        parts = {name: device_matrix[place] for name, place in places(path, crossbar)}
        config = crossbar.placement.tile
        for name, (_, rows, columns) in places(path, crossbar, by_slice=False):
            if config.slicing:
                numbers = range(len(config.slicing.levels))
                parts[name] = jnp.stack([parts[f"{name}/slice_{k}"] for k in numbers], -3)
            found[name] = Tile(path, rows, columns, matrix[..., rows, columns], parts[name], config)
    return found


def _matrix(crossbar: Crossbar) -> Array:
    """Return the digital twin's weights, `[*stack, inputs, outputs]`, with any analog bias."""
    kernel, bias = digital(crossbar)
    twin = dataclasses.replace(crossbar.as_stored, kernel=kernel, bias=bias)
    matrix: Array = twin.over_stack(lambda layer: layer.matrix)
    return matrix


def _device_matrix(crossbar: Crossbar) -> Array:
    """Return one layer's device weights as a matrix, with its slices side by side."""
    return crossbar.placement.wide_layout.from_tiles(crossbar.wide_weights)


def map_layers(
    function: Callable[[str, Layer], Layer | None], model: M, *, key: Array | None = None
) -> M:
    """Return the model with each layer as `function(name, layer)` gives it. None changes nothing.

    New weights act as in `set_weights`, and a new tile, with `key`, as in `ja.inference.configure`.

    >>> import jaxanalog as ja
    >>> def negated(name, layer):
    ...     return layer.replace(kernel=-layer.kernel)
    >>> ja.models.map_layers(negated, ja.tile.init(None, jnp.ones((1, 2)))).weights.tolist()
    [[-1.0, -1.0]]
    """
    old = layers(model)
    new = _mapped(function, old, Layer)
    weights = {
        path: (layer.kernel, layer.bias)
        for path, layer in new.items()
        if layer.kernel is not old[path].kernel or layer.bias is not old[path].bias
    }
    model = set_weights(model, weights)
    front_end = front_end_of(model)
    changed: dict[str, Crossbar] = {}
    for path, crossbar in front_end.crossbars(model).items():
        if path in new and check_tile(f"tile of {named(path)}", new[path].tile) != old[path].tile:
            changed |= reconfiguration.configure({path: crossbar}, new[path].tile, key)
    model = front_end.with_crossbars(model, changed) if changed else model
    return front_end.with_streams(model, key, only_missing=True)


def map_tiles(function: Callable[[str, Tile], Tile | None], model: M) -> M:
    """Return the model with each tile as `function(name, tile)` gives it. None changes nothing.

    New weights act on the tile's layer as in `set_weights`.

    >>> import jaxanalog as ja
    >>> def with_dead_tile(name, tile):
    ...     return tile.replace(weights=0 * tile.weights) if name == "tile_1_0" else None
    >>> state = ja.tile.init(None, jnp.ones((3, 2)), ja.TileConfig(max_inputs=2))
    >>> ja.models.map_tiles(with_dead_tile, state).weights.tolist()
    [[1.0, 1.0], [1.0, 1.0], [0.0, 0.0]]
    """
    crossbars, old_tiles = front_end_of(model).crossbars(model), tiles(model)
    matrices: dict[str, Array] = {}
    for name, new in _mapped(function, old_tiles, Tile).items():
        if new.weights is not (old := old_tiles[name]).weights:
            matrix = matrices[old.layer] if old.layer in matrices else _matrix(crossbars[old.layer])
            part = checked_like(f"weights of {name}", new.weights, old.weights)
            matrices[old.layer] = matrix.at[..., old.rows, old.columns].set(part)
    changed = {
        p: crossbars[p].as_stored.over_stack(Crossbar.with_matrix, m) for p, m in matrices.items()
    }
    return set_weights(model, {path: (c.kernel, c.bias) for path, c in changed.items()})


def _mapped(
    function: Callable[[str, Record], Record | None], records: dict[str, Record], kind: type[Record]
) -> dict[str, Record]:
    """Return the results of a user's function on each record, checked, and without the Nones."""
    checks.function("function", function, arguments=("name", kind.__name__.lower()))
    example = f"None, or the {kind.__name__} as its replace method gives it"
    results = {name: function(name, record) for name, record in records.items()}
    return {
        name: checks.instance(f"the result for {named(name)}", new, kind=kind, example=example)
        for name, new in results.items()
        if new is not None
    }

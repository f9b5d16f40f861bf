"""A model's analog layers and their tiles, as plain records."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.frontends.adapters import adapter_of, is_nnx
from jaxanalog._src.frontends.weight_access import fitting, get_weights, set_weights
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.model import reconfiguration
from jaxanalog._src.model.conductance_maps import places
from jaxanalog._src.model.conversion.kernel_placement import digital
from jaxanalog._src.model.programming import named
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.crossbar.tile_config import TileConfig, check_tile

M = TypeVar("M")


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """An analog layer. Arrays start with the axes of any stacked layers.

    Attributes:
        kernel: As `get_weights` gives it.
        bias: Likewise, or None.
        tile: The config of its tiles.
        memory: What it has been programmed into, if it has.
    """

    kernel: Array
    bias: Array | None
    tile: TileConfig
    memory: Memory | None

    def replace(self, **changes: Any) -> Self:
        """Return it with another `kernel`, `bias` or `tile`."""
        return _replaced(self, changes, ["kernel", "bias", "tile"])


@dataclasses.dataclass(frozen=True, eq=False)
class Tile:
    """One tile of a layer, with any slices of it. Arrays start with the axes of any stacked layers.

    Attributes:
        layer: The layer's name.
        rows: Its rows of the layer's matrix, of which an analog bias is the last.
        columns: Its columns.
        weights: That part of the matrix, `[inputs, outputs]`, in the units of `get_weights`.
        device_weights: What its devices are meant to hold. With slicing it is
            `[slices, inputs, outputs]`, and any offset column is the first.
        config: Its config.
    """

    layer: str
    rows: slice
    columns: slice
    weights: Array
    device_weights: Array
    config: TileConfig

    def replace(self, **changes: Any) -> Self:
        """Return it with other `weights`."""
        return _replaced(self, changes, ["weights"])


def _replaced(record: Any, changes: dict[str, Any], options: list[str]) -> Any:
    for name in changes:
        checks.choice("the field to replace", name, options=options)
    return dataclasses.replace(record, **changes)


def layers(model: Any) -> dict[str, Layer]:
    """Return the analog layers by path, such as "blocks/0/mlp". A shared one has its first."""
    crossbars, weights = adapter_of(model).crossbars(model), get_weights(model)
    return {
        p: Layer(*weights[p], c.placement.tile, c.placement.memory) for p, c in crossbars.items()
    }


def _matrix(crossbar: Crossbar) -> Array:
    return Crossbar(*digital(crossbar), crossbar.placement).over_stack(lambda one: one.matrix)


def _device_matrix(crossbar: Crossbar) -> Array:
    return crossbar.placement.wide_layout.from_tiles(crossbar.wide_weights)


def tiles(model: Any) -> dict[str, Tile]:
    """Return all tiles by name, such as "blocks/0/mlp/tile_1_0": layer, row and column of tiles."""
    found = {}
    for path, crossbar in adapter_of(model).crossbars(model).items():
        weights, held = _matrix(crossbar), crossbar.over_stack(_device_matrix)
        parts = {name: held[place] for name, place in places(path, crossbar)}
        config = crossbar.placement.tile
        for name, (_, rows, columns) in places(path, crossbar, by_slice=False):
            if config.slicing:
                numbers = range(len(config.slicing.levels))
                parts[name] = jnp.stack([parts[f"{name}/slice_{k}"] for k in numbers], -3)
            own = weights[..., rows, columns]
            found[name] = Tile(path, rows, columns, own, parts[name], config)
    return found


def _mapped(function: Any, records: dict[str, Any], kind: type) -> dict[str, Any]:
    """Return the records that a function gives, where it gives any."""
    checks.function("function", function, arguments=("name", kind.__name__.lower()))
    example = f"None, or the {kind.__name__} as its replace method gives it"
    results = {name: function(name, record) for name, record in records.items()}
    return {
        name: checks.instance(f"the result for {named(name)}", new, kind=kind, example=example)
        for name, new in results.items()
        if new is not None
    }


def map_layers(
    function: Callable[[str, Layer], Layer | None], model: M, *, key: Array | None = None
) -> M:
    """Return the model with each layer as `function(name, layer)` gives it. None changes nothing.

    New weights act as in `set_weights`, and a new tile, with `key`, as in `ja.inference.configure`.
    """
    old = layers(model)
    new = _mapped(function, old, Layer)
    is_set = {
        p: (n.kernel is not old[p].kernel or n.bias is not old[p].bias) for p, n in new.items()
    }
    model = set_weights(model, {p: (n.kernel, n.bias) for p, n in new.items() if is_set[p]})
    adapter = adapter_of(model)
    changed: dict[str, Crossbar] = {}
    for path, crossbar in adapter.crossbars(model).items():
        if path in new and check_tile(f"tile of {named(path)}", new[path].tile) != old[path].tile:
            changed |= reconfiguration.configure({path: crossbar}, new[path].tile, key)
    model = adapter.with_crossbars(model, changed) if changed else model
    return adapter.with_streams(model, key, only_missing=True) if is_nnx(model) else model


def map_tiles(function: Callable[[str, Tile], Tile | None], model: M) -> M:
    """Return the model with each tile as `function(name, tile)` gives it. None changes nothing.

    New weights act on the tile's layer as in `set_weights`.
    """
    crossbars, old = adapter_of(model).crossbars(model), tiles(model)
    matrices: dict[str, Array] = {}
    for name, new in _mapped(function, old, Tile).items():
        if new.weights is not (was := old[name]).weights:
            matrix = matrices[was.layer] if was.layer in matrices else _matrix(crossbars[was.layer])
            part = fitting(f"weights of {name}", new.weights, was.weights)
            matrices[was.layer] = matrix.at[..., was.rows, was.columns].set(part)
    changed = {p: crossbars[p].over_stack(Crossbar.with_matrix, m) for p, m in matrices.items()}
    return set_weights(model, {path: (c.kernel, c.bias) for path, c in changed.items()})

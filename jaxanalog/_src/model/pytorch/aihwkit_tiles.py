"""Putting the tiles in aihwkit's state dict together again.

A layer's entries lie under "analog_module", and if it has several tiles under "array.i.j" there,
for input tile `i` and output tile `j`. A tile's weights are in device units, `[outputs, inputs]`.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxanalog._src.model.pytorch.sources import as_array

_KEY = re.compile(r"(|.*\.)analog_module\.(?:array\.(\d+)\.(\d+)\.)?(.+)")
_WEIGHTS = ("analog_tile_state.analog_tile_weights", "tile.weight", "shared_weights")
_FACTORS = ("mapping_scales", "out_scaling_alpha", "alpha")


class Tiled(NamedTuple):
    """An analog layer's matrix, with any analog bias as its last column, and its input ranges."""

    matrix: np.ndarray
    ranges: np.ndarray | None

    def split(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the weight in PyTorch's shape, if it fits that, and the analog bias."""
        rows, columns = shape[0], int(np.prod(shape[1:]))
        if self.matrix.shape == (rows, columns + 1):
            # Its input of 1 is in units of the range.
            bias = self.matrix[:, -1] * (1 if self.ranges is None else self.ranges[-1])
            return self.matrix[:, :-1].reshape(shape), bias
        return self.matrix.reshape(
            shape if self.matrix.shape == (rows, columns) else self.matrix.shape
        ), None


def untiled(entries: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict in which each analog layer has one "weight", a `Tiled`."""
    result: dict[str, Any] = {}
    layers: dict[str, dict[tuple[int, int], dict[str, Any]]] = {}
    for key, value in entries.items():
        if (found := _KEY.fullmatch(key)) is None:
            result[key] = value
        elif found[4] == "bias":
            result[f"{found[1]}bias"] = value
        elif value is not None:
            place = (int(found[2] or 0), int(found[3] or 0))
            layers.setdefault(found[1], {}).setdefault(place, {})[found[4]] = value
    return result | {f"{layer}weight": _joined(layer, tiles) for layer, tiles in layers.items()}


def _joined(layer: str, tiles: dict[tuple[int, int], dict[str, Any]]) -> Tiled:
    rows, columns = (max(place[axis] for place in tiles) + 1 for axis in (0, 1))
    grid = [[tiles.get((i, j), {}) for i in range(rows)] for j in range(columns)]
    name = f"{layer}analog_module"
    parts = [[_weights(name, tile) for tile in line] for line in grid]
    try:
        matrix = np.block(parts)
    except ValueError:
        raise ValueError(f"{name} has tiles that do not fit together; save it again") from None
    if any("input_range" not in tile for line in grid for tile in line):
        return Tiled(matrix, None)
    ranges = [[abs(as_array(name, tile["input_range"]).item()) for tile in line] for line in grid]
    return Tiled(matrix, np.max(ranges, 0))


def _weights(name: str, tile: dict[str, Any]) -> np.ndarray:
    key = next((key for key in _WEIGHTS if key in tile), None)
    if key is None:
        raise ValueError(f"{name} has a tile without {_WEIGHTS[0]}; keep the nested entries")
    weights = as_array(f"{name}.{key}", tile[key])
    for factor in _FACTORS:
        if factor in tile:
            weights = weights * as_array(f"{name}.{factor}", tile[factor]).reshape(-1, 1)
    return weights

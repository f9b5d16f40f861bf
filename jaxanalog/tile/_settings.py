"""How a tile is read: its periphery in each direction, and its size."""

import dataclasses
from typing import Any

from jaxanalog import _checks
from jaxanalog._config import Config, setting
from jaxanalog._layout import Layout
from jaxanalog._reads.config import IO, check_io, is_random


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TileConfig(Config):
    """How a layer's kernel is read. `TileConfig()` is ideal, and of unlimited size.

    A larger kernel is split evenly over the fewest tiles. Each has its own converters, noise
    and pulse trains, and their outputs are added digitally.

    Attributes:
        forward: The periphery of `x @ w`.
        backward: The periphery of `d @ w.T`, whose inputs are the errors.
        max_inputs: The most rows of a tile.
        max_outputs: The most columns of a tile.
        analog_bias: Keep a layer's bias on the tiles, as a last row whose input is 1.
    """

    forward: IO = setting(IO(), check_io)
    backward: IO = setting(IO(), check_io)
    max_inputs: int | None = setting(None, _checks.integer, at_least=1)
    max_outputs: int | None = setting(None, _checks.integer, at_least=1)
    analog_bias: bool = setting(False, _checks.flag)


def check_tile(name: str, value: Any) -> TileConfig:
    """Return `value` if it is a `TileConfig`."""
    example = "ja.TileConfig(...) or a preset, such as ja.presets.training_tile"
    return _checks.instance(name, value, kind=TileConfig, example=example)


def needs_key(tile: TileConfig) -> bool:
    """Return whether a read in either direction draws random numbers."""
    return is_random(tile.forward) or is_random(tile.backward)


def layout_of(tile: TileConfig, shape: tuple[int, ...], groups: int = 1) -> Layout:
    """Return how a kernel of this shape lies on the tiles."""
    return Layout.of(shape, groups, tile.max_inputs, tile.max_outputs)

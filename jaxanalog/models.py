"""Operations on all of a model's analog layers.

A `model` is an NNX module, Linen's variables, the parameters of `ja.convert`, a
`ja.tile.TileState`, or a list, tuple or dict of modules or of tiles. A function that changes one
returns a new one of the same kind.

>>> import jax.numpy as jnp, jaxanalog as ja
>>> model = {"first": ja.tile.init(None, jnp.ones((3, 2)), ja.TileConfig(max_inputs=2))}
>>> model = ja.models.map_layers(lambda name, layer: layer.replace(kernel=-layer.kernel), model)
>>> {name: tile.weights.tolist() for name, tile in ja.models.tiles(model).items()}
{'first/tile_0_0': [[-1.0, -1.0], [-1.0, -1.0]], 'first/tile_1_0': [[-1.0, -1.0]]}
"""

from jaxanalog._src.frontends.function.generation import generate
from jaxanalog._src.frontends.jax_devices import device, to_device
from jaxanalog._src.frontends.layer_views import Layer, Tile, layers, map_layers, map_tiles, tiles
from jaxanalog._src.frontends.weight_access import get_weights, remap, reset, set_weights

__all__ = [
    "Layer",
    "Tile",
    "device",
    "generate",
    "get_weights",
    "layers",
    "map_layers",
    "map_tiles",
    "remap",
    "reset",
    "set_weights",
    "tiles",
    "to_device",
]

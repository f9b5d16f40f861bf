"""Crossbar tiles as pure functions: the key comes first, then the state.

>>> import jax, jax.numpy as jnp, jaxanalog as ja
>>> keys = jax.random.split(jax.random.key(0), 3)
>>> hardware = ja.presets.training_tile, ja.presets.gokmen_vlasov
>>> state = ja.tile.init(keys[0], jnp.zeros((4, 3)), *hardware)
>>> x = jnp.ones((8, 4))
>>> error = ja.tile.forward(keys[1], state, x) - 1.0
>>> state = ja.tile.update(keys[2], state, x, error, 0.01)
>>> bool(state.weights.mean() > 0)
True
"""

from jaxanalog._src.tile.bare_tile import backward, forward, init, mvm, update
from jaxanalog._src.tile.tile_crossbars import drift, program
from jaxanalog._src.tile.tile_state import TileState

__all__ = ["TileState", "backward", "drift", "forward", "init", "mvm", "program", "update"]

"""Looking inside trained devices, and working on them by hand.

A `chip` is a `ja.tile.TileState` with a device, or a pair `(params, opt_state)`. In NNX the pair
can be `(model, optimizer)`. Functions that change a chip return a new one of the same form. `path`
names a parameter, such as "encoder/0/kernel", and can be left out if there is only one.

>>> import jax, jax.numpy as jnp, jaxanalog as ja
>>> chip = ja.tile.init(jax.random.key(0), jnp.ones((1, 2)), device=ja.devices.SoftBounds())
>>> chip = ja.probe.set_hidden(chip, {"w_max": jnp.array([[0.5, 2.0]])})
>>> chip.weights
Array([[0.5, 1. ]], dtype=float32)
"""

from jaxanalog._src.tile.probe.handling import age, reset, set_weights
from jaxanalog._src.tile.probe.hidden_state import hidden, paths, pulse_counts, set_hidden
from jaxanalog._src.tile.probe.measuring import read_weights, write_verify

__all__ = [
    "age",
    "hidden",
    "paths",
    "pulse_counts",
    "read_weights",
    "reset",
    "set_hidden",
    "set_weights",
    "write_verify",
]

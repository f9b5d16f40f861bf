"""Looking inside trained devices, and working on them by hand.

Each function takes the owner of the devices as its argument `chip`. That is a `ja.tile.TileState`
with a device, or a pair `(params, opt_state)`, which in NNX can be `(model, optimizer)`. A function
that changes devices returns a new owner of the same form. `path` names a parameter, such as
"encoder/0/kernel", and can be left out if there is only one.

>>> import jax, jax.numpy as jnp, jaxanalog as ja
>>> tile = ja.tile.init(jax.random.key(0), jnp.ones((1, 2)), device=ja.devices.ConstantStep())
>>> tile = ja.probe.set_hidden(tile, {"w_max": jnp.array([[0.5, 2.0]])})
>>> tile.weights
Array([[0.5, 1. ]], dtype=float32)
"""

from jaxanalog._src.tile.probe.hidden_state import (
    age,
    hidden,
    paths,
    pulse_counts,
    reset,
    set_hidden,
    set_weights,
)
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

"""A user's device, with a parameter and a hidden state of its own."""

import dataclasses

import jax
import jax.numpy as jnp

import jaxanalog as ja


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wearing(ja.devices.Device):
    endurance: float = 1e4
    endurance_variation: float = 0.0

    def parameters(self, key, shape):
        spread = jnp.exp(self.endurance_variation * jax.random.normal(key, shape))
        return {"endurance": self.endurance * spread}

    def hidden_states(self):
        return {"cycles": 0.0}

    def response(self, w, own):
        left = jnp.exp(-own["cycles"] / own["endurance"])
        return own["step_up"] * left, -own["step_down"] * left

    def advance(self, w, own, is_up):
        return {"cycles": own["cycles"] + 1}

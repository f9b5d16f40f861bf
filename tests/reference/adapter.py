"""jaxanalog behind the reference suite's `Tile`, through public names alone."""

import functools

import jax
import numpy as np
import optax

import jaxanalog as ja

forward, backward = (
    jax.jit(f, static_argnames="training") for f in (ja.tile.forward, ja.tile.backward)
)
set_weights, split = (
    jax.jit(ja.probe.set_weights),
    jax.jit(lambda key: tuple(jax.random.split(key))),
)


@functools.partial(jax.jit, static_argnums=0)
def update(setup, params, opt_state, x, d, rate):
    tx = setup.optimizer(rate, key=jax.random.key(0))  # The state holds the key that counts.
    grads = ja.grad(lambda tile: (ja.tile.mvm(jax.random.key(0), tile, x) * d).sum())(params)
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


class Tile:
    def __init__(self, config, n_in, n_out, seed):
        self.setup, self.key = ja.aihwkit.from_dict(config), jax.random.key(seed)
        self.config = self.setup.tile.replace(max_inputs=None, max_outputs=None, analog_bias=False)
        params = ja.tile.init(self.key, np.zeros((n_in, n_out), "f"), self.config)
        self.training = False
        self.chip = params, self.setup.optimizer(1.0, key=self.next_key()).init(params)

    def next_key(self):
        self.key, key = split(self.key)
        return key

    def set_weights(self, w):
        if self.setup.memory:
            self.chip = self.tile().with_weights(w), self.chip[1]
            return
        # The protocol stores `w` in each device of a cell, and we set the weight that they sum to.
        cell = self.setup.device
        if isinstance(cell, ja.cells.Parallel):
            gains = [gain for _, gain in cell.members.values()]
            w = w * np.float32(gains[cell.first] if cell.choice == "fixed" else sum(gains))
        self.chip = set_weights(self.next_key(), self.chip, w)

    def get_weights(self):
        return self.chip[0].weights

    def tile(self):
        return self.chip[0]

    def forward(self, x):
        return forward(self.next_key(), self.tile(), x, training=self.training)

    def backward(self, d):
        return backward(self.next_key(), self.tile(), d, training=self.training)

    def set_training(self, training):
        self.training = training

    def program(self):
        self.chip = ja.tile.program(self.next_key(), self.tile(), self.setup.memory), self.chip[1]

    def drift(self, seconds):
        self.chip = ja.tile.drift(self.next_key(), self.tile(), seconds), self.chip[1]

    def update(self, x, d, lr):
        if self.ignores_silent_rows:  # Padding saves compiling for each size of batch.
            x, d = (np.pad(a, ((0, -len(a) % 192), (0, 0))) for a in (x, d))
        self.chip = update(self.setup, *self.chip, x, d, lr)

    @functools.cached_property
    def ignores_silent_rows(self):
        one_slot = self.setup.settings.get("pulses", ja.Pulses()).max_length == 1
        is_plain = self.setup.algorithm == "sgd" and isinstance(
            self.setup.device, ja.devices.Device
        )
        return one_slot and is_plain


make_tile = Tile

"""What must hold for every kind of layer once it is converted.

The tests run the quick checks on every kind, and the others on a few. Run this file for all.
"""

import itertools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import zoo
from flax import nnx
from support import KEY, assert_close, keys, normal

import jaxanalog as ja

KINDS = [*(("nnx", name) for name in zoo.NNX), *(("linen", name) for name in zoo.LINEN)]
NOISY = ja.TileConfig(forward=ja.IO(out_noise=0.05), input_range=ja.InputRange(initial=9.0))
DEVICE = ja.devices.ConstantStep(step=0.001, w_min=-4, w_max=4)


class Net(NamedTuple):
    """A model of either framework. In NNX `module` is None, and `state` is the model."""

    module: Any
    state: Any
    x: np.ndarray

    @classmethod
    def of(cls, framework, name):
        make, shape = (zoo.NNX if framework == "nnx" else zoo.LINEN)[name]
        x = normal(0, *shape)
        if framework == "nnx":
            return cls(None, randomised(nnx.eval_shape(lambda: make(nnx.Rngs(0)))), x)
        return cls(make(), randomised(jax.eval_shape(make().init, KEY, x)), x)

    def converted(self, tile):
        if self.module:
            return Net(*ja.linen.convert(self.module, tile, self.state, self.x), self.x)
        rules = [(nnx.Embed, tile)] * isinstance(self.state, zoo.TiedHead)
        return self._replace(state=ja.nnx.convert(self.state, tile, rngs=nnx.Rngs(1), rules=rules))

    def digital(self):
        if self.module:
            return Net(*ja.linen.to_digital(self.module, self.state), self.x)
        return self._replace(state=ja.nnx.to_digital(self.state))

    @property
    def params(self):
        return self.state["params"] if self.module else nnx.state(self.state, nnx.Param)

    def __call__(self, params, x, key=KEY):
        if self.module:
            return self.module.apply({**self.state, "params": params}, x, rngs={"noise": key})
        graph, _, rest = nnx.split(self.state, nnx.Param, ...)
        model = nnx.merge(graph, params, rest, copy=True)
        return (ja.inference.redraw(model, key=key) if key is not KEY else model)(x)

    def loss(self, params, x):
        y = self(params, x)
        return jnp.mean((y - normal(1, *y.shape)) ** 2)


def randomised(abstract):
    """Fill in arrays without compiling each initialiser."""
    seeds = itertools.count(2)

    def fill(leaf):
        if leaf.dtype == np.float32:
            return jnp.asarray(normal(next(seeds), *leaf.shape) / 2)
        return jnp.zeros(leaf.shape, leaf.dtype)

    return jax.tree.map(fill, abstract)


def check_ideal(net):
    """Outputs and gradients are the original's, and so is what `to_digital` returns."""
    analog = net.converted(ja.TileConfig(max_inputs=2, max_outputs=3, analog_bias=True))

    def results(net, value_and_grad):
        loss, grads = value_and_grad(net.loss, (0, 1))(net.params, net.x)
        return net(net.params, net.x), loss, jax.tree.leaves(ja.traces.dense(grads))

    def traced(loss, argnums):
        return ja.value_and_grad(loss, argnums, indirect="digital")

    found, expected = jax.jit(lambda: (results(analog, traced), results(net, jax.value_and_grad)))()
    assert_close(found, expected)
    back = analog.digital()
    assert type(back.module) is type(net.module)
    assert jax.tree.structure(back.state) == jax.tree.structure(net.state)
    chex.assert_trees_all_equal(back.params, net.params, strict=True)


def check_noisy(net):
    analog, exact = net.converted(NOISY), net(net.params, net.x)
    first, second = (jax.jit(analog.__call__)(analog.params, net.x, key) for key in keys(2))
    assert np.mean(first != second) > 0.9
    assert 0 < np.abs(first - exact).mean() < 1


def check_programmed(net):
    analog = net.converted(ja.TileConfig(weight_scaling=ja.WeightScaling(), analog_bias=True))
    if not net.module:
        analog.state.eval()
    api, front = (ja.linen, [analog.module]) if net.module else (ja.nnx, [])
    memory = ja.memories.PCM(compensation=None)
    chip = api.program(*front, analog.state, memory, key=KEY)
    old = api.drift(*front, chip, seconds=1e8, key=KEY)
    exact = net(net.params, net.x)
    errors = []
    for state in (chip, old):
        deployed = analog._replace(state=state)
        errors.append(
            np.std(jax.jit(deployed.__call__)(deployed.params, net.x) - exact) / np.std(exact)
        )
    assert 0 < errors[0] < 0.25
    assert errors[1] > 2 * errors[0]
    chex.assert_trees_all_equal(deployed.digital().params, net.params)


def check_trained(net):
    """Pulses move each kernel as gradient descent does, and the loss falls."""
    analog = net.converted(ja.TileConfig(max_inputs=4))
    tx = ja.optim.sgd(0.02, DEVICE, key=KEY)

    @jax.jit
    def step(params, state):
        loss, grads = ja.value_and_grad(analog.loss, indirect="digital")(params, net.x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, ja.traces.dense(grads)

    params, state, losses, descent = analog.params, tx.init(analog.params), [], []
    for _ in range(40):
        params, state, loss, grads = step(params, state)
        losses.append(loss)
        descent.append(np.concatenate([-0.02 * np.ravel(g) for g in jax.tree.leaves(grads)]))
    moves = zip(jax.tree.leaves(params), jax.tree.leaves(analog.params), strict=True)
    moved, exact = np.concatenate([np.ravel(a - b) for a, b in moves]), np.sum(descent, 0)
    assert 0 < np.linalg.norm(moved - exact) < 0.5 * np.linalg.norm(exact)
    assert losses[-1] < losses[0]


if __name__ == "__main__":
    for kind in KINDS:
        for check in (check_ideal, check_noisy, check_programmed, check_trained):
            check(Net.of(*kind))
        print(*kind, "holds", flush=True)
        jax.clear_caches()

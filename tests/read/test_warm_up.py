"""Input ranges that have not warmed up, the mode of a converted model, and ranges under pmap."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from support import KEY, assert_close, normal, refused

import jaxanalog as ja

RANGE = ja.InputRange(initial=3.0, learned=True, warm_up=100)
TILE = ja.TileConfig(forward=ja.IO(dac_bits=8, dac_bound=1), input_range=RANGE)
X = 10 * normal(0, 256, 8)


def linear(tile=TILE, seed=0):
    return ja.nnx.AnalogLinear(8, 4, tile=tile, use_bias=False, rngs=nnx.Rngs(seed))


def assert_follows(y, kernel, x=X):
    """The range holds every input, so the only error is that of the DAC's 254 steps."""
    step = np.clip(3, np.abs(x).max(), 4 * np.abs(x).max()) / 127
    error = np.std(y - x @ kernel) / np.sqrt((np.asarray(kernel) ** 2).sum(0).mean())
    assert error == pytest.approx(step / np.sqrt(12), rel=0.15)


@pytest.mark.parametrize("size", [1, 0.03, 1e-3])
def test_an_unset_range_follows_each_call_and_keeps_nothing(size):
    layer, x = linear(), size * X
    layer.eval()
    kernel = layer.kernel[...]
    assert_follows(layer(x), kernel, x)
    chip = ja.nnx.program(layer, ja.memories.CustomMemory(), key=KEY)
    assert_follows(chip(x), kernel, x)
    assert (layer.input_range[...], chip.input_range[...]) == (3, 3)
    state = ja.tile.init(None, kernel, TILE)
    assert_follows(ja.tile.forward(None, state, x, training=True), kernel, x)


def test_inputs_without_a_spread_and_pulses_are_not_clipped_either():
    layer, x = linear(), np.full((2, 8), 50, "f")
    assert_close(layer(x), x @ layer.kernel[...], 1e-4)
    state = ja.tile.init(KEY, jnp.zeros((8, 4)), TILE, ja.devices.Ideal())
    assert_close(ja.tile.update(KEY, state, X, X[:, :4], 1e-4).weights, -1e-4 * X.T @ X[:, :4])


@pytest.mark.parametrize("warm_up", [1, 3])
@pytest.mark.parametrize("tx", [optax.sgd(1e-4), optax.adamw(1e-2, weight_decay=0.1)])
def test_a_warm_up_that_is_lost_with_split_parameters_leaves_the_range_unset(tx, warm_up):
    tile = TILE.replace({"input_range.warm_up": warm_up})
    graph, params, rest = nnx.split(linear(tile), nnx.Param, ...)

    @jax.jit
    def step(params, rest, state):
        def loss(params):
            layer = nnx.merge(graph, params, rest, copy=True)
            return jnp.mean(layer(X) ** 2), nnx.split(layer, nnx.Param, ...)[2]

        grads, new = jax.grad(loss, has_aux=True)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), new, state

    state = tx.init(params)
    for _ in range(5):
        params, rest, state = step(params, rest, state)
    layer = nnx.merge(graph, params, rest)
    layer.eval()
    assert_follows(layer(X), layer.kernel[...])


@pytest.mark.parametrize("tx", [optax.adam(1e-2), optax.adamw(1e-2, weight_decay=0.1)])
def test_a_plain_linen_step_does_not_clip(tx):
    dense = ja.linen.AnalogDense(4, tile=TILE, use_bias=False)
    params = dense.init(KEY, X)["params"]

    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda params: jnp.mean(dense.apply({"params": params}, X) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(5):
        params, state = step(params, state)
    assert_follows(dense.apply({"params": params}, X), params["kernel"][...])


def test_a_layer_that_a_scan_broadcasts_does_not_clip():
    layer, xs = linear(), np.stack([X, X])
    nnx.scan(lambda layer, x: layer(x), in_axes=(None, 0), out_axes=0)(layer, xs)
    layer.eval()
    assert np.std(layer(X) - X @ layer.kernel[...]) < 0.5

    class Step(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            return carry, ja.linen.AnalogDense(4, tile=TILE, use_bias=False, name="dense")(x)

    module = nn.scan(Step, variable_broadcast="params", split_rngs={"params": False})()
    variables = module.init(KEY, 0.0, xs)
    (y, _), kernel = module.apply(variables, 0.0, xs)[1], variables["params"]["dense"]["kernel"]
    assert_follows(y, kernel[...])


def test_the_lanes_of_a_vmap_warm_up_as_one_batch_unless_each_has_its_own_layer():
    layer = linear()
    nnx.vmap(lambda layer, x: layer(x), in_axes=(None, 0))(layer, X)
    assert_close(layer.input_range[...], [3 * X.std(ddof=1)] * np.ones(1), 1e-4)

    def warmed(key, x):
        (layer := ja.nnx.AnalogLinear(8, 4, tile=TILE, rngs=nnx.Rngs(key)))(x)
        return layer.input_range[0]

    found = jax.vmap(warmed)(jax.random.split(KEY), np.stack([X, X / 10]))
    assert_close(found, 3 * X.std(ddof=1) * np.array([1, 0.1]), 1e-4)


def test_a_range_that_is_set_clips():
    layer = linear()
    layer.eval()
    by_hand = nnx.clone(layer)
    by_hand.input_range[...] = jnp.full(1, 0.7)
    ranges = {
        0.7: by_hand,
        2.0: ja.inference.configure(layer, {"input_range.initial": 2.0}),
        3.0: ja.inference.calibrate(layer, np.clip(X, -3, 3), inputs="max"),
    }
    for limit, one in ranges.items():
        assert_close(one(X), np.clip(X, -limit, limit) @ layer.kernel[...], 0.05)


@pytest.mark.parametrize("limit", [0.0625, 0.125, 0.33, 1.37, 2.99, 3.01, 12.3])
def test_so_does_any_that_is_typed_in(limit):
    layer = linear(TILE.replace(forward=ja.IO()))
    layer.eval()
    layer.input_range[...] = jnp.full(1, limit)
    assert_close(layer(X), np.clip(X, -limit, limit) @ layer.kernel[...], 1e-4)


@pytest.mark.parametrize("factor", [1 - 1e-7, 1 + 1e-6, 0.9951])
def test_a_nudge_from_weight_decay_or_an_average_sets_no_range(factor):
    dense, x = ja.linen.AnalogDense(4, tile=TILE, use_bias=False), 5 * np.eye(64, dtype="f")
    params = jax.tree.map(lambda a: factor * a, dense.init(KEY, x)["params"])
    assert_close(dense.apply({"params": params}, x), x @ params["kernel"][...], 1e-4)


def test_an_unset_range_has_no_hardware_gradient():
    state, options = ja.tile.init(None, jnp.eye(8), TILE), {"key": KEY, "data": [X]}
    with refused("input_range has not warmed up; call ja.inference.calibrate"):
        ja.design.gradients(lambda s, k, x: x.sum(), state, fields="input_range", **options)


def test_a_model_without_a_mode_trains_only_while_it_is_differentiated():
    digital = nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0)))
    digital.eval()
    tile = ja.TileConfig(weight_noise=ja.WeightNoise(additive=0.2), input_range=RANGE)
    model = ja.nnx.convert(digital, tile, rngs=nnx.Rngs(1))
    (layer,), read = model.layers, nnx.jit(lambda model, x: model(x))
    assert_close((model(X), read(model, X)), (digital(X),) * 2, 1e-4)
    nnx.grad(lambda model, x: read(model, x).sum(), argnums=1)(model, jnp.asarray(X))
    chip = ja.nnx.program(model, ja.memories.CustomMemory(), key=KEY)
    assert_close(chip(X), digital(X), 1e-4)
    assert (layer.input_range[...], layer.range_count[...]) == (3, 0)

    def error(model):
        return jnp.std(read(model, X) - digital(X))

    for differentiated in (nnx.value_and_grad, ja.nnx.value_and_grad):
        assert differentiated(error)(model)[0] > 1
    assert layer.input_range[0] == pytest.approx(3 * X.std(ddof=1), rel=1e-4)
    model.eval()
    assert nnx.value_and_grad(error)(model)[0] < 0.5  # That of clipping at 3 deviations.
    model.train()
    assert error(model) > 1


@pytest.mark.parametrize("is_differentiated", [False, True])
def test_under_pmap_only_replicas_with_equal_weights_share_their_ranges(is_differentiated):
    graph = nnx.graphdef(linear())
    states = jax.tree.map(lambda *a: jnp.stack(a), *(nnx.state(linear(seed=s)) for s in (0, 1, 0)))

    def warmed(state, x):
        layer = nnx.merge(graph, state)
        nnx.grad(lambda layer: layer(x).sum())(layer) if is_differentiated else layer(x)
        return layer.input_range[0]

    xs = np.stack([X, X / 10, X / 2])
    shared, own = 3 * xs[::2].std(ddof=1), 3 * xs[1].std(ddof=1)
    found = np.asarray(jax.pmap(warmed)(states, xs))
    assert_close(found, np.array([shared, own, shared]), 1e-4)
    assert found[0] == found[2]

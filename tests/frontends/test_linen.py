import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import serialization
from flax.training.train_state import TrainState
from support import KEY, assert_close, assert_uncorrelated, keys, normal, refused, running_sums

import jaxanalog as ja

TILE = ja.presets.training_tile
X = normal(0, 2, 5, 3)


class Cell(nn.Module):
    tile: ja.TileConfig

    @nn.compact
    def __call__(self, h, x):
        h = jnp.tanh(ja.linen.AnalogDense(h.shape[-1], tile=self.tile)(jnp.concatenate([x, h], -1)))
        return h, h


def recurrent(tile, **streams):
    return nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False, **streams})(tile)


@pytest.mark.parametrize(
    ("analog", "digital"),
    [
        (ja.linen.AnalogDense(4, tile=TILE.replace(analog_bias=True)), nn.Dense(4)),
        (ja.linen.AnalogConv(4, 3, tile=TILE), nn.Conv(4, 3)),
    ],
)
def test_twins_start_alike_and_read_each_others_files(analog, digital):
    ours, theirs = analog.init(KEY, X), digital.init(KEY, X)
    assert serialization.to_bytes(ours) == serialization.to_bytes(theirs)
    kernel = ours["params"]["kernel"]
    assert (kernel.shape, kernel.dtype) == (theirs["params"]["kernel"].shape, jnp.float32)
    np.testing.assert_array_equal(kernel, kernel[...])

    other = digital.init(keys(1)[0], X)
    loaded = serialization.from_bytes(ours, serialization.to_bytes(other))
    assert jax.tree.structure(loaded) == jax.tree.structure(ours)
    np.testing.assert_array_equal(
        *(analog.apply(v, X, rngs={"noise": KEY}) for v in (loaded, other))
    )


def test_noise_is_independent_between_layers_calls_and_scan_steps():
    tile = ja.TileConfig(forward=ja.IO(out_noise=0.1))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            first, second = (ja.linen.AnalogDense(40, tile=tile) for _ in range(2))
            _, steps = recurrent(tile, noise=True)(x, jnp.stack([x, x]))
            return first(x), first(x), second(x), *steps

    x = jnp.zeros((50, 40))
    variables = jax.tree.map(jnp.zeros_like, Model().init(KEY, x))
    first, again, second = (
        Model().apply(variables, x, rngs={"noise": k}) for k in keys(2)[np.r_[0, 0, 1]]
    )
    chex.assert_trees_all_equal(first, again)
    assert_uncorrelated(*first, *second)


def test_a_recurrent_network_trains_in_memory_and_compiles_once():
    model, h = recurrent(TILE, noise=True), jnp.zeros((32, 8))
    params = model.init(KEY, h, running_sums(0)[0])["params"]
    tx = ja.optim.sgd(optax.cosine_decay_schedule(0.2, 300), ja.presets.gokmen_vlasov, key=KEY)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    state = state.replace(params=ja.optim.settle(params, state.opt_state))

    def loss(params, model, xs, y, key):
        last, _ = model.apply({"params": params}, h, xs, rngs={"noise": key})
        return ((last[:, :1] - y) ** 2).mean()

    @jax.jit(donate_argnums=0)
    @chex.assert_max_traces(n=1)
    def step(state, xs, y):
        grads = ja.grad(loss)(state.params, model, xs, y, jax.random.fold_in(KEY, state.step))
        assert grads["AnalogDense_0"]["kernel"].n_rows == 4 * 32
        return state.apply_gradients(grads=grads)

    for seed in range(300):
        state = step(state, *running_sums(seed))
    xs, y = running_sums(300)
    ideal = recurrent(ja.TileConfig())  # Judge the weights, without the read noise.
    assert loss(state.params, ideal, xs, y, KEY) < 0.2 * y.var()


def test_sharding_names_survive_training():
    init = nn.with_partitioning(nn.initializers.zeros, ("in", "out"))
    layer = ja.linen.AnalogDense(
        2, kernel_init=init, bias_init=nn.with_partitioning(nn.initializers.zeros, ("out",))
    )
    params = layer.init(KEY, X)
    tx = ja.optim.sgd(0.125, ja.devices.ConstantStep(step=0.125), key=KEY)
    grads = ja.grad(lambda params: layer.apply(params, jnp.ones(3)).sum())(params)
    assert jax.tree.structure(ja.traces.dense(grads)) == jax.tree.structure(params)
    params = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert nn.get_partition_spec(params)["params"]["kernel"].value == jax.P("in", "out")
    assert_close(layer.apply(params, jnp.ones(3)), jnp.full(2, -0.5))


def test_a_mask_that_changes_between_uses_cannot_pass_for_one():
    params = ja.linen.AnalogConv(1, 2).init(KEY, X)

    def gradient(second):
        masks = [jnp.ones((2, 3, 1)), jnp.ones((2, 3, 1)).at[0].set(second)]
        layers = [ja.linen.AnalogConv(1, 2, mask=mask) for mask in masks]
        grads = ja.grad(lambda p: sum(layer.apply(p, X).sum() for layer in layers))(params)
        return grads["params"]["kernel"].dense()

    assert np.isfinite(gradient(1)).all()
    assert np.isnan(gradient(0)[0]).all()


def test_bad_use():
    dense, conv = ja.linen.AnalogDense(4, tile=TILE), ja.linen.AnalogConv(4, (3,))
    for rngs in (None, {"params": KEY}):
        with refused(r"no RNG stream 'noise'; pass rngs=\{'noise': key\}"):
            dense.apply(dense.init(KEY, X), X, rngs=rngs)
    lifted, h = recurrent(TILE), jnp.zeros((5, 2))
    with refused("name it in the split_rngs"):
        lifted.apply(lifted.init(KEY, h, X), h, X, rngs={"noise": KEY})
    for layer in (dense, conv):
        with refused(r"inputs has shape \(2, 3, 5\); this layer takes \[.*3\]"):
            layer.apply(layer.init(KEY, X), X.transpose(0, 2, 1), rngs={"noise": KEY})
    with refused("dot_general is given"):
        ja.linen.AnalogDense(4, dot_general=jax.lax.dot_general)

    params = {"marked": conv.init(KEY, X), "bare": nn.Conv(4, (3,)).init(KEY, X)}
    grads = ja.grad(lambda params: sum(conv.apply(p, X).sum() for p in params.values()))(params)
    tx = ja.optim.sgd(0.1, ja.presets.gokmen_vlasov, key=KEY)
    with refused("bare/params/kernel is read on tiles, but was not marked"):
        tx.update(grads, tx.init(params), params)

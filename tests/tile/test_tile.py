import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import KEY, assert_close, keys, normal, refused

import jaxanalog as ja

NOISY = ja.presets.training_tile.replace(max_inputs=4, max_outputs=3)
W, X, D = 0.3 * normal(0, 7, 5), normal(1, 6, 7), normal(2, 6, 5)
limits = st.none() | st.integers(1, 9)


@given(
    st.integers(1, 9), st.integers(1, 9), st.lists(st.integers(0, 3), max_size=2), limits, limits
)
def test_an_ideal_tile_is_the_digital_product(n_in, n_out, batch, max_inputs, max_outputs):
    io = ja.IO(adc_bound=1e6)  # Out of reach, but it sends the read through the split tiles.
    config = ja.TileConfig(forward=io, backward=io, max_inputs=max_inputs, max_outputs=max_outputs)
    w, x, d = normal(0, n_in, n_out), normal(1, *batch, n_in), normal(2, *batch, n_out)

    @jax.jit
    def run(w, x):
        y, pullback = jax.vjp(
            lambda w, x: ja.tile.mvm(None, ja.tile.init(None, w, config), x), w, x
        )
        return y, *pullback(d)

    assert_close(run(w, x), (x @ w, x.reshape(-1, n_in).T @ d.reshape(-1, n_out), d @ w.T))


def test_mvm_is_forward_with_backward_as_its_gradient():
    state = ja.tile.init(None, W, NOISY)
    y, pullback = jax.vjp(lambda state, x: ja.tile.mvm(KEY, state, x), state, X)
    d_state, d_x = pullback(D)
    np.testing.assert_array_equal(y, ja.tile.forward(KEY, state, X))
    np.testing.assert_array_equal(d_x, ja.tile.backward(KEY, state, D))
    assert 0.01 < np.abs(d_x - D @ W.T).mean() < 1
    assert_close(d_state.weights, X.T @ D)


def test_each_direction_has_its_own_periphery():
    noisy = ja.IO(out_noise=1)
    assert_close(
        ja.tile.forward(KEY, ja.tile.init(None, W, ja.TileConfig(backward=noisy)), X), X @ W
    )
    state = ja.tile.init(None, W, ja.TileConfig(forward=noisy))
    assert_close(ja.tile.backward(KEY, state, D), D @ W.T)


def learn(key, state):
    read, write = jax.random.split(key)
    y, pullback = jax.vjp(lambda x: ja.tile.mvm(read, state, x), X)
    return ja.tile.update(write, state, X, y - D, 0.01), (y, pullback(D)[0])


def test_the_same_key_gives_the_same_result_under_every_transformation():
    state = ja.tile.init(KEY, W, NOISY, ja.presets.gokmen_vlasov)
    step, (first, second) = jax.jit(learn), keys(2)
    expected = step(first, state)
    jax.tree.map(np.testing.assert_array_equal, step(first, state), expected)
    assert (step(second, state)[0].weights != expected[0].weights).any()
    assert_close(learn(first, state), expected)
    batched = jax.jit(jax.vmap(learn, (0, None)))(keys(2), state)
    assert_close(jax.tree.map(lambda a: a[0], batched), expected)
    scanned, _ = jax.lax.scan(lambda state, key: learn(key, state), state, keys(2))
    assert_close(scanned, step(second, expected[0])[0])


def test_remat_recomputes_the_same_noise():
    state = ja.tile.init(None, W, NOISY)

    def loss(state, x):
        return jnp.sin(ja.tile.mvm(KEY, state, x)).sum()

    plain, again = (jax.jit(jax.grad(f, (0, 1)))(state, X) for f in (loss, jax.checkpoint(loss)))
    assert_close(again, plain)


@pytest.mark.parametrize("config", [ja.TileConfig(), NOISY])
def test_every_product_asks_for_the_highest_precision(config):
    def loss(state, x):
        return jnp.sin(ja.tile.mvm(KEY, state, x)).sum()

    with jax.default_matmul_precision("tensorfloat32"):
        text = jax.jit(jax.grad(loss, (0, 1))).lower(ja.tile.init(None, W, config), X).as_text()
    products = re.findall(r"dot_general .*", text)
    assert len(products) >= 3
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_step_lowers_for_accelerators(platform):
    state = ja.tile.init(KEY, W, NOISY, ja.devices.SoftBounds(cycle_noise=0.3))
    exported = jax.export.export(jax.jit(learn), platforms=[platform])(KEY, state)
    assert "custom_call" not in exported.mlir_module()


def test_every_kind_of_key_works():
    state = ja.tile.init(None, W, NOISY)
    y = ja.tile.forward(KEY, state, X)
    np.testing.assert_array_equal(ja.tile.forward(jax.random.PRNGKey(0), state, X), y)
    assert_close(ja.tile.forward(jax.random.key(0, impl="rbg"), state, X), y, 2)


def test_64_bit_mode():
    with jax.enable_x64():
        state = ja.tile.init(KEY, np.float64(W), NOISY, ja.devices.SoftBounds(step=2.0**-8))
        x, d = np.ones((300, 7)), -np.ones((300, 5))
        new = ja.tile.update(KEY, state, x, d, 2.0**-8, ja.Pulses(engine="exact"))
        assert new.weights.dtype == ja.tile.forward(KEY, state, x).dtype == np.float64
        assert_close(new.weights, 1 - (1 - np.float64(W)) * (1 - 2.0**-8) ** 300, 1e-12)
        assert_close(ja.tile.update(KEY, state, x, d, 2.0**-8).weights, new.weights, 0.01)


def test_bad_arguments():
    state = ja.tile.init(KEY, W, NOISY, ja.presets.gokmen_vlasov)
    ja.tile.forward(KEY, state, X)
    with refused(r"x has shape \(7, 6\).*use \[..., 7\]"):
        ja.tile.forward(KEY, state, X.T)
    with refused(r"d has shape \(6, 7\).*use \[..., 5\]"):
        ja.tile.backward(KEY, state, X)
    with refused("the same leading axes"):
        ja.tile.update(KEY, state, X, D[:3], 0.1)
    with refused("learning_rate is -0.1"):
        ja.tile.update(KEY, state, X, D, -0.1)
    with refused("pass device="):
        ja.tile.update(KEY, ja.tile.init(None, W), X, D, 0.1)
    with refused("key is None; use one PRNG key"):
        ja.tile.forward(None, state, X)
    with refused("complex"):
        ja.tile.forward(KEY, state, 1j * X)
    with refused(r"use an array \[n_in, n_out\]"):
        ja.tile.init(KEY, (7, 5))
    with refused("use a device"):
        ja.tile.init(KEY, W, NOISY, ja.devices.SoftBounds)
    with refused("a bare tile has no bias"):
        ja.tile.init(KEY, W, ja.TileConfig(analog_bias=True))
    with refused("use the tile's"):
        state.with_weights(W.T)

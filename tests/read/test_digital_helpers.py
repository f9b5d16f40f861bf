"""Input scales, adapters and learned clipping, in every front end."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from support import KEY, assert_close, keys, normal, refused

import jaxanalog as ja

W = normal(1, 12, 5)
X = normal(0, 200, 12) * np.float32([50] + [1] * 11)[None]
COARSE = ja.TileConfig(
    forward=ja.IO(dac_bits=6, dac_bound=1.0),
    input_range=ja.InputRange(),
    weight_scaling=ja.WeightScaling(),
)
FRONT_ENDS = ["function", "tile", "nnx", "linen"]


def built(front_end, tile):
    """A model that computes `x @ W`, and `call(model, x)`."""
    if front_end == "function":
        apply, params = ja.convert(lambda p, x: x @ p["w"].T, tile, {"w": W.T}, X)
        return params, lambda params, x: apply(params, KEY, x)
    if front_end == "tile":
        return ja.tile.init(None, W, tile), lambda state, x: ja.tile.mvm(KEY, state, x)
    options = {"use_bias": False, "tile": tile, "kernel_init": lambda *_: jnp.asarray(W)}
    if front_end == "nnx":
        layer = ja.nnx.AnalogLinear(12, 5, rngs=nnx.Rngs(0), **options)
        layer.eval()
        return layer, lambda layer, x: layer(x)
    module = ja.linen.AnalogDense(5, **options)
    return module.init(KEY, X), lambda variables, x: module.apply(variables, x, rngs={"noise": KEY})


def kernel(model):
    ((w, _),) = ja.models.get_weights(model).values()
    return w if w.shape == W.shape else w.T


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_rescaling_keeps_the_function_and_lowers_the_error(front_end, tmp_path):
    model, call = built(front_end, COARSE)
    direct = ja.inference.calibrate(model, X, apply=call)
    rescaled = ja.inference.rescale(model, iter([X]), apply=call)
    assert_close(kernel(rescaled), W, 0)
    exact = ja.inference.configure(rescaled, {"forward.dac_bits": None})
    assert_close(call(exact, X / 2), X / 2 @ W, 1e-4)
    assert np.std(call(rescaled, X) - X @ W) < np.std(call(direct, X) - X @ W) / 2

    chip = ja.inference.program(exact, ja.memories.CustomMemory(), key=KEY)
    assert_close(call(chip, X / 2), X / 2 @ W, 1e-3)
    ((stored, _),) = ja.models.get_weights(chip, programmed=True).values()
    assert_close(stored.sum(), W.sum(), 1e-4)
    with refused("rescale the model before"):
        ja.inference.rescale(chip, X, apply=call)
    ja.checkpoint.save(tmp_path, rescaled)
    loaded = ja.checkpoint.load(tmp_path, model, hardware="saved").model
    assert_close(call(loaded, X), call(rescaled, X), 0)


def test_the_factors_are_noras():
    state = ja.inference.rescale(ja.tile.init(None, W), X, share=0.75)
    factors = ja.models.tiles(state)["tile_0_0"].device_weights[:, 0] / W[:, 0]
    expected = abs(X).max(0) ** 0.75 / abs(W).max(1) ** 0.25
    assert_close(factors / factors[0], expected / expected[0])
    assert_close(abs(X / factors[None]).max(), abs(X).max())


def test_a_rescaled_layer_has_the_digital_gradients_and_refuses_pulses():
    layer = ja.nnx.AnalogConv(4, 6, (2,), feature_group_count=2, rngs=nnx.Rngs(0))
    x = X.reshape(200, 3, 4)[:9]
    rescaled = ja.inference.rescale(layer, x)
    found, expected = (
        nnx.grad(lambda m, x: jnp.sin(m(x) / 50).sum(), argnums=(0, 1))(model, x)
        for model in (rescaled, layer)
    )
    assert_close((found[0].kernel[...], found[1]), (expected[0].kernel[...], expected[1]), 1e-4)
    state = ja.inference.rescale(ja.tile.init(None, W, ja.TileConfig(adapter_rank=1)), X)
    assert_close(ja.tile.backward(None, state, X[:, 1:6]), X[:, 1:6] @ W.T, 1e-4)
    with refused("has input_scale.*train hardware-aware"):
        ja.optim.sgd(0.1, ja.presets.ecram, key=KEY).init(nnx.state(rescaled, nnx.Param))


def test_hardware_aware_training_clips_what_lies_on_the_tiles():
    state = ja.inference.rescale(ja.tile.init(None, W), X)
    before = ja.models.tiles(state)["tile_0_0"].device_weights
    tx = ja.optim.hardware_aware(optax.adamw(0.0), max_weight=0.1)
    state = optax.apply_updates(state, tx.update(state, tx.init(state), state)[0])
    assert_close(ja.models.tiles(state)["tile_0_0"].device_weights, before.clip(-0.1, 0.1))


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_adapters_learn_a_chips_errors_beside_frozen_tiles(front_end):
    model, call = built(front_end, ja.TileConfig())
    chip = ja.inference.program(model, ja.presets.pcm_memory, key=KEY)
    adapted, x = ja.inference.configure(chip, {"adapter_rank": 5}), normal(2, 200, 12)
    assert_close(call(adapted, x), call(chip, x), 0)
    graph, params, rest = (
        nnx.split(adapted, nnx.Param, ...) if front_end == "nnx" else (None, adapted, None)
    )

    def loss(params):
        return jnp.mean((call(nnx.merge(graph, params, rest) if graph else params, x) - x @ W) ** 2)

    def step(carry, _):
        updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    tx = ja.optim.adapters(optax.adamw(0.02))
    trained = jax.lax.scan(step, (params, tx.init(params)), length=300)[0][0]
    assert loss(trained) < loss(params) / 20
    trained = nnx.merge(graph, trained, rest) if graph else trained
    assert_close(ja.inference.conductances(trained), ja.inference.conductances(chip), 0)
    assert_close(x @ (kernel(trained) - W), call(trained, x) - call(chip, x), 1e-4)
    with refused("frozen on its tiles"):
        ja.optim.adapters(optax.sgd(1), also=["*"]).init(params)
    with refused("no adapter"):
        tx.init({"w": jnp.ones(2)})


def test_rescaling_calibrates_at_the_quantile_of_the_rescaled_inputs():
    x, tile = normal(3, 4000, 12) * np.arange(1, 13), ja.TileConfig(input_range=ja.InputRange())
    state = ja.inference.rescale(ja.tile.init(None, W, tile), x, quantile=0.9)
    factors = np.abs(x).max(0) ** 0.5 / np.abs(W).max(1) ** 0.5
    inputs = np.abs(x / factors)
    expected = np.quantile(inputs, 0.9) * np.abs(x).max() / inputs.max()
    assert_close(state.input_range[0], expected, 0.02)
    with refused("no range to calibrate"):
        ja.inference.rescale(ja.tile.init(None, W), x, quantile=0.9)


def test_a_learned_clip_finds_the_share_with_the_least_error():
    """One outlier in a column of 400 makes the noise of all the others."""
    w = normal(1, 400, 1).clip(-1, 1)
    w[0] = 10
    tile = ja.TileConfig(
        weight_scaling=ja.WeightScaling(),
        learned_clip=True,
        weight_noise=ja.WeightNoise(additive=0.05),
    )
    layer = ja.linen.AnalogDense(
        1, use_bias=False, tile=tile, kernel_init=lambda *_: jnp.asarray(w)
    )
    x = normal(0, 500, 400)
    params = layer.init(KEY, x)["params"]

    def loss(share, key):
        rngs = {"weight_noise": key}
        y = layer.apply({"params": params | {"weight_clip": share}}, x, rngs=rngs)
        return jnp.mean((y - x @ w) ** 2)

    def step(share, key):
        return (new := share - 2e-4 * jax.grad(loss)(share, key)), new

    shares = jax.lax.scan(step, params["weight_clip"], keys(200))[1]
    # The error is (10 - 10 s)**2 + 400 (0.05 * 10 s)**2, which is least at s = 0.5.
    assert shares[100:].mean() == pytest.approx(0.5, abs=0.04)
    clipped = {"params": params | {"weight_clip": jnp.array([0.5])}}
    chip = ja.inference.program(clipped, ja.memories.CustomMemory(), key=KEY)
    assert_close(layer.apply(chip, x), x @ w.clip(max=5), 1e-3)
    digital = ja.linen.to_digital(layer, clipped)[1]
    assert_close(nn.Dense(1, use_bias=False).apply(digital, x), x @ w.clip(max=5), 1e-4)


def test_the_distillation_loss_is_the_scaled_divergence():
    student, teacher = np.float32([[0, 0], [9, 0]]), np.float32([[2 * np.log(3), 0], [0, 9]])
    loss = ja.optim.distillation_loss(student, teacher, temperature=2, where=np.array([1, 0]))
    assert_close(loss, np.float32(4 * (0.75 * np.log(1.5) + 0.25 * np.log(0.5))))
    assert not jax.grad(ja.optim.distillation_loss, 1)(student, teacher).any()

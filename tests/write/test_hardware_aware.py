"""Weight noise, and the optimizer that clips and remaps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import KEY, assert_close, keys, normal, refused

import jaxanalog as ja

W = np.random.default_rng(0).uniform(-2, 2, (120, 100)).astype("f")
TOP, EYE = np.abs(W).max(), np.eye(120, dtype="f")


def drawn(key=KEY, **noise):
    state = ja.tile.init(None, W, ja.TileConfig(weight_noise=ja.WeightNoise(**noise)))
    return np.asarray(ja.tile.forward(key, state, EYE, training=True))


@pytest.mark.parametrize(
    ("noise", "spread"),
    [
        ({"additive": 0.1}, 0.1 * TOP),
        ({"additive": 0.1, "full_scale": 5, "strength": 0.5}, 0.25),
        ({"multiplicative": 0.1}, 0.1 * np.abs(W)),
        ({"polynomial": [0.01, 0, 0.2]}, TOP * (0.01 + 0.2 * (W / TOP) ** 2)),
        (
            {"memory": ja.memories.StateIndependent(g_min=5, programming_noise=[0.4])},
            TOP * 0.4 * np.sqrt(2) / 20,
        ),
    ],
)
def test_noise_has_its_spread(noise, spread):
    z = (drawn(**noise) - W) / spread
    assert abs(z.mean()) < 0.04
    assert z.std() == pytest.approx(1, abs=0.03)


def test_weights_are_quantised_first_and_noised_after():
    levels = np.round(W / TOP * 2) * TOP / 2
    assert_close(drawn(step=0.5), levels)
    assert (drawn(step=0.5, additive=0.01) - levels).std() == pytest.approx(0.01 * TOP, rel=0.03)
    assert_close(drawn(step=0.25, dorefa=0.7), np.round(2.8 * np.tanh(W) / np.tanh(TOP)) / 4)
    assert abs(np.mean((drawn(step=1, rounding="stochastic") - W)[(W > 0) & (W < 1)])) < 0.06
    dropped = drawn(drop=0.2, additive=1, keep_sign=True)
    assert (dropped == 0).mean() == pytest.approx(0.2, abs=0.015)
    assert (dropped * W >= 0).all()


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_draw_is_shared_by_its_backward_pass_and_its_samples_rows(per_sample):
    tile = ja.TileConfig(weight_noise=ja.WeightNoise(additive=0.3, per_sample=per_sample))
    conv = ja.nnx.AnalogConv(1, 50, (1,), use_bias=False, tile=tile, rngs=nnx.Rngs(0))

    def loss(conv, x):
        y = conv(x)
        return y.sum(), y

    (grads, g), y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(conv, jnp.ones((3, 2, 1)))
    assert_close(g[..., 0], y.sum(-1))
    assert_close(grads.kernel[...], np.full((1, 1, 50), 6))
    assert (y[:, 0] == y[:, 1]).all()
    assert (y[0] != y[1]).all() == per_sample
    assert (conv(jnp.ones((3, 2, 1))) != y).all()


def test_evaluation_stops_weight_noise_and_bypass_stops_all():
    tile = ja.TileConfig(weight_noise=ja.WeightNoise(additive=0.1))
    layer, x = ja.nnx.AnalogLinear(6, 4, tile=tile, rngs=nnx.Rngs(0)), normal(0, 5, 6)
    exact = x @ layer.kernel[...]
    assert (layer(x) != exact).all()
    layer.eval()
    assert_close(layer(x), exact)
    assert (ja.inference.configure(layer, {"weight_noise.in_evaluation": True})(x) != exact).all()
    noisy = ja.inference.configure(layer, ja.presets.inference_tile)
    chip = ja.nnx.drift(noisy, seconds=1e6, key=KEY, memory=ja.presets.pcm_memory)
    assert (chip(x) != chip(x)).any()
    assert_close(ja.inference.configure(chip, {"bypass": True})(9 * x), 9 * exact)

    dense = ja.linen.AnalogDense(4, tile=tile)
    variables = dense.init(KEY, x)
    exact = x @ variables["params"]["kernel"][...]
    assert_close(dense.apply(variables, x), exact)
    assert (dense.apply(variables, x, rngs={"weight_noise": KEY}) != exact).all()


def test_the_strength_follows_a_schedule_without_compiling_again():
    tile = ja.TileConfig(weight_noise=ja.WeightNoise(additive=0.1, full_scale=1))
    layer = ja.nnx.AnalogLinear(120, 100, tile=tile, rngs=nnx.Rngs(0))
    dense = ja.linen.AnalogDense(100, tile=tile)
    variables, traced = dense.init(KEY, EYE), []

    @nnx.jit
    def spreads(layer, strength):
        traced.append(strength)
        values = {"weight_noise.strength": strength}
        ja.inference.override(layer, values)
        y = dense.apply(ja.inference.override(variables, values), EYE, rngs={"weight_noise": KEY})
        return (layer(EYE) - layer.kernel[...]).std(), (
            y - variables["params"]["kernel"][...]
        ).std()

    ja.inference.override(layer, {"weight_noise.strength": 0})
    for strength in (0.0, 0.5, 2.0):
        np.testing.assert_allclose(spreads(layer, strength), 0.1 * strength, rtol=0.03, atol=1e-6)
    assert np.isnan(spreads(layer, -1.0)).all()
    assert len(traced) == 1
    with refused("adc_bits shapes the compiled program"):
        ja.inference.override(layer, {"forward.adc_bits": 4})
    with refused("out_noise is None, so its effect is not compiled"):
        ja.inference.override(layer, {"forward.out_noise": 0.1})


def stepped(tile, change, **settings):
    """Return a tile after a step in which the inner optimizer adds `change` to each parameter."""
    state = ja.tile.init(None, W, tile)
    tx = ja.optim.hardware_aware(optax.sgd(1.0), **settings)
    grads = jax.tree.map(lambda a: jnp.full_like(a, -change), state)
    return optax.apply_updates(state, tx.update(grads, tx.init(state), state)[0])


HALVES = np.split(W, 2)


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"max_weight": 0.5}, 0.5),
        ({"sigmas": 1}, W.std(ddof=1)),
        ({"sigmas": 1, "max_weight": 0.7}, 0.7),
        ({"sigmas": 1, "per": "column"}, W.std(0, ddof=1)),
        ({"sigmas": 1, "per": "tile"}, np.repeat([[w.std(ddof=1)] for w in HALVES], 60, 0)),
        ({"mean_column_max": True}, np.abs(W).max(0).mean()),
    ],
)
def test_weights_are_clipped(settings, limit):
    assert_close(
        stepped(ja.TileConfig(max_inputs=60), 0, **settings).weights, W.clip(-limit, limit)
    )


def test_limits_are_in_device_units_and_remapping_moves_the_scales():
    tile = ja.TileConfig(weight_scaling=ja.WeightScaling(fraction=0.8), out_scale="column")
    scale = np.abs(W).max(0) / 0.8
    clipped = (W + 1).clip(-scale, scale)
    kept = stepped(tile, 1, max_weight=1, remap=False)
    assert_close(
        (kept.weights, kept.weight_scale[0], kept.out_scale), (clipped, scale, np.full(100, 2))
    )
    moved = stepped(tile, 1, max_weight=1)
    assert_close((moved.weights, moved.out_scale), (clipped, np.full(100, 2)))
    assert not moved.weight_scale.any()
    stored = stepped(tile, 1, max_weight=1, remap=ja.WeightScaling(fraction=0.5))
    assert_close(stored.weight_scale[0], 2 * np.abs(clipped).max(0))


def test_stacked_layers_are_clipped_apart_after_digital_weights_are_loaded():
    def make(kind):
        return nnx.vmap(lambda key: kind(40, 30, rngs=nnx.Rngs(key)))(keys(2))

    model, digital = make(ja.nnx.AnalogLinear), make(nnx.Linear)
    digital.kernel[...] *= jnp.float32([1, 10])[:, None, None]
    nnx.update(model, nnx.state(digital))
    optimizer = nnx.Optimizer(model, ja.optim.hardware_aware(optax.sgd(0), sigmas=1), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model, nnx.Param))
    assert_close(model.kernel[...].max((1, 2)), digital.kernel[...].std((1, 2), ddof=1))


def test_columns_and_tiles_of_zeros_stay_finite():
    noise = ja.WeightNoise(step=0.1, polynomial=[0.1], memory=ja.presets.pcm_memory)
    tile = ja.presets.inference_tile.replace(weight_noise=noise, max_outputs=2)
    layer, x = ja.nnx.AnalogLinear(6, 3, tile=tile, rngs=nnx.Rngs(0)), normal(0, 5, 6)
    layer.kernel[...] = layer.kernel[...].at[:, 1:].set(0)
    tx = ja.optim.hardware_aware(optax.sgd(0.0), sigmas=2, per="column")
    optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)
    found = nnx.jit(nnx.value_and_grad(lambda m, x: (m(x) ** 2).sum(), argnums=(0, 1)))(layer, x)
    optimizer.update(layer, found[1][0])
    layer.eval()
    memory = ja.memories.CMOReRAM(compensation="per_column", fill_range=True)
    chip = ja.nnx.drift(layer, seconds=1e4, key=KEY, memory=memory)
    found = found, chip(x), nnx.grad(lambda m, x: m(x).sum(), argnums=1)(chip, x)
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(found))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (ja.WeightNoise, "give one of them"),
        (lambda: ja.WeightNoise(dorefa=0.6, drop=0.1), "dorefa is 0.6, which needs step"),
        (lambda: ja.WeightNoise(step=0.1, per_sample=True), "needs something that is drawn"),
        (lambda: ja.InputRange(decay=0.1), "needs learned=True"),
        (lambda: ja.TileConfig(adc_range="tile"), "needs a finite forward.adc_bound"),
        (lambda: ja.optim.hardware_aware(0.1), "inner is 0.1"),
        (lambda: ja.optim.hardware_aware(optax.sgd(1), per="column"), "needs sigmas"),
        (lambda: ja.optim.hardware_aware(optax.sgd(1)).init({"w": W}), "no analog parameter"),
        (lambda: stepped(ja.TileConfig(), 0, remap=False), "no layer has a scale"),
    ],
)
def test_idle_settings_are_refused(build, message):
    with refused(message):
        build()

"""Weight scales, output scales, input ranges, ADC ranges and their calibration."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx, serialization
from support import KEY, assert_close, normal, refused

import jaxanalog as ja

W, X = normal(0, 7, 5) * np.geomspace(0.1, 3, 5, dtype="f"), normal(1, 200, 7)


def layer(w=W, **tile):
    made = ja.nnx.AnalogLinear(*w.shape, tile=ja.TileConfig(**tile), rngs=nnx.Rngs(0))
    made.kernel[...] = w
    return made


@pytest.mark.parametrize("per", ["tile", "column"])
def test_each_tile_scales_its_own_weights(per):
    scaling = ja.WeightScaling(fraction=0.8, per=per)
    io, sizes = ja.IO(adc_bound=0.5), {"max_inputs": 4, "max_outputs": 3}
    state = ja.tile.init(None, W, ja.TileConfig(forward=io, weight_scaling=scaling, **sizes))
    expected = np.zeros((len(X), 5))
    for rows in (slice(4), slice(4, 7)):
        for columns in (slice(3), slice(3, 5)):
            w = W[rows, columns]
            scale = np.abs(w).max(0 if per == "column" else None) / 0.8
            expected[:, columns] += (X[:, rows] @ w / scale).clip(-0.5, 0.5) * scale
    assert_close(ja.tile.forward(None, state, X), expected)


def test_scales_leave_an_ideal_periphery_and_its_gradients_alone():
    io = ja.IO(adc_bound=1e3)
    settings = {"weight_scaling": ja.WeightScaling(), "input_range": ja.InputRange(initial=50)}
    tile = ja.TileConfig(forward=io, backward=io, max_inputs=5, analog_bias=True, **settings)
    options = {"feature_group_count": 2, "bias_init": nnx.initializers.normal(1)}
    analog = ja.nnx.AnalogConv(4, 6, (3,), tile=tile, rngs=nnx.Rngs(0), **options)
    twin, x = nnx.Conv(4, 6, (3,), rngs=nnx.Rngs(0), **options), normal(2, 3, 8, 4)
    ours, theirs = (
        nnx.jit(nnx.value_and_grad(lambda m, x: jnp.sin(m(x)).sum(), argnums=(0, 1)))(m, x)
        for m in (analog, twin)
    )
    for pick in (lambda r: r[0], lambda r: r[1][1], lambda r: r[1][0].kernel[...]):
        assert_close(pick(ours), pick(theirs), 1e-4)


def test_scales_keep_within_their_ratio():
    scaling = ja.WeightScaling(max_ratio=2)
    state = ja.tile.init(KEY, W, ja.TileConfig(weight_scaling=scaling), ja.devices.Ideal())
    peaks = np.abs(W).max(0)
    assert_close(state.weight_scale[0], np.minimum(peaks, 2 * peaks.min()))


@pytest.mark.parametrize("name", ["sgd", "mixed_precision"])
def test_pulsed_training_stores_the_scale_and_keeps_the_rate(name):
    model = layer(weight_scaling=ja.WeightScaling(fraction=0.5), max_inputs=4, analog_bias=True)
    device, pulses = (
        ja.devices.ConstantStep(step=1e-4),
        ja.Pulses(scheme="implicit", max_length=9999),
    )
    first = optax.sgd(0.01) if name == "mixed_precision" else 0.01
    tx = getattr(ja.optim, name)(first, device, pulses=pulses, key=KEY)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda m, o, c: o.update(m, ja.nnx.grad(lambda m: c * m(X[:1]).sum())(m)))
    step(model, optimizer, 1.0)
    scale = np.stack([np.abs(part).max(0) * 2 for part in (W[:4], W[4:])])
    assert_close(model.weight_scale[...], scale)
    assert_close(model.kernel[...], W - 0.01 * X[0, :, None], 2e-3)
    assert_close(model.bias[...], np.full(5, -0.01), 2e-3)
    for _ in range(5):
        step(model, optimizer, -1e4)
    assert_close(model.weight_scale[...], scale)
    assert (np.abs(model.kernel[...]) <= scale.repeat([4, 3], 0) * 1.0001).all()
    chip = ja.probe.set_weights(KEY, (model, optimizer), W, "kernel")
    assert_close(ja.probe.hidden(chip, "kernel")["w"], W / scale.repeat([4, 3], 0))
    assert_close(ja.probe.read_weights(KEY, chip, "kernel"), W)


def test_a_range_clips_and_has_its_gradient():
    limits = ja.InputRange(initial=2, learned=True, gradient_scale=3, decay=0.5, min_inside=0.9)
    model, d = layer(input_range=limits, max_inputs=4), normal(3, 200, 5)
    x = X * np.float32([1] * 4 + [3] * 3)
    assert_close(model(x), x.clip(-2, 2) @ W, 1e-4)
    grads, g = nnx.grad(lambda m, x: (m(x) * d).sum(), argnums=(0, 1))(model, x)
    pull = np.where(np.abs(x) >= 2, np.minimum(np.sign(x) * (d @ W.T), 0), 0)
    assert_close(g, d @ W.T, 1e-4)
    assert_close(grads.kernel[...], x.clip(-2, 2).T @ d, 1e-4)
    expected = [6 * pull[:, :4].sum() + 0.5 * 2, 6 * pull[:, 4:].sum()]
    assert_close(grads.input_range[...], np.array(expected), 1e-4)


def test_clipped_outputs_block_errors_and_widen_the_range():
    limits = ja.InputRange(initial=9, learned=True, decay=0, min_unclipped=0.95)
    model = layer(forward=ja.IO(adc_bound=0.2), input_range=limits, block_clipped_errors=True)
    grads, g = nnx.grad(lambda m, x: m(x).sum(), argnums=(0, 1))(model, X)
    is_clipped = np.abs(X @ W / 9) >= 0.999 * 0.2
    assert_close(g, ~is_clipped @ W.T, 1e-4)
    assert_close(grads.input_range[0], -9 * is_clipped.mean(), 1e-4)


def test_a_range_warms_up_in_training_alone():
    limits, batches = ja.InputRange(learned=True, warm_up=2, sigmas=2), [X, 0 * X, 3 * X, 9 * X]
    model = layer(input_range=limits)
    dense = ja.linen.AnalogDense(5, tile=model.tile)
    variables = dense.init(KEY, X)
    nnx.view(model, deterministic=True)(X)
    assert model.input_range[0] == variables["params"]["input_range"][0] == 1
    for x in batches:
        ja.nnx.grad(lambda m, x=x: m(x).sum())(model)
        variables = dense.apply(variables, x, mutable=["params", "analog"])[1]
    for found in (model.input_range[0], variables["params"]["input_range"][0]):
        assert found == pytest.approx(4 * X.std(ddof=1), rel=1e-5)
    with refused("warms up a learned input range"):
        dense.apply(variables, X, mutable=["analog"])


def test_ranges_and_scales_are_saved_restored_and_go_on_training():
    dense = ja.linen.AnalogDense(5, tile=ja.presets.inference_tile)
    tx = ja.optim.hardware_aware(optax.adam(0.05), remap=False)

    def start(seed):
        variables = dense.init(jax.random.key(seed), X)
        params = ja.inference.calibrate(variables, X, inputs="std", apply=dense.apply)["params"]
        return params, tx.init(params)

    @jax.jit
    def step(params, state):
        def loss(p):
            return jnp.mean((dense.apply({"params": p}, X, rngs={"noise": KEY}) - X @ W) ** 2)

        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    saved = step(*step(*start(0)))
    later, again = (
        step(*saved),
        step(*serialization.from_bytes(start(1), serialization.to_bytes(saved))),
    )
    assert_close(again, later, 0)
    for name in ("input_range", "out_scale"):
        assert (later[0][name] != saved[0][name]).all()
    assert (later[0]["weight_scale"] == saved[0]["weight_scale"]).all()


@pytest.mark.parametrize(
    ("method", "options", "expected", "tolerance"),
    [
        ("max", {}, lambda x: np.abs(x).max(), 1e-6),
        ("quantile", {"quantile": 0.9}, lambda x: np.quantile(np.abs(x), 0.9), 0.01),
        ("std", {"sigmas": 2}, lambda x: x[:100].std(ddof=1) + x[100:].std(ddof=1), 1e-5),
    ],
)
def test_input_ranges_are_calibrated_for_each_tile(method, options, expected, tolerance):
    model, x = layer(input_range=ja.InputRange(), max_inputs=4), X * np.arange(1, 8, dtype="f")
    batches = iter([x[:100], np.vstack([x[100:], 0 * x])])
    found = ja.inference.calibrate(model, batches, inputs=method, **options).input_range[...]
    np.testing.assert_allclose(found, [expected(x[:, :4]), expected(x[:, 4:])], rtol=tolerance)
    assert (model.input_range[...] == 1).all()


@pytest.mark.parametrize("per", ["tile", "column"])
def test_calibrated_adcs_just_fit_their_outputs(per):
    io = ja.IO(adc_bits=6, adc_bound=50)
    tile = ja.TileConfig(forward=io, adc_range=per, input_range=ja.InputRange(), max_outputs=3)
    state = ja.inference.calibrate(ja.tile.init(None, W, tile), X, inputs="max", adc="max")
    peaks = np.abs(X @ W).max(0)
    peaks = peaks if per == "column" else np.repeat([peaks[:3].max(), peaks[3:].max()], [3, 2])
    step = np.abs(ja.tile.forward(None, state, X) - X @ W).max(0) * 2
    np.testing.assert_allclose(step, peaks / 31, rtol=0.06)


class Stack(nn.Module):
    tile: ja.TileConfig

    @nn.compact
    def __call__(self, x):
        def body(dense, x, _):
            return 3 * dense(x), None

        axes, split = {"params": 0, "analog": 0}, {"params": True, "noise": True}
        scanned = nn.scan(body, variable_axes=axes, split_rngs=split, length=2)
        return scanned(ja.linen.AnalogDense(7, tile=self.tile, name="dense"), x, None)[0]


def test_stacked_layers_are_calibrated_on_the_digital_activations():
    model = Stack(ja.TileConfig(forward=ja.IO(out_noise=9), input_range=ja.InputRange(initial=0.1)))
    variables = ja.inference.calibrate(model.init(KEY, X), X, inputs="max", apply=model.apply)
    second = 3 * X @ variables["params"]["dense"]["kernel"][0]
    expected = np.array([[np.abs(X).max()], [np.abs(second).max()]])
    assert_close(variables["analog"]["dense"]["input_range"], expected)
    with refused("input_range is missing.*collection 'analog'"):
        model.apply({"params": variables["params"]}, X, rngs={"noise": KEY})


def test_configuring_keeps_the_function_and_the_ranges():
    model = layer(input_range=ja.InputRange(), out_scale="column", max_inputs=4)
    model.input_range[...], model.out_scale[...] = jnp.float32([5, 6]), jnp.arange(5.0)
    model.eval()
    moved = ja.inference.configure(model, {"max_inputs": 3})
    assert moved.input_range[...].tolist() == [5, 6, 6]
    assert_close(moved(X), X @ W * np.arange(5), 1e-4)
    assert_close(ja.inference.configure(model, ja.TileConfig())(X), X @ W * np.arange(5), 1e-4)
    assert model.tile.max_inputs == 4
    with refused("now needs a stream of noise; pass key="):
        ja.inference.configure(model, {"forward.out_noise": 1})
    model.tile = moved.tile
    with refused("input_range has shape.*ja.inference.configure"):
        model(X)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "batches is empty"),
        (X[:0], {}, "batches is empty"),
        (0 * X, {}, "no analog layer an input other than 0"),
        (X + np.nan, {}, "not finite"),
        (X, {"inputs": "mean"}, "inputs is 'mean'"),
        (X, {"adc": "max"}, "no layer has one; set tile.adc_range"),
        (X, {"inputs": "max", "quantile": 0.9}, "quantile is 0.9, which needs"),
        (X, {"inputs": None}, "no range to calibrate"),
    ],
)
def test_bad_calibrations_are_refused(batches, options, message):
    with refused(message):
        ja.inference.calibrate(layer(input_range=ja.InputRange()), batches, **options)


def test_a_new_tile_keeps_ranges_that_were_set_and_shared_kernels_as_they_are():
    model = layer(input_range=ja.InputRange(), out_scale="column", max_inputs=4)
    model.input_range[0] = 7
    moved = ja.inference.configure(model, model.tile.replace({"input_range.initial": 3}))
    assert moved.input_range[...].tolist() == [7, 3]
    tied = nnx.Sequential(model, nnx.Linear(7, 5, rngs=nnx.Rngs(0)))
    tied.layers[1].kernel = model.kernel
    with refused("a kernel that another layer shares"):
        ja.inference.configure(tied, {"out_scale": None})

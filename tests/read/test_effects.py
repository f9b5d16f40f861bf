"""The analog effects and the kinds of scaling, against NumPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KEY, assert_close, assert_uncorrelated, keys, normal, refused

import jaxanalog as ja

W, X = 0.3 * normal(0, 11, 5), normal(1, 40, 11)


def read(io, w=W, x=X, key=KEY, chip=KEY, **sizes):
    state = ja.tile.init(chip, w, ja.TileConfig(forward=io, **sizes))
    return np.asarray(ja.tile.forward(key, state, x))


def dropped(x, w):
    n = len(w)
    a = n * np.abs(x) @ np.abs(w) / 300
    return x @ w - 2 * (a / 2 - a**2 / 5 + a**3 / 20) * (x * (1 - (1 - np.arange(n) / n) ** 2) @ w)


def loaded(x, w):
    line, reference = (u / (1 + 0.1 * np.abs(u)) for u in (x @ (w + 2), x @ np.full_like(w, 2)))
    return (line - reference) * (1 + 0.1 * 0.5) ** 2


EFFECTS = {
    "ir_drop": (ja.IO(ir_drop=2, wire_conductance=300), dropped),
    "in_asymmetry": (ja.IO(in_asymmetry=0.2), lambda x, w: np.where(x < 0, 0.8 * x, x) @ w),
    "out_asymmetry": (ja.IO(out_asymmetry=-0.2), lambda x, w: np.minimum(x @ w, 1.2 * x @ w)),
    "out_gain": (ja.IO(out_gain=0.5), lambda x, w: x @ w / 2),
    "nonlinearity": (
        ja.IO(out_nonlinearity=2, adc_bound=8, slope_calibration=0.1),
        lambda x, w: 1.2**2 * x @ w / (1 + np.abs(x @ w) / 4),
    ),
    "resistance": (ja.IO(series_resistance=0.1, reference_weight=2, slope_calibration=0.5), loaded),
    "two_pass": (
        ja.IO(two_pass="digital", adc_bound=0.3),
        lambda x, w: sum((part @ w).clip(-0.3, 0.3) for part in (x.clip(0), x.clip(None, 0))),
    ),
    "constant": (
        ja.IO(input_scaling="constant", max_input=1.5),
        lambda x, w: x.clip(-1.5, 1.5) @ w,
    ),
    "capped": (ja.IO(input_scaling="abs_max", max_input=1), lambda x, w: x.clip(-1, 1) @ w),
    "max": (
        ja.IO(input_scaling="max"),
        lambda x, w: np.maximum(x, -(top := x.max(1, keepdims=True))) @ w * (top > 0),
    ),
    "mean": (
        ja.IO(input_scaling="mean_abs_max"),
        lambda x, w: x.clip(-(top := np.abs(x).max(1).mean()), top) @ w,
    ),
    "functions": (
        ja.IO(dac_function=lambda key, x: jnp.sign(x) + 1, adc_function=lambda key, y: y**2),
        lambda x, w: ((np.sign(x) + 1) @ w) ** 2,
    ),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_each_effect_acts_alone_on_each_uneven_tile(name):
    io, model = EFFECTS[name]
    expected = model(X[:, :6], W[:6]) + model(X[:, 6:], W[6:])
    assert np.abs(expected - X @ W).max() > 0.01
    assert_close(read(io, max_inputs=6, max_outputs=3), expected, 1e-4)


@pytest.mark.parametrize("load", [0.5, 2, 10, 100, 10_000])
def test_ir_drop_follows_an_evenly_loaded_line_at_any_load(load):
    n = 2048
    io = ja.IO(ir_drop=1, wire_conductance=n**2 / load)
    share = read(io, np.ones((n, 1), "f"), np.ones((1, n), "f"), max_inputs=n)[0, 0] / n
    assert share == pytest.approx(np.tanh(load**0.5) / load**0.5, rel=0.03)


@pytest.mark.parametrize("factor", [0.3, 1, 5])
def test_ir_drop_only_ever_weakens_a_current(factor):
    w, x = np.abs(normal(0, 512, 8)), np.abs(normal(1, 16, 512))
    x[:8, :400] = 0  # Only the far inputs are driven.
    for conductance in (1e6, 1e4, 1e2):
        y = read(ja.IO(ir_drop=factor, wire_conductance=conductance), w, x)
        assert (y > 0).all()
        assert (y < x @ w).all()


def test_the_backward_pass_drops_along_its_own_wires():
    tile = ja.TileConfig(backward=EFFECTS["ir_drop"][0], max_outputs=6)
    z = ja.tile.backward(None, ja.tile.init(None, W.T, tile), X)
    assert_close(z, dropped(X[:, :6], W[:6]) + dropped(X[:, 6:], W[6:]), 1e-4)


@pytest.mark.parametrize("kind", ["additive", "pcm"])
def test_read_noise_has_its_variance(kind):
    y = read(ja.IO(read_noise=0.1, read_noise_kind=kind), x=np.tile(X[0], (20_000, 1)))
    power = X[0] ** 2 @ (np.abs(W) if kind == "pcm" else np.ones_like(W))
    np.testing.assert_allclose(y.std(0), 0.1 * np.sqrt(power), rtol=0.03)
    assert_uncorrelated(*y.T)


def test_variations_belong_to_the_chip():
    w, x = np.ones((1, 4000), "f"), np.float32([[1], [-1]])
    io = ja.IO(two_pass="analog", polarity_variation=0.1)
    up, down = read(io, w, x)
    assert (up == 1).all()
    assert down.std() == pytest.approx(0.1, rel=0.05)
    assert (read(io, w, x, key=keys(1)[0])[1] == down).all()
    assert_uncorrelated(down, read(io, w, x, chip=keys(1)[0])[1])
    offsets = (1 - read(ja.IO(offset_variation=0.1, reference_weight=1), w, x)[0]) / 3
    assert offsets.min() == 0
    assert offsets.mean() == pytest.approx(0.1 / np.sqrt(2 * np.pi), rel=0.1)
    noise = read(ja.IO(out_noise=1, out_noise_variation=0.3), 0 * w[:, :500], np.ones((2000, 1)))
    assert noise.std(0).std() == pytest.approx(0.3, rel=0.12)


@pytest.mark.parametrize(
    "io",
    [
        ja.IO(adc_bound=1, input_scaling="worst_case"),
        ja.IO(adc_bound=1, input_scaling="abs_max", bound_management="worst_case", max_rereads=1),
    ],
)
def test_the_worst_case_leaves_room_for_the_assumed_weights(io):
    x = np.abs(X)
    assert_close(read(io, np.full((11, 2), 0.59, "f"), x)[:, 0], 0.59 * x.sum(1))
    assert_close(read(io, np.full((11, 2), 0.9, "f"), x)[:, 0], 0.6 * x.sum(1))


def test_negative_clips_can_be_left_alone():
    io = ja.IO(adc_bound=1, bound_management="iterative", reread_negative=False)
    assert_close(read(io, np.float32([[3]]), np.float32([[1], [-1]])), np.float32([[3], [-1]]))


def test_transfers_read_through_the_same_lines_each_time():
    io = ja.IO(out_nonlinearity=1, out_nonlinearity_variation=0.5)
    settings = {"transfer_io": io, "scale_transfer_rate": False, "key": KEY}
    tx = ja.optim.tiki_taka(1.0, ja.devices.Ideal(), **settings)
    params = ja.tile.init(None, np.zeros((1, 6), "f"))
    state, update, steps = tx.init(params), jax.jit(tx.update), []
    for d in (-1.0, 0.0):
        grads = ja.grad(lambda p, d=d: d * ja.tile.mvm(None, p, jnp.ones(1)).sum())(params)
        updates, state = update(grads, state, params)
        params, steps = optax.apply_updates(params, updates), [*steps, updates.weights]
    assert steps[0].std() > 0.02
    assert_close(*steps)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"polarity_variation": 0.1}, "needs two_pass"),
        ({"wire_conductance": 10}, "needs ir_drop"),
        ({"slope_calibration": 0.1}, "needs out_nonlinearity or series_resistance"),
        ({"input_scaling": "constant"}, "needs max_input"),
        ({"input_scaling": "worst_case"}, "needs a finite adc_bound"),
        ({"assumed_max_weight": 1}, "needs a 'worst_case'"),
        ({"adc_function": lambda y: y}, r"use a function of \(key, values\)"),
        ({"adc_function": lambda key, y: y, "adc_bits": 4, "adc_bound": 1}, "one of them to None"),
        ({"ir_drop": -1}, "ir_drop is -1"),
    ],
)
def test_idle_and_bad_settings_are_refused(settings, message):
    with refused(message):
        ja.IO(**settings)

import jax
import numpy as np
import pytest
from flax import nnx
from support import KEY, assert_close, assert_uncorrelated, keys, normal, refused

import jaxanalog as ja
from jaxanalog.devices import ConstantStep, Drift, SoftBounds

W = np.clip(0.2 * normal(0, 40, 30), -0.5, 0.5)


@pytest.fixture(scope="module")
def layer():
    """An NNX layer with its optimizer."""
    tile = ja.TileConfig(forward=ja.IO(out_noise=0.1), max_inputs=25)
    model = nnx.Sequential(ja.nnx.AnalogLinear(40, 30, tile=tile, rngs=nnx.Rngs(0)))
    device = SoftBounds(step=0.01, asymmetry=0.2, reference_variation=0)
    tx = ja.optim.chopped_ttv2(0.1, device, key=KEY, fast_gain=0.5)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def kernel(chip):
    return chip[0].layers[0].kernel[...]


def test_hidden_state_is_read_and_set_by_name(layer):
    before = ja.probe.hidden(layer)
    assert {"fast.w", "slow.step_up", "buffer", "chopper", "input_peak"} <= before.keys()
    assert_close(before["slow.w"], kernel(layer))
    assert_close(before["fast.symmetry_point"], np.full(W.shape, 0.2 / 1.8))

    values = {"fast.w": W, "chopper": -1, "buffer": 0.5, "fast.symmetry_point": 0.05}
    changed = ja.probe.set_hidden(layer, values, "layers/0/kernel")
    after = ja.probe.hidden(changed)
    for name, value in values.items():
        assert_close(after[name], np.broadcast_to(value, W.shape))
    assert_close(kernel(changed), kernel(layer) - 0.5 * W)
    assert jax.tree.structure(changed) == jax.tree.structure(layer)
    assert_close(ja.probe.hidden(layer), before)

    cleared = ja.probe.hidden(ja.probe.reset(KEY, changed, where=W > 0, array="fast"))
    assert_close((cleared["fast.w"], cleared["slow.w"]), (np.minimum(W, 0), after["slow.w"]))
    restarted = ja.probe.set_weights(KEY, changed, W)
    assert_close(kernel(restarted), W)
    assert not any(ja.probe.hidden(restarted)[name].any() for name in ("fast.w", "buffer"))


def test_weights_are_read_through_the_layers_own_periphery(layer):
    one, many = (ja.probe.read_weights(KEY, layer, repeats=n) - kernel(layer) for n in (1, 25))
    assert (one.std(), many.std()) == pytest.approx((0.1, 0.02), rel=0.08)


def test_input_noise_couples_the_lines_of_a_tile():
    tile = ja.TileConfig(forward=ja.IO(in_noise=0.1), max_inputs=20)
    w = np.vstack([np.eye(20, 30, dtype="f"), np.zeros((20, 30), "f")])
    error = ja.probe.read_weights(KEY, ja.tile.init(None, w, tile)) - w
    assert error[:20, :20].std() == pytest.approx(0.1, rel=0.15)
    assert not error[20:].any()


def test_write_verify_reaches_its_target_on_all_but_stuck_devices():
    device = ja.presets.gokmen_vlasov.replace(w_min_variation=0.1, w_max_variation=0.1)
    tile = ja.TileConfig(forward=ja.IO(out_noise=0.002), max_inputs=14)
    chip = ja.tile.init(KEY, 0 * W, tile, device.replace(stuck_fraction=0.05, step_variation=0.2))
    written, passed = ja.probe.write_verify(KEY, chip, W, tolerance=0.005)
    is_stuck = ja.probe.hidden(chip)["step_up"] == 0
    assert passed[~is_stuck].all()
    assert passed[is_stuck].mean() < 0.1
    assert np.abs(written.weights - W)[passed].max() < 0.005 + 5 * 0.002


def test_write_verify_refreshes_a_pair_that_fills_up():
    chip = ja.tile.init(KEY, -W, device=ja.presets.pcm_pair)
    written, passed = ja.probe.write_verify(KEY, chip, W, tolerance=0.02)
    assert passed.mean() > 0.99
    assert np.abs(written.weights - W)[passed].max() <= 0.02


def test_a_reset_has_its_fixed_and_its_fresh_spread():
    device = ConstantStep(reset_value=0.1, reset_variation=0.04, reset_noise=0.03)
    chip = ja.tile.init(KEY, W, device=device)
    first, second = (ja.probe.reset(key, chip).weights for key in keys(2))
    assert (first.mean(), first.std()) == pytest.approx((0.1, 0.05), rel=0.08)
    assert (first - second).std() == pytest.approx(0.03 * 2**0.5, rel=0.08)


def test_drift_adds_up_and_a_write_restarts_it():
    chip = ja.tile.init(KEY, W, device=ConstantStep(drift=Drift(exponent=0.1, onset=2, rest=-1)))
    assert_close(ja.probe.age(KEY, chip, 1).weights, W)
    chip = ja.probe.age(KEY, chip, 50)
    assert_close(chip.weights, (W + 1) * 25**-0.1 - 1)
    chip = ja.probe.age(KEY, chip.with_weights(chip.weights.at[0].set(0.5)), 150)
    assert_close(chip.weights[1:], (W[1:] + 1) * 100**-0.1 - 1)
    assert_close(chip.weights[0], np.full(30, 1.5 * 75**-0.1 - 1))


def test_drift_varies_and_depends_on_the_conductance():
    sizes = {"exponent_variation": 0.12, "exponent_noise": 0.05, "noise": 1e-5}
    drift = Drift(
        exponent=0.1, exponent_slope=0.02, zero_conductance=-1, unit_conductance=0.5, **sizes
    )
    chip = ja.tile.init(KEY, np.full_like(W, 0.5), device=ConstantStep(drift=drift))
    first, second = (-np.log(ja.probe.age(key, chip, np.e).weights / 0.5) for key in keys(2))
    assert first.mean() == pytest.approx(0.1 - 0.02 * np.log(3), rel=0.02)
    assert (first.std(), (first - second).std()) == pytest.approx((0.013, 0.005 * 2**0.5), rel=0.08)


def test_settle_and_set_weights_show_the_write_noise_and_loading_does_not():
    params = {"w": ja.AnalogWeight(W)}
    state = ja.optim.sgd(0.1, ConstantStep(write_noise=50), key=KEY).init(params)
    settled = ja.optim.settle(params, state)
    assert_close(ja.optim.settle(settled, state), settled)
    first = settled["w"].value - W
    second = ja.probe.set_weights(KEY, (params, state), W)[0]["w"].value - W
    assert (first.std(), second.std()) == pytest.approx((0.05, 0.05), rel=0.08)
    assert_uncorrelated(first, second)
    assert_close(ja.probe.hidden((settled, state))["w"], W)
    assert_close(ja.optim.settle({"w": ja.AnalogWeight(W + 0.1)}, state)["w"].value, W + 0.1)


def test_bad_use(layer):
    tile = ja.tile.init(KEY, W, device=ConstantStep())
    for call, message in [
        (lambda: ja.probe.hidden(layer[0]), r"a pair \(params, opt_state\)"),
        (lambda: ja.probe.hidden(ja.tile.init(None, W)), "tile with no device"),
        (lambda: ja.probe.hidden(layer, "kernel"), "did you mean 'layers/0/kernel'"),
        (lambda: ja.probe.set_hidden(layer, {"bufer": 0}), "did you mean 'buffer'"),
        (lambda: ja.probe.set_hidden(layer, {"buffer": W.T}), r"buffer has shape \(30, 40\)"),
        (lambda: ja.probe.set_hidden(layer, {"buffer": np.nan}), "buffer is not finite"),
        (lambda: ja.probe.set_hidden(layer, {"chopper": 0}), "other than 1 and -1"),
        (lambda: ja.probe.set_hidden(layer, {"chopper": 1.5}), "use whole ones"),
        (lambda: ja.probe.set_hidden(layer, {"slow.w_min": 2}), "slow.w_min exceeds slow.w_max"),
        (lambda: ja.probe.set_hidden(tile, {"symmetry_point": 0}), "reference_variation=0"),
        (lambda: ja.probe.pulse_counts(layer), "count_pulses=True"),
        (lambda: ja.probe.reset(KEY, tile, array="fast"), "has only one"),
        (lambda: ja.probe.age(KEY, tile, 1), "no device that drifts"),
        (lambda: ja.probe.age(KEY, tile, -1), "seconds is -1"),
        (lambda: ja.probe.write_verify(KEY, tile, W, tolerance=0), "tolerance is 0"),
    ]:
        with refused(message):
            call()

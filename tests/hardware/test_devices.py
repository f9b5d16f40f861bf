import numpy as np
import pytest
from support import KEY, assert_close, assert_uncorrelated, keys, refused

import jaxanalog as ja
from jaxanalog.devices import (
    ConstantStep,
    ExponentialStep,
    Ideal,
    LinearStep,
    PiecewiseStep,
    PowerStep,
    SoftBounds,
)

ONE_SLOT = ja.Pulses(max_length=1, scheme="implicit")


def pulse(state, count, key=KEY):
    """Send `count` pulses to every device: up if positive."""
    x, d = (np.ones((abs(count), n), "f") for n in state.weights.shape)
    return ja.tile.update(key, state, x, -np.sign(count) * d, 100.0, ONE_SLOT)


def array(device, size=2):
    return ja.tile.init(keys(1)[0], np.zeros((size, size), "f"), device=device)


def own(device, size):
    return array(device, size).hidden.fixed["only"]["only"]


def test_constant_steps_stop_at_the_bounds():
    state = array(ConstantStep(step=0.1, w_min=-0.3, w_max=0.75, asymmetry=0.5))
    for count, expected in [(5, 0.5), (5, 0.75), (-5, 0.5), (-20, -0.3)]:
        state = pulse(state, count)
        assert_close(state.weights, np.full((2, 2), expected))


def test_soft_bounds_are_approached_geometrically():
    state = array(SoftBounds(step=0.1, w_min=-0.5, w_max=2, asymmetry=-0.2))
    assert_close(pulse(state, 20).weights, np.full((2, 2), 2 * (1 - (1 - 0.08 / 2) ** 20)))
    assert_close(pulse(state, -20).weights, np.full((2, 2), -0.5 * (1 - (1 - 0.1 / 0.5) ** 20)))


def test_variation_has_its_stated_size():
    sizes = {"step": 0.2, "asymmetry": 0.05, "w_min": 0.1, "w_max": 0.15}
    device = SoftBounds(step=0.01, w_min=-2, **{f"{k}_variation": v for k, v in sizes.items()})
    cells = own(device, 200)
    up, down = cells["step_up"] / 0.01, cells["step_down"] / 0.01
    shares = [(up + down) / 2, 1 + (up - down) / 2, cells["w_min"] / -2, cells["w_max"]]
    for share, size in zip(shares, sizes.values(), strict=True):
        assert share.mean() == pytest.approx(1, abs=5 * size / 200)
        assert share.std() == pytest.approx(size, rel=0.02)
    assert_uncorrelated(*shares)


def test_large_variation_keeps_every_device_the_right_way_round():
    cells = own(ConstantStep(step_variation=2, w_min_variation=2, w_max_variation=2), 50)
    assert all((cells[name] >= 0).all() for name in ("step_up", "step_down", "w_max"))
    assert (cells["w_min"] <= 0).all()


def test_cycle_noise_is_new_for_each_pulse():
    state = array(ConstantStep(step=0.01, cycle_noise=0.4), 100)
    first, second = (pulse(state, 25, key).weights for key in keys(2))
    assert first.mean() == pytest.approx(0.25, abs=5 * 0.02 / 100)
    assert first.std() == pytest.approx(0.01 * 0.4 * 5, rel=0.04)
    assert_uncorrelated(first, second)


@pytest.mark.parametrize(
    ("kind", "reach"), [(ConstantStep, None), (PowerStep, 0.2), (SoftBounds, 0)]
)
def test_stuck_devices_hold_their_value(kind, reach):
    state = array(kind(step=0.01, cycle_noise=0.3, stuck_fraction=0.25, stuck_range=reach), 100)
    after = pulse(state, 25).weights
    stuck = after == state.weights
    assert np.isfinite(after).all()
    assert stuck.mean() == pytest.approx(0.25, abs=0.022)
    spread = (1 if reach is None else reach) / np.sqrt(3)
    assert after[stuck].std() == pytest.approx(spread, rel=0.05)


W = np.linspace(-0.45, 1.9, 6)
RANGE = {"step": 0.01, "w_min": -0.5, "w_max": 2}
S = 0.3 + 2 * 0.8 * W / 2.5


@pytest.mark.parametrize(
    ("device", "up", "down"),
    [
        (LinearStep(**RANGE, slope_up=0.6, slope_down=0.2), 1 - 0.3 * W, 1 + 0.4 * W),
        (LinearStep(**RANGE, slope_up=1, reverse_up=True, reverse_margin=0.5), 1 + W, 1),
        (SoftBounds(**RANGE, reference_offset=0.02), 1 - (W + 0.02) / 2, 1 + 2 * (W + 0.02)),
        (
            ExponentialStep(**RANGE, amplitude_up=0.2, steepness_up=2, stretch=0.8, shift=0.3),
            np.maximum(1 - 0.2 * np.exp(2 * S), 0),
            1 - 0.05 * np.exp(-3 * S),
        ),
        (
            PowerStep(**RANGE, power=2, power_asymmetry=0.25),
            ((2 - W) / 2.5) ** 2,
            ((W + 0.5) / 2.5) ** 1.5,
        ),
        (
            PiecewiseStep(**RANGE, table_up=[3, 1, 2], table_down=[0.5, 1]),
            np.interp(W, [-0.5, 0.75, 2], [3, 1, 2]),
            0.6 + 0.2 * W,
        ),
    ],
    ids=["linear", "reversed", "reference", "exponential", "power", "piecewise"],
)
def test_one_pulse_follows_the_familys_equation(device, up, down):
    state = ja.tile.init(KEY, np.float32([W]), device=device)
    for count, expected in [(1, up), (-1, -np.asarray(down))]:
        assert_close((pulse(state, count).weights[0] - W) / 0.01, expected + 0 * W, 1e-4)


def test_a_pulse_count_gives_aihwkits_soft_bounds():
    device = SoftBounds.from_pulse_count(pulses=100, rate=np.log(2) / 100, low=-0.5, high=0.5)
    values = device.w_min, device.w_max, device.step, device.asymmetry
    assert values == pytest.approx((-0.5, 1.5, 0.02 * np.log(2), 0.5))


@pytest.mark.parametrize(
    ("device", "spread"),
    [
        (SoftBounds(step=0.01, cycle_noise=0.5), 0.0025),
        (SoftBounds(step=0.01, cycle_noise=0.5, cycle_noise_kind="additive"), 0.005),
        (
            ExponentialStep(
                step=0.01, amplitude_up=0, cycle_noise=0.5, noise_floor=0.02, noise_slope=0.1
            ),
            0.5 * (0.01 + 0.02 + 0.05),
        ),
    ],
    ids=["proportional", "additive", "floor and slope"],
)
def test_the_kinds_of_cycle_noise(device, spread):
    state = ja.tile.init(KEY, np.full((100, 100), 0.5, "f"), device=device)
    assert pulse(state, 1).weights.std() == pytest.approx(spread, rel=0.03)


def test_write_noise_does_not_build_up_and_needs_a_pulse():
    state = array(ConstantStep(step=0.01, write_noise=5, write_noise_on_set=False), 100)
    assert not state.weights.any()
    x = np.arange(100)[None] < 50
    for key in keys(9):
        state = ja.tile.update(key, state, x, -np.ones((1, 100)), 0.01)
    assert not state.weights[50:].any()
    written = state.weights[:50]
    assert (written.mean(), written.std()) == pytest.approx((0.09, 0.05), rel=0.04)


def test_steps_cancel_at_a_subtracted_symmetry_point():
    device = PowerStep(step=0.01, power=1.5, asymmetry_variation=0.2, subtract_symmetry_point=True)
    state = array(device, 10)
    assert ja.probe.hidden(state)["reference"].std() > 0.05
    assert_close(pulse(state, 1).weights, -pulse(state, -1).weights, 1e-6)


def test_log_normal_and_inverted_steps():
    up = own(ConstantStep(step=1, step_variation=0.8, step_distribution="log_normal"), 200)[
        "step_up"
    ]
    assert (np.log(up).mean(), np.log(up).std()) == pytest.approx((0, 0.8), abs=0.02)
    up = own(ConstantStep(step_variation=1, allow_inverted=True), 200)["step_up"]
    assert (up < 0).mean() == pytest.approx(0.1587, abs=0.01)


def test_decay_and_diffusion_act_once_in_each_update():
    state = array(Ideal(lifetime=10, reset_value=0.5, diffusion=0.01), 100)
    for key in keys(8):
        state = ja.tile.update(key, state, np.zeros((3, 100)), np.zeros((3, 100)), 0.1)
    spread = 0.01 * np.sqrt(sum(0.81**k for k in range(1, 9)))
    assert state.weights.mean() == pytest.approx(0.5 * (1 - 0.9**8), abs=5 * spread / 100)
    assert state.weights.std() == pytest.approx(spread, rel=0.03)


def test_a_device_with_no_symmetry_point_keeps_both_signs():
    device = ja.presets.capacitor.replace(subtract_symmetry_point=True)
    hidden = ja.probe.hidden(ja.tile.init(KEY, np.zeros((40, 40), "f"), device=device))
    assert (hidden["w_min"] < hidden["reference"]).all()
    assert (hidden["reference"] < hidden["w_max"]).all()
    assert 0.2 < (hidden["reference"] == 0).mean() < 0.6


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ja.presets.pcm.replace(subtract_symmetry_point=True), "w_min < 0 < w_max"),
        (lambda: ja.devices.LinearStep(subtract_symmetry_point=True), "needs a slope"),
        (lambda: ja.devices.PiecewiseStep(table_down=[-1, 0]), "no pulse lowers"),
        (lambda: ja.devices.ExponentialStep(amplitude_down=1e3), "no down step anywhere"),
        (lambda: ja.cells.Parallel(devices=[ja.presets.ecram] * 2, gains=[1, -1]), "gains is"),
        (lambda: ja.optim.tiki_taka(1, ja.presets.ecram, key=KEY, slow_gain=-1), "slow_gain is"),
    ],
)
def test_hardware_that_could_not_learn_is_refused(build, message):
    with refused(message):
        build()


def test_an_unknown_preset_names_the_nearest():
    with pytest.raises(AttributeError, match="did you mean 'ecram'"):
        ja.presets.ecrum  # noqa: B018

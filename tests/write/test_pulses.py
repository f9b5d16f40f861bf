"""Pulse trains against their closed forms, and the engines against a pulse-by-pulse loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine_agreement import QUICK, TOLERANCE, errors
from support import KEY, assert_close, assert_uncorrelated, keys, normal, refused

import jaxanalog as ja
from jaxanalog._src.hardware.devices.sampling import sample
from jaxanalog._src.write.pulses.fast_engine import counts_in, shortcut, tallied
from jaxanalog._src.write.pulses.words import Word
from jaxanalog.devices import ConstantStep, SoftBounds

STEP = 2.0**-10
LARGE = (65, 33)  # Smaller tiles are always replayed.
UNMANAGED = {"update_management": False, "length_management": False}


def changes(state, x, d, rate, pulses, trials):
    update = jax.jit(lambda key: ja.tile.update(key, state, x, d, rate, pulses).weights)
    return np.float64([update(key) for key in keys(trials)]) - np.asarray(state.weights)


def slots_and_chances(x, d, rate, pulses):
    """For one tile: each row's train length, and each device's chance of a pulse in a slot."""
    products = rate / STEP * np.abs(x[:, :, None] * d[:, None, :])
    length = np.full((len(x), 1, 1), pulses.max_length)
    if pulses.length_management:
        length = np.ceil(products.max((1, 2), keepdims=True)).clip(1, length)
    return length, products / length


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    ("rows", "rate", "options", "sizes"),
    [
        (1, 0.02, {}, {}),
        (40, 0.01, {"engine": "exact"}, {}),
        (5, 0.004, {"length_management": False}, {}),
        (5, 0.004, UNMANAGED, {}),
        (40, 0.01, {}, {"max_inputs": 3, "max_outputs": 2}),
        (700, 0.0003, {}, {"max_inputs": 3, "max_outputs": 2}),  # Mostly single pulses.
        (40, 0.01, {"engine": "kernel"}, {"max_inputs": 3}),
        (300, 0.004, UNMANAGED, {}),  # Many words.
    ],
)
def test_the_update_has_its_closed_form_mean_and_variance(rows, rate, options, sizes):
    rng, pulses, trials = np.random.default_rng(0), ja.Pulses(**options), 1500
    x, d = (rng.uniform(0.3, 1, (rows, n)) * rng.choice([-1, 1], (rows, n)) for n in (7, 5))
    x[1::3], d[2::7] = 0, 0
    device = ConstantStep(step=STEP, w_min=-9, w_max=9, cycle_noise=0.5)
    state = ja.tile.init(KEY, np.zeros((7, 5), "f"), ja.TileConfig(**sizes), device)
    moved = changes(state, x, d, rate, pulses, trials)

    variance = np.zeros((7, 5))
    for i in np.array_split(range(7), -(-7 // sizes.get("max_inputs", 7))):
        for j in np.array_split(range(5), -(-5 // sizes.get("max_outputs", 5))):
            length, p = slots_and_chances(x[:, i], d[:, j], rate, pulses)
            variance[np.ix_(i, j)] = STEP**2 * (length * p * (1 - p + 0.5**2)).sum(0)
    assert (np.abs(moved.mean(0) + rate * x.T @ d) < 4.5 * np.sqrt(variance / trials)).all()
    np.testing.assert_allclose(moved.var(0), variance, rtol=5 * np.sqrt(2.5 / trials))
    assert (moved.var(0) / variance).mean() == pytest.approx(1, abs=0.04)


def test_devices_share_pulses_only_along_the_lines_of_a_tile():
    state = ja.tile.init(
        KEY, np.zeros((4, 4)), ja.TileConfig(max_inputs=2), ConstantStep(step=STEP)
    )
    moved = changes(state, np.ones((9, 4)), np.ones((9, 4)), STEP / 4, ja.Pulses(), 3000)
    # Each line fires half the time: (1/8 - 1/16) / (3/16).
    for neighbour in (moved[:, 0, 1], moved[:, 1, 0]):
        assert np.corrcoef(moved[:, 0, 0], neighbour)[0, 1] == pytest.approx(1 / 3, abs=0.08)
    assert_uncorrelated(moved[:, 0, 0], moved[:, 1, 1], moved[:, 2, 0], moved[:, 3, 1])


def test_a_huge_rate_saturates_the_errors_and_not_the_inputs():
    state = ja.tile.init(KEY, np.zeros((3, 3)), device=ConstantStep(step=STEP))
    x, d = np.array([[2, 1, 0]]), np.array([[-1e30, 1e-3, 0]])
    moved = changes(state, x, d, 1e30, ja.Pulses(), 200) / STEP
    assert (moved[:, 0] == [31, -31, 0]).all()
    assert moved[:, 1, 0].mean() == pytest.approx(15.5, abs=1)
    assert (moved[:, 2] == 0).all()


@pytest.mark.parametrize("engine", ["fast", "exact"])
@pytest.mark.parametrize("rows", [20, 400])
def test_rows_act_in_order(engine, rows):
    state = ja.tile.init(KEY, np.zeros((1100, 2)), device=ConstantStep(step=0.125))
    x, d = np.ones((rows, 1100)), -np.ones((rows, 2))
    d[-3:, 0], d[:3, 1] = 1, 1
    new = ja.tile.update(KEY, state, x, d, 0.125, ja.Pulses(engine=engine))
    np.testing.assert_array_equal(new.weights, [[0.625, 1]] * 1100)


def random_words(*shape):
    return jnp.asarray(np.random.default_rng(0).integers(0, 2**32, (2, *shape), np.uint32))


def tally_of(slots, is_up):
    tally = jnp.zeros(slots.shape[1:], "int32")
    for word in zip(slots, is_up, strict=True):
        tally = tallied(tally, Word(*word), is_ordered=True)
    return tally


def test_a_tally_counts_pulses_and_the_pairs_with_the_up_pulse_first():
    slots, is_up = random_words(7, 64)
    slots = slots.at[:, :3].set(2**32 - 1)  # The largest counts, and the most pairs.
    half = np.uint32([2**32 - 1] * 3 + [2**16 - 1] + [0] * 3)
    is_up = is_up.at[:, 0].set(0).at[:, 1].set(2**32 - 1).at[:, 2].set(half)
    up, down = (
        (np.asarray(m).T[..., None] >> np.arange(32) & 1).reshape(64, -1)
        for m in (slots & is_up, slots & ~is_up)
    )
    tally = tally_of(slots, is_up)
    np.testing.assert_array_equal(counts_in(tally), [up.sum(1), down.sum(1)])
    np.testing.assert_array_equal(tally >> 16, (up.cumsum(-1) * down).sum(-1))


@pytest.mark.parametrize("kind", [ConstantStep, SoftBounds])
def test_the_shortcut_takes_safe_devices_and_leaves_those_at_a_bound(kind):
    device, w = kind(step=0.001, cycle_noise=0.3), jnp.zeros((2, 32)).at[1].set(1)
    tally = tally_of(*random_words(2, 2, 32))
    new = shortcut(device, sample(device, KEY, w.shape), w, tally, normal(0, 2, 32))
    assert (np.abs(new[0]) > 0).all()
    assert np.isnan(new[1]).all()


@pytest.mark.parametrize("rows", [64, 600])
def test_without_noise_the_engines_give_the_same_weights(rows):
    device = ja.presets.gokmen_vlasov.replace(step=0.02, cycle_noise=None, stuck_fraction=0.1)
    state = ja.tile.init(
        KEY, normal(0, *LARGE), ja.TileConfig(max_inputs=40, max_outputs=16), device
    )
    for rate in (1e-4, 0.02):  # Few devices touched, and nearly all.
        x, d = normal(1, rows, LARGE[0]), normal(2, rows, LARGE[1])
        fast, exact = (
            ja.tile.update(KEY, state, x, d, rate, ja.Pulses(engine=engine)).weights
            for engine in ("fast", "exact")
        )
        assert (exact != state.weights).any()
        assert_close(fast, exact, 1e-4)


@pytest.mark.parametrize("step", [0.01, 0.05])
def test_the_second_order_step_follows_the_order_of_the_pulses(step):
    """Ignoring the order, or the bend of the response, gives errors of 0.003 to 0.04."""
    w = np.random.default_rng(0).uniform(-0.9, 0.9, LARGE)
    state = ja.tile.init(KEY, w, device=SoftBounds(step=step))
    x, d = normal(1, 64, LARGE[0]), normal(2, 64, LARGE[1])
    fast, exact = (
        ja.tile.update(KEY, state, x, d, step, ja.Pulses(engine=engine)).weights
        for engine in ("fast", "exact")
    )
    assert 0 < np.abs(fast - exact).max() < 1e-3


@pytest.mark.parametrize(("noise", "left"), [(2.5, 0), (4.0, 1)])
def test_the_shortcut_leaves_devices_whose_noise_feeds_back(noise, left):
    """Two pulses of 0.02, far from the bounds: the feedback is 0.005 or 0.0128."""
    device, zero = SoftBounds(step=0.02, cycle_noise=noise), jnp.zeros(1)
    tally = tally_of(jnp.uint32([[3]]), jnp.uint32([[1]]))
    assert np.isnan(shortcut(device, sample(device, KEY, (1,)), zero, tally, zero)) == left


@pytest.mark.parametrize("case", QUICK, ids=str)
def test_the_fast_engine_agrees_with_exact_replay(case):
    assert np.max(errors(case)) < TOLERANCE


@pytest.mark.parametrize("pulses", [ja.Pulses(), ja.Pulses(engine="exact", **UNMANAGED)])
def test_zeros_send_no_pulse_and_bad_values_spoil_every_weight(pulses):
    state = ja.tile.init(KEY, normal(0, 300, 4), device=ja.presets.gokmen_vlasov)
    x, d = normal(1, 3, 300), normal(2, 3, 4)
    update = jax.jit(lambda *args: ja.tile.update(KEY, state, *args, pulses).weights)
    for args in [(0 * x, d, 0.1), (x, 0 * d, 0.1), (0 * x, 0 * d, 0.1), (x, d, 0.0)]:
        np.testing.assert_array_equal(update(*args), state.weights)
    for bad in (np.nan, np.inf, -np.inf):
        bad_x, bad_d = x.copy(), d.copy()
        bad_x[1, 2] = bad_d[1, 2] = bad
        for args in [
            (bad_x, d, 0.1),
            (x, bad_d, 0.1),
            (0 * x, bad_d, 0.1),
            (x, d, bad),
            (x, d, -1.0),
        ]:
            assert np.isnan(update(*args)).all()
    np.testing.assert_array_equal(
        ja.tile.update(KEY, state, x[:0], d[:0], 1).weights, state.weights
    )


def test_too_many_slots_are_refused():
    state, rows = ja.tile.init(KEY, np.zeros((1, 1)), device=ConstantStep()), np.ones((2**15, 1))
    with refused("use shorter trains"):
        ja.tile.update(KEY, state, rows, rows, 0.1, ja.Pulses(max_length=2**16))

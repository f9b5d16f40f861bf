"""The pulse schemes without chance, and the settings of the trains, against their formulas."""

import numpy as np
import pytest
from support import KEY, assert_close, keys, normal

import jaxanalog as ja

STEP = 2.0**-8
UNMANAGED = {"update_management": False, "length_management": False}
X, D = np.clip(normal(0, 3, 7) / 2, -1, 1), np.clip(normal(1, 3, 5) / 2, -1, 1)
STATE = ja.tile.init(KEY, np.zeros((7, 5), "f"), device=ja.devices.ConstantStep(step=STEP))


def sent(rate, key=KEY, x=X, d=D, **settings):
    state, counts = ja.tile.update(key, STATE, x, d, rate, ja.Pulses(**settings), count_pulses=True)
    assert_close(state.weights / STEP, counts["pulses_up"] - counts["pulses_down"])
    return np.array([counts["pulses_up"], counts["pulses_down"]])


def by_direction(counts):
    return [np.maximum(sign * counts, 0).sum(0) for sign in (-1, 1)]


def test_mean_count():
    x, d = np.round(10 * X), np.round(10 * D)
    expected = by_direction(np.round(x[:, :, None] * d[:, None] / 10))
    counts = sent(10 * STEP, scheme="mean_count", max_length=10, **UNMANAGED)
    np.testing.assert_array_equal(counts, expected)


def test_implicit_counts_with_resolutions_and_grown_trains():
    x, d = np.round(4 * X) / 4, np.round(8 * D) / 8
    settings = {"input_resolution": 1 / 4, "error_resolution": 1 / 8, "grow_length": True}
    counts = sent(20.5 * STEP, scheme="implicit", max_length=4, **settings, **UNMANAGED)
    np.testing.assert_array_equal(counts, by_direction(np.round(21 * x[:, :, None] * d[:, None])))


def test_a_small_error_weight_saturates_the_largest_errors():
    x, d = np.ones((1, 7)), np.array([[-1, -0.5, -0.25, -0.125, 0]])
    counts = sent(16 * STEP, x=x, d=d, scheme="implicit", error_weight=0.5)
    assert counts[0, 0].tolist() == [8, 8, 4, 2, 0]


def test_stochastic_rounding_of_the_probabilities_is_unbiased():
    settings = {"input_resolution": 1.0, "error_resolution": 1.0, "rounding": "stochastic"}
    counts = np.array(
        [sent(4 * STEP, key, max_length=4, **settings, **UNMANAGED) for key in keys(400)]
    )
    assert (counts % 4 == 0).all()
    np.testing.assert_allclose(
        counts.mean(0), by_direction(4 * X[:, :, None] * D[:, None]), atol=0.5
    )


@pytest.mark.parametrize(("scheme", "expected"), [("none", 0.25), ("floating_point", 0.75)])
def test_without_pulses_only_the_bounds_can_remain(scheme, expected):
    x, d = np.ones((3, 7)), np.array([[-1.0], [-1.0], [1.0]]) * np.ones(5)
    state = ja.tile.update(KEY, STATE, x, d, 0.75, ja.Pulses(scheme=scheme))
    assert (state.weights == expected).all()

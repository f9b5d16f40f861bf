"""Cells, driven by whole pulses."""

import numpy as np
import pytest
from support import KEY, assert_close, assert_uncorrelated, refused

import jaxanalog as ja
from jaxanalog.cells import OneSidedPair, Parallel, ReferencePair
from jaxanalog.devices import ConstantStep, Ideal

STEP = 0.125
DEVICE = ConstantStep(step=STEP)
ONE_SLOT = ja.Pulses(max_length=1, scheme="implicit")


def pulse(state, *signs, pulses=ONE_SLOT):
    x, d = (np.ones((len(signs), n), "f") for n in state.weights.shape)
    d *= -np.float32(signs)[:, None]
    return ja.tile.update(KEY, state, x, d, 100.0, pulses, count_pulses=True)


def array(cell, w=0.0, shape=(2, 3), **tiles):
    return ja.tile.init(KEY, np.full(shape, w, "f"), ja.TileConfig(**tiles), cell)


def values(state):
    devices = state.hidden.state["only"].devices
    return {name: device["w"][0, 0] / STEP for name, device in devices.items()}


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"choice": "all"}, [4, 4, 4]),
        ({"choice": "sequential", "first": 2}, [1, 1, 2]),
        ({"choice": "fixed", "first": 1}, [0, 4, 0]),
    ],
)
def test_parallel_devices_get_their_rows_and_add_up(options, steps):
    state = array(Parallel(devices=[DEVICE] * 3, gains=[1, 0.5, -0.25], **options))
    for _ in range(2):
        state, _ = pulse(state, 1, 1)
    assert list(values(state).values()) == steps
    assert_close(state.weights, np.full((2, 3), STEP * np.dot(steps, [1, 0.5, -0.25])))
    assert_close(state.with_weights(np.full((2, 3), -0.3)).weights, np.full((2, 3), -0.3))


def test_each_tile_picks_one_device_for_each_row():
    cell = Parallel(devices=[ConstantStep(), ConstantStep(w_max=2)], choice="random")
    _, counts = pulse(array(cell, shape=(400, 4), max_inputs=2, max_outputs=2), *[1] * 20)
    first = counts["device0.pulses_up"]
    assert (first + counts["device1.pulses_up"] == 20).all()
    assert (first[::2, ::2] == first[1::2, 1::2]).all()
    assert (first.mean(), first.var()) == pytest.approx((10, 5), rel=0.25)
    assert_uncorrelated(first[::2, 0], first[::2, 2])


def test_a_reference_is_subtracted_and_never_written():
    state = ja.probe.set_hidden(array(ReferencePair(device=DEVICE)), {"reference.w": 2 * STEP})
    state, _ = pulse(state, *[1] * 10)
    assert values(state) == {"device": 8, "reference": 2}
    assert (state.weights == 6 * STEP).all()


@pytest.mark.parametrize("mirrored", [None, "minus"])
def test_a_one_sided_pair_fills_up(mirrored):
    state = array(OneSidedPair(device=DEVICE.replace(w_min=-0.5), mirrored=mirrored), -STEP)
    state, counts = pulse(state, *[1, -1] * 5, 1, pulses=ja.Pulses(max_length=1))
    assert values(state) == {"plus": 6, "minus": -4 if mirrored else 6}
    assert (state.weights == (2 * STEP if mirrored else 0)).all()
    assert [n[0, 0] for n in counts.values()] == ([5, 0, 0, 6] if mirrored else [0, 5, 0, 6])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"refresh_period": 2}, {"plus": 3, "minus": 0}),
        ({"refresh_period": 10, "refresh_unit": "rows"}, {"plus": 5, "minus": 1}),
    ],
)
def test_a_refresh_keeps_the_difference(options, expected):
    """By row 10 the pair holds 7 and 3. Left alone, `plus` would stop at 8."""
    state = array(
        OneSidedPair(device=DEVICE, refresh_pulses=ja.Pulses(scheme="implicit"), **options)
    )
    state, _ = pulse(state, 1, 1, 1, -1, -1, -1, 1)
    assert values(state) == {"plus": 4, "minus": 3}
    last = [1, 1, 1, -1, 0, 0, 0] if "refresh_unit" not in options else [1, 1, 1, -1, 1, 0, 0]
    assert values(pulse(state, *last)[0]) == expected


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Parallel, {}, "devices is missing"),
        (Parallel, {"devices": []}, "devices is empty"),
        (Parallel, {"devices": DEVICE}, "use a list"),
        (Parallel, {"devices": [ja.presets.pcm_pair]}, r"devices\[0\] is .*use a device"),
        (Parallel, {"devices": [DEVICE], "gains": [1, 2]}, "one gain for each"),
        (
            Parallel,
            {"devices": [DEVICE] * 2, "gains": [0, 1], "choice": "fixed"},
            "do not raise the weight",
        ),
        (Parallel, {"devices": [DEVICE] * 2, "first": 2, "choice": "fixed"}, "first is 2"),
        (Parallel, {"devices": [DEVICE] * 2, "first": 1}, "needs choice="),
        (OneSidedPair, {"device": Ideal()}, "never fills up"),
        (OneSidedPair, {"device": ja.presets.pcm, "mirrored": "plus"}, "device.w_min is 0.0"),
        (OneSidedPair, {"device": DEVICE, "refresh_high": 0.5}, "needs refresh_period"),
    ],
)
def test_bad_cells(kind, fields, message):
    with refused(message):
        kind(**fields)

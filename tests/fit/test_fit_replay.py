"""A fit resembles its measurement when the simulator replays it, or else it is refused."""

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from measurements import HIGH, LOW, STEPS, measure, measure_memory
from support import KEY, refused

import jaxanalog as ja
from jaxanalog.fit import MemoryData, PulseData

CALM = measure("SoftBounds", 0, cycle=0.1)
G, WAYS = CALM.readings[0], CALM.directions[0]
TIMES = np.geomspace(20, 1e6, 12)
UNLIKE = "does not resemble the readings"


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def soft_bounds(*data):
    return ja.fit.device(PulseData(*data, unit="µS"), family="SoftBounds")


def retention(g, seconds):
    """The data of `g[devices, times]`."""
    device, time = np.indices(g.shape).reshape(2, -1)
    return MemoryData(g.ravel(), None, np.asarray(seconds, float)[time], device.tolist())


def assert_is_the_calm_device(found):
    values = [found.estimates[name].value for name in (*STEPS, "low", "high")]
    np.testing.assert_allclose(values, [*STEPS.values(), LOW, HIGH], rtol=0.03)


@pytest.mark.parametrize(
    ("readings", "ways"),
    [
        (G, np.roll(WAYS, 60)),
        (G, np.ones_like(WAYS)),
        (G * np.linspace(1, 0.3, len(G)), WAYS),
        (30 + 10 * np.sin(np.arange(len(G)) / 17), WAYS),
    ],
    ids=["late turns", "no turns", "wearing out", "another signal"],
)
def test_a_device_that_is_unlike_its_readings_is_refused(readings, ways):
    with refused(f"{UNLIKE}.*--pattern"):
        soft_bounds(readings, ways)


def test_two_devices_are_not_fitted_as_one():
    with refused(f"{UNLIKE}.*--device-per"):
        soft_bounds([G, 2 * G], [WAYS, WAYS])


def test_a_noisy_set_does_not_make_an_abrupt_reset_go_up():
    up = 0.3 + np.cumsum(0.018 * (1 + 6 * noise(300)) * np.minimum(np.arange(300) / 100, 1))
    down = 0.15 + 0.5 * 0.96 ** np.arange(200) + 0.005 * noise(200)
    found = soft_bounds(np.r_[np.abs(up), down], np.repeat([1, -1], [300, 200]))
    state = ja.tile.init(KEY, jnp.full((1, 2000), 0.9), device=found.device)
    after = ja.tile.update(
        KEY, state, jnp.ones(1), jnp.full(2000, 9.0), 1.0, ja.Pulses(max_length=1)
    )
    assert (after.weights < 0).all()
    assert found.estimates["cycle_noise_up"].value > 2
    assert "StepTable" in repr(found)


def test_no_bound_is_a_negative_conductance():
    line = np.linspace(1, 20, 60)  # Soft bounds would explain it best from far below 0.
    found = soft_bounds(np.r_[line, line[::-1]] + 0.05 * noise(120), np.repeat([1, -1], 60))
    assert min(found.estimates["low"][:3]) >= 0
    with refused("no conductance is below 0.*--unit none"):
        soft_bounds(G - 30, WAYS)


@pytest.mark.parametrize(
    ("places", "value"),
    [([400], 1e4), ([400], -50), ([400], 0), ([449], 500), ([400, 401], 1e4)],
    ids=["high", "negative", "zero", "at a turn", "two in a row"],
)
def test_a_bad_reading_of_a_device_is_left_out_and_counted(places, value):
    found = soft_bounds(np.where(np.isin(np.arange(len(G)), places), value, G), WAYS)
    assert_is_the_calm_device(found)
    assert np.flatnonzero(np.isnan(found.curves[0])).tolist() == places
    assert f"around them: {len(places)}, from reading {places[0] + 1} " in found.notes[0]


def test_a_device_unlike_all_others_is_left_out_and_counted():
    data = measure("SoftBounds", 0, cycle=0.1, cycles=1, devices=6)
    found = soft_bounds([*data.readings[:5], 9 * data.readings[5]], data.directions, range(6))
    assert_is_the_calm_device(found)
    assert "unlike all others: 1, from that of trace 6" in found.notes[0]


@pytest.mark.parametrize("kind", ["device", "memory"])
def test_one_error_serves_the_report_the_picture_and_the_result(kind):
    if kind == "device":
        found = soft_bounds(G, WAYS)
        misses = G - found.curves[0]
    else:
        found = ja.fit.memory(measure_memory(0))
        misses = found.data.conductances - found.curves
    assert found.error == pytest.approx(np.mean(misses**2) ** 0.5)
    words = f"error {found.error:.3g} µS"
    assert words in repr(found)
    assert words in ja.plot.fit(found, ax=Figure().add_subplot()).get_title()


def test_cycle_noise_does_not_shrink_the_step_at_the_end_of_a_table():
    fits = (
        ja.fit.device(measure("PiecewiseStep", seed), family="PiecewiseStep") for seed in range(30)
    )
    ends = np.array([found.estimates["table_down[4]"].value for found in fits])
    assert abs(ends.mean() - 1.4) < 3 * ends.std(ddof=1) / len(ends) ** 0.5


def test_a_late_onset_is_fitted():
    seconds = np.arange(1, 301)
    g = 20 * (1 + (seconds - 1) / 100) ** -0.2 * (1 + 0.002 * noise(1, 300))
    memory = ja.fit.memory(retention(g, seconds)).memory
    assert memory.g_max == pytest.approx(20, rel=0.005)
    found = [memory.onset, *memory.exponent, *memory.read_noise]
    np.testing.assert_allclose(found, [100, 0.2, 0.002], rtol=0.15)


def test_one_device_does_not_set_a_memorys_range():
    first = np.r_[np.tile([10, 20, 30, 40], 15) + 0.1 * noise(60), 65]
    found = ja.fit.memory(retention(first[:, None] * (TIMES / 20) ** -0.02, TIMES))
    assert found.memory.g_max == pytest.approx(40, rel=0.01)
    assert "devices left out, as far above all others: 1, from 65 µS" in found.notes[0]


@pytest.mark.parametrize("value", [-0.02, 0, 400])
def test_a_bad_reading_of_a_memory_is_left_out_and_counted(value):
    g = np.arange(2, 26, 2)[:, None] * (TIMES / 20) ** -0.03 * (1 + 0.005 * noise(12, 12))
    g[3, 7] = value
    found = ja.fit.memory(retention(g, TIMES))
    assert found.memory.exponent == pytest.approx((0.03,), rel=0.03)
    assert np.flatnonzero(np.isnan(found.curves)).tolist() == [3 * 12 + 7]
    assert f": 1, from {value} µS" in found.notes[0]
    g[:, 7] = -0.02
    with refused("12 readings of 0 or less"):
        ja.fit.memory(retention(g, TIMES))


@pytest.mark.parametrize("devices", [1, 3, 40])
@pytest.mark.parametrize(
    "kept",
    [
        0.4 + 0.6 * np.exp(-TIMES / 2000),
        np.where(TIMES > 3000, 0.5, 1),
        1 + 0.3 * np.sin(np.linspace(0, np.pi, 12)),
    ],
    ids=["levelling off", "a jump", "up and down"],
)
def test_drift_that_is_no_power_law_is_refused(kept, devices):
    first = np.linspace(20, 10, devices)[:, None]
    with refused(f"{UNLIKE}.*CustomMemory"):
        ja.fit.memory(retention(first * kept * (1 + 0.003 * noise(devices, 12)), TIMES))
    rough = first * (TIMES / 20) ** -0.05 * (1 + 0.05 * noise(devices, 12))
    memory = ja.fit.memory(retention(rough, TIMES)).memory
    assert np.mean(memory.exponent) == pytest.approx(0.05, rel=0.25)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: 1000 * g, "check the units of both"),
        (lambda g: g[::-1], "do not rise with their targets"),
        (np.random.default_rng(0).permutation, "do not rise with their targets"),
    ],
    ids=["nanosiemens", "reversed", "shuffled"],
)
def test_readings_must_be_of_their_targets(change, message):
    targets = np.linspace(1, 25, 2000)
    with refused(message):
        ja.fit.memory(MemoryData(change(targets), targets))

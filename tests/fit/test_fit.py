"""Fits recover known devices and memories, and say what they cannot."""

import sys
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fit_coverage import SPREAD, covered
from measurements import FAMILIES, HIGH, LOW, STEPS, measure, measure_memory, memory_truth, truth
from scipy import signal
from support import KEY, assert_close, refused

import jaxanalog as ja
from jaxanalog._src.fit import ramps as _ramps
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.hardware.devices.sampling import nominal, sample
from jaxanalog.fit import PulseData


def fitted(family="SoftBounds", seed=0, write_noise=False, table=False, **options):
    data = measure(family, seed, **options)
    return ja.fit.device(data, family=family, write_noise=write_noise, table=table)


def assert_near(estimate, value, name=""):
    """Within twice the 95 % interval, which is about four standard errors."""
    centre, low, high, _ = estimate
    assert np.isfinite([low, high]).all(), name
    assert centre - 2 * (centre - low) <= value <= centre + 2 * (high - centre), name


def mean_steps(device, w):
    own = sample(nominal(device), KEY, w.shape)
    return np.array(physics.mean_steps(device, jnp.float32(w), own))


def says(found, text):
    return any(text in caveat for caveat in found.caveats)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_chosen_and_recovered(family):
    found = ja.fit.device(measure(family, 0, cycle=0.1, read=0.003))
    assert found.family == type(found.device).__name__ == family
    assert list(found.ranking.values()) == sorted(found.ranking.values())
    assert set(found.ranking) == set(FAMILIES)
    for name, value in truth(family, 0.1, 0.003).items():
        assert_near(found.estimates[name], value, name)
    w, (up, down, _) = np.linspace(-0.8, 0.8, 9), FAMILIES[family]
    expected = [STEPS["step_up"] * up(w), -STEPS["step_down"] * down(w)]
    np.testing.assert_allclose(mean_steps(found.device, w), expected, rtol=0.1, atol=1e-3)
    assert found.device.cycle_noise == pytest.approx(0.1, rel=0.25)


def test_the_drawn_curve_is_the_simulated_devices():
    found = fitted("ExponentialStep")
    low, high = (found.estimates[name].value for name in ("low", "high"))
    w, ways = 2 * (found.curves[0] - low) / (high - low) - 1, found.data.directions[0]
    up, down = mean_steps(found.device, w[:-1])
    following = np.clip(w[:-1] + np.where(ways[1:] > 0, up, down), -1, 1)
    is_inside = ways[1:] == ways[:-1]
    assert_close(following[is_inside], w[1:][is_inside], 1e-4)
    assert found.error == pytest.approx(
        np.mean((found.data.readings[0] - found.curves[0]) ** 2) ** 0.5
    )


def test_read_noise_is_not_taken_for_cycle_noise():
    reads, cycles = fitted(cycle=0, read=0.05), fitted(cycle=0.4, read=0)
    assert reads.estimates["cycle_noise"].low == 0
    assert reads.estimates["cycle_noise"].high < 0.3  # The readings' differences would give 2.5.
    assert reads.estimates["read_noise"].value == pytest.approx(0.05 * 18, rel=0.1)
    assert says(reads, "Cycle noise cannot be told from none")
    assert reads.device.write_noise is None
    assert cycles.estimates["read_noise"].high < 0.002 * 18
    assert cycles.device.cycle_noise == pytest.approx(0.4, rel=0.1)
    device = fitted(cycle=0, read=0.05, write_noise=True).device
    assert device.write_noise * device.step == pytest.approx(0.05, rel=0.1)


def test_nor_is_read_noise_that_lingers():
    data, rng = measure("SoftBounds", 0, cycle=0, read=0.01, cycles=8), np.random.default_rng(1)
    slow = signal.lfilter([0.6], [1, -0.8], rng.normal(size=2400))  # Its deviation is 1.
    found = ja.fit.device(
        PulseData(data.readings[0] + slow, data.directions[0]), family="SoftBounds"
    )
    assert found.estimates["cycle_noise"].value < 0.3  # From one pulse to the next it is over 1.
    assert found.estimates["read_noise"].value == pytest.approx(1, rel=0.2)
    assert says(found, "lingers")


def test_a_bound_far_beyond_the_readings_does_not_set_the_range():
    up, down = 50 - 50 * 0.995 ** np.arange(103), 20 * 0.9 ** np.arange(103)  # Both span 0 to 20.
    found = ja.fit.device(PulseData([up, down]), family="SoftBounds")
    assert (found.device.w_min, found.device.w_max) == pytest.approx((-1, 4), rel=0.01)
    assert_close(mean_steps(found.device, np.zeros(1)), np.array([[0.02], [-0.1]]), 1e-3)
    assert says(found, "The high bound is extrapolated")


@pytest.mark.parametrize("kind", ["proportional", "additive"])
def test_the_kind_of_cycle_noise_is_found(kind):
    device = fitted(additive=kind == "additive", read=0.003).device
    assert (device.cycle_noise_kind, device.cycle_noise) == (kind, pytest.approx(0.3, rel=0.15))


def test_variation_is_found_and_noise_is_not_taken_for_it():
    varied, alike = fitted(cycles=1, devices=40, **SPREAD), fitted(cycles=1, devices=40)
    for name, value in SPREAD.items():
        assert_near(varied.estimates[f"{name}_variation"], value, name)
        assert getattr(varied.device, f"{name}_variation") == pytest.approx(value, rel=0.45)
        assert alike.estimates[f"{name}_variation"].value < value / 2


def test_intervals_hold_the_truth_about_as_often_as_they_say():
    for case, sets in [("SoftBounds", 25), ("Memory", 40)]:
        hits = [hit for seed in range(sets) for hit in covered(case, seed).values()]
        assert 0.88 < np.mean(hits) < 0.995


def clipped(ways, up, down):
    w, rng = -1.0, np.random.default_rng(0)
    readings = [w := np.clip(w + (up if way > 0 else -down), -1, 1) for way in ways]
    return PulseData(readings + 0.003 * rng.normal(size=len(ways)), ways)


@pytest.mark.parametrize("down", [0.6, 1.5, 2])
def test_an_abrupt_reset_is_seen(down):
    data = clipped(np.tile(np.repeat([1, -1], 60), 4), 0.04, down)
    found = ja.fit.device(data, family="ConstantStep")
    assert found.estimates["step_up"].value == pytest.approx(0.04, rel=0.02)
    assert min(found.estimates["step_down"].value, 2) == pytest.approx(down, rel=0.02)
    assert says(found, "One down pulse reaches the bound") == (down == 2)
    if down == 2:
        with refused("do not move under the down pulses.*include the reading before it"):
            ja.fit.device(PulseData(np.split(data.readings[0], 8), [1, -1] * 4))


@pytest.mark.parametrize("states", [3, 5])
def test_a_few_coarse_steps_are_not_taken_for_noise(states):
    data = clipped(np.tile(np.repeat([1, -1], states), 20), 2 / states, 2 / states)
    found = ja.fit.device(data, family="ConstantStep")
    assert (found.device.step, found.device.w_max) == pytest.approx((2 / states, 1), rel=0.02)
    assert found.estimates["read_noise"].value == pytest.approx(0.003, rel=0.5)


def test_a_clock_and_late_first_readings_do_not_mislead_a_memory():
    data = measure_memory(0, devices=200, seconds=(0, 5, 30, 200, 3600, 86400), onset=25)
    kept = (data.seconds > 100) | (np.array(data.devices) % 2 == 0)
    columns = (data.conductances, data.targets, data.seconds + 1.7e9, np.array(data.devices))
    memory = ja.fit.memory(ja.fit.MemoryData(*(column[kept] for column in columns))).memory
    np.testing.assert_allclose(memory.exponent, 0.06, rtol=0.1)
    np.testing.assert_allclose(memory.programming_noise, 0.4, rtol=0.25)


def test_pulses_without_readings_count():
    data = measure("SoftBounds", 0)
    sparse = np.where(np.arange(1200) % 3, np.nan, data.readings[0])
    found = ja.fit.device(PulseData(sparse, data.directions[0]), family="SoftBounds")
    for name, value in truth("SoftBounds").items():
        assert_near(found.estimates[name], value, name)


def test_the_result_ignores_units_and_order():
    data = measure("SoftBounds", 0)
    ramps = [data.readings[0][max(end - 151, 0) : end] for end in range(150, 1201, 150)]
    ways = [1, -1] * 4
    others = PulseData([1e-6 * ramp + 3e-5 for ramp in ramps[::-1]], ways[::-1])
    first, second = (ja.fit.device(one, family="SoftBounds") for one in (data, others))
    assert first.device == second.device


def test_it_says_what_the_data_cannot_tell():
    rising = np.linspace(0, 1, 60) + 0.003 * np.random.default_rng(0).normal(size=60)
    found = ja.fit.device(PulseData(rising), family="ConstantStep")
    for text in ("All pulses go up", "One device", "No ramp stops at the high bound", "retention"):
        assert says(found, text)
    assert (found.estimates["low"].low, found.estimates["high"].high) == (0, np.inf)
    signed = ja.fit.device(PulseData(rising - 0.5), family="ConstantStep")
    assert signed.estimates["low"].low == -np.inf
    assert found.device.asymmetry == 0
    assert found.device.step == pytest.approx(2 / 59, rel=0.05)
    assert not says(fitted("ConstantStep"), "No ramp stops")
    with refused("family is 'PiecewiseStep', which needs 24 readings and has 15"):
        ja.fit.device(PulseData(rising[::4]), family="PiecewiseStep")


def test_flat_devices_are_stuck_and_a_sample_is_declared(monkeypatch):
    data = measure("SoftBounds", 0, devices=3)
    readings = [*data.readings, np.full(1200, LOW)]
    monkeypatch.setattr(_ramps, "MAX_RAMPS", 12)
    found = ja.fit.device(
        PulseData(readings, [data.directions[0]] * 4, range(4)), family="SoftBounds"
    )
    assert found.device.stuck_fraction == 0.25
    assert says(found, "even sample of 12 ramps, of 3 devices, and left 12 more out")


def test_a_table_keeps_the_steps_and_drops_the_read_noise():
    rng, ways = np.random.default_rng(0), np.tile(np.repeat([1, -1], 60), 40)
    w, readings = -1.0, []
    for way in ways:  # One pulse in four makes all of the change.
        w = np.clip(w + way * 0.16 * (rng.random() < 0.25), -1, 1)
        readings.append(w + 0.01 * rng.normal())
    device = ja.fit.device(PulseData(readings, ways), family="ConstantStep", table=True).device
    state = ja.tile.init(KEY, jnp.zeros((1, 20_000)), device=device)
    pulses = ja.Pulses(max_length=1)
    steps = np.ravel(
        ja.tile.update(KEY, state, jnp.ones(1), -jnp.ones(20_000), 1.0, pulses).weights
    )
    assert steps.mean() == pytest.approx(0.04, rel=0.3)
    assert steps.std() == pytest.approx(0.16 * (3 / 16) ** 0.5, rel=0.2)
    assert np.mean(np.abs(steps) < 0.04) == pytest.approx(0.75, abs=0.1)
    with refused("table needs more up pulses"):
        fitted(read=0.2, table=True)


def test_a_step_table_draws_its_rows():
    device = ja.devices.StepTable(step=0.1, steps_up=[[0, 0, 3]], steps_down=[[1, 2], [1, 2]])
    state, pulses = (
        ja.tile.init(KEY, jnp.zeros((1, 30_000)), device=device),
        ja.Pulses(max_length=1),
    )
    for error, levels, shares in [(-1, [0, 0.3], [2 / 3, 1 / 3]), (1, [-0.2, -0.1], [0.5, 0.5])]:
        new = ja.tile.update(KEY, state, jnp.ones(1), jnp.full(30_000, error), 1.0, pulses)
        found, counts = np.unique(np.round(new.weights, 5), return_counts=True)
        assert_close(found, np.float32(levels))
        assert_close(counts / 30_000, np.array(shares), 0.012)
    with refused("steps_up has rows of unequal length"):
        ja.devices.StepTable(steps_up=[[1], [1, 2]])


@pytest.mark.parametrize("clock", [{}, {"seconds": (0, 5, 30, 200, 3600, 86400), "onset": 25}])
def test_a_memory_is_recovered(clock):
    found = ja.fit.memory(measure_memory(0, devices=200, **clock))
    for name, estimate in found.estimates.items():
        assert_near(estimate, memory_truth(name), name)
    assert found.memory.onset == pytest.approx(clock.get("onset", 20), rel=0.1)
    assert (found.memory.g_min, found.memory.g_max) == (5, 20)


def test_a_measured_memory_follows_its_tables():
    memory = ja.memories.Measured(
        targets=(0, 20),
        programming_offset=(0, 1),
        programming_noise=(0, 0.4),
        g_max=20,
        exponent=(-0.05,),
        exponent_deviation=(0.01,),
        onset=10,
        compensation=None,
    )
    state = ja.tile.init(None, jnp.full((100, 100), 0.5).at[0, 0].set(1))
    chip = ja.tile.program(KEY, state, memory)
    first, later = (
        ja.inference.conductances(one)["tile_0_0"][0, 1:]
        for one in (chip, ja.tile.drift(jax.random.key(1), chip, 990))
    )
    exponents = -np.log(later / first) / np.log(100)
    found = [first.mean(), first.std(), exponents.mean(), exponents.std()]
    np.testing.assert_allclose(found, [10.5, 0.2, -0.05, 0.01], rtol=0.03)


def test_either_half_of_a_memorys_data_is_enough():
    data = measure_memory(0)
    first = data.seconds == 20
    programming = ja.fit.memory(ja.fit.MemoryData(data.conductances[first], data.targets[first]))
    drift = ja.fit.memory(ja.fit.MemoryData(data.conductances, None, data.seconds, data.devices))
    assert (programming.memory.exponent, drift.memory.programming_noise) == ((0,), (0,))
    assert says(programming, "Without times")
    assert says(drift, "Without targets")


def test_files_keep_the_result_and_users_text_stays_in_comments(tmp_path):
    data = measure("SoftBounds", 0)
    notes = ('title: a\n[device]\nstep = 9 \x00\x1b\r\u2028 "µ" \udc80',)
    found = ja.fit.device(
        PulseData(data.readings, data.directions, notes=notes), family="SoftBounds"
    )
    memory = ja.fit.memory(measure_memory(0))
    for one, result in [(memory, memory.memory), (found, found.device)]:
        one.save(path := tmp_path / "fit.toml")
        assert ja.fit.load(path) == result
    assert set(tomllib.loads(text := path.read_text("utf-8"))) == {"format", "device"}
    assert "# title: a [device] step = 9 \\x00" in text
    assert "<td>SoftBounds</td>" in found._repr_html_()


@pytest.mark.parametrize(
    "table",
    [
        "[device]\nkind = 'lab_code:f'",
        "[device]\nkind = 'SoftBounds'\nstep = 'lab_code:f'",
        "[memory]\nkind = 'Measured'\ncompensation = 'lab_code:f'",
        "[memory]\nkind = 'Measured'\nmapping.kind = 'lab_code:f'",
    ],
)
def test_loading_imports_no_code(table, tmp_path, monkeypatch):
    (tmp_path / "lab_code.py").write_text("def f(before, now): return 1.0")
    (path := tmp_path / "fit.toml").write_text(table)
    monkeypatch.syspath_prepend(tmp_path)
    with refused("lab_code:f"):
        ja.fit.load(path)
    assert "lab_code" not in sys.modules


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ja.fit.device(PulseData(np.full(30, HIGH), 1)), "readings are flat"),
        (lambda: ja.fit.device(PulseData([1, 2, 3.0], 1)), "3 values; give at least 10"),
        (lambda: ja.fit.device(np.arange(20.0)), "data is an array.*PulseData"),
        (
            lambda: ja.fit.device(PulseData(np.arange(20.0)), unit="uS"),
            "unit is given, but no file",
        ),
        (lambda: ja.fit.device("a.csv", family="soft"), "family is 'soft'"),
        (lambda: PulseData([1, np.inf, 3]), r"readings\[0\] is"),
        (lambda: PulseData(np.arange(20.0), 2), r"directions\[0\] is 2"),
        (lambda: ja.fit.MemoryData([1.0]), "both None"),
        (lambda: ja.fit.MemoryData([1.0], [1, 2]), "targets is"),
        (lambda: ja.fit.memory(ja.fit.MemoryData([2, 1], None, [1, 2], "aa")), "3 times or more"),
    ],
)
def test_bad_input_is_refused(make, message):
    with refused(message):
        make()


def test_a_file_may_hold_a_cell(tmp_path):
    (path := tmp_path / "cell.toml").write_text(
        "[device]\nkind = 'OneSidedPair'\ndevice = {kind = 'SoftBounds'}"
    )
    assert ja.fit.load(path) == ja.cells.OneSidedPair(device=ja.devices.SoftBounds())

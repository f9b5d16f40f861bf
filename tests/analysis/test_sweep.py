"""A sweep against the plain loop over its points."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from flax import nnx
from scipy import stats
from support import KEY, assert_close, normal, refused

import jaxanalog as ja

X = normal(0, 10, 6)
TILE = ja.TileConfig(forward=ja.IO(out_noise=0.1, out_noise_variation=0.3))
PCM = ja.presets.pcm_memory.replace(compensation=None)


def evaluating(tile=TILE):
    model = ja.nnx.AnalogLinear(6, 3, tile=tile, rngs=nnx.Rngs(0))
    model.eval()
    return model


def test_a_sweep_equals_the_plain_loop(tmp_path, capsys):
    over = {"forward.out_noise": [0, 0.3], "max_inputs": [None, 4], "memory.drift_scale": [2]}
    model, traced = evaluating(), []

    def power(chip, x):
        traced.append(chip)
        return jnp.mean(chip(x) ** 2)

    table = ja.sweep(
        power, model, PCM, key=KEY, chips=3, seconds=[1, 1e6], over=over, data=X, chunk=5
    )
    assert len(traced) == 2
    assert "24/24" in capsys.readouterr().err
    points, expected = list(itertools.product(*over.values(), [1, 1e6])), []
    for (noise, size, scale, seconds), number in itertools.product(points, range(3)):
        keys = jax.random.split(jax.random.fold_in(KEY, number), 3)
        chip = ja.inference.configure(model, {"forward.out_noise": noise, "max_inputs": size})
        chip = ja.inference.redraw(chip, key=keys[0])
        chip = ja.nnx.program(chip, PCM.replace(drift_scale=scale), key=keys[1])
        expected.append(power(ja.nnx.drift(chip, seconds=seconds, key=keys[2]), X))
    expected = np.reshape(expected, (-1, 3))
    assert_close(table.samples, expected)
    assert list(zip(*(table[name] for name in [*over, "seconds"]), strict=True)) == points
    interval = stats.t.interval(0.95, 2, expected.mean(1), stats.sem(expected, 1))
    assert_close((table["low"], table["high"]), interval, 1e-4)

    table.to_csv(tmp_path / "table.csv")
    stored = pandas.read_csv(tmp_path / "table.csv", na_values="none")
    pandas.testing.assert_frame_equal(stored, table.to_pandas(), check_dtype=False)
    assert len(repr(table).splitlines()) == table._repr_html_().count("<tr>") == 9


def test_linen_variables_are_swept_in_batches_with_several_metrics():
    dense = ja.linen.AnalogDense(3)
    variables = dense.init(KEY, X)

    def metrics(chip, key, x):
        y = dense.apply(chip, x)
        return {"mean": y.mean(), "power": jnp.mean(y**2)}

    over = {"forward.out_gain": np.array([1.0, 3.0])}
    table = ja.sweep(
        metrics, variables, key=KEY, chips=1, over=over, data=X, batch_size=4, progress=False
    )
    y = dense.apply(variables, X)
    assert table["metric"].tolist() == ["mean", "power"] * 2
    assert_close(
        table["mean"], np.array([y.mean(), (y**2).mean(), 3 * y.mean(), 9 * (y**2).mean()])
    )
    assert np.isnan(table["low"]).all()


def test_batches_have_their_own_noise_and_more_chips_need_no_larger_program():
    model, sizes = evaluating(ja.TileConfig(forward=ja.IO(out_noise=1))), []

    def first(chip, x):
        jax.debug.callback(lambda a: sizes.append(len(jax.live_arrays())), x)
        return chip(x)[0, 0]

    table = ja.sweep(first, model, key=KEY, chips=200, data=0 * X[:4], batch_size=1, progress=False)
    assert table["std"][0] == pytest.approx(0.5, rel=0.15)
    assert max(sizes[-20:]) <= max(sizes[:20]) + 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"over": {"forward.out_nose": [1]}},
            "forward.out_nose is not a setting; did you mean 'out_noise'",
        ),
        ({"over": {"memory.drift": [1]}}, "memory.drift is not a setting"),
        ({"over": {"weight_noise.additive": [1]}}, "since weight_noise is None"),
        ({"over": {"input_range": [None], "forward.out_noise": []}}, "forward.out_noise is empty"),
        ({"over": {"forward.out_noise": 0.1}}, "use a list of values"),
        ({"over": {"forward.out_noise": [0.1, -1]}}, "forward.out_noise is -1"),
        ({"over": {"memory.g_min": [1, 30]}}, "memory.g_min is 30"),
        ({"seconds": [1, -1]}, "seconds is -1"),
        ({"seconds": 1, "memory": None}, "pass a memory model"),
        ({"over": {"memory.drift_scale": [1, 2]}}, "acts only as chips drift"),
        ({"chips": 0}, "chips is 0"),
        ({"data": (X, X)}, r"use a function of \(chip, data, data\)"),
        ({"metric": lambda chip, x: chip(x)}, "metric returns an array"),
        ({"model": ja.nnx.AnalogLinear(6, 3, rngs=nnx.Rngs(0))}, "call model.eval"),
        ({"model": ja.linen.AnalogDense(3)}, "in Linen the variables"),
    ],
)
def test_bad_sweeps_are_refused(options, message):
    start = {"metric": lambda chip, x: chip(x).sum(), "model": evaluating(), "memory": PCM}
    with refused(message):
        ja.sweep(**start | {"key": KEY, "data": X, "progress": False} | options)


def relative_errors(model, x, over=None, **options):
    def error(chip, x):
        exact = x @ chip.kernel[...]
        return jnp.std(chip(x) - exact) / exact.std()

    options |= {"key": KEY, "chips": 1, "data": [x], "progress": False}
    return ja.sweep(error, model, over=over, **options)["mean"]


def test_calibrated_adc_ranges_follow_the_point_or_are_refused():
    io, scaling = ja.IO(dac_bound=1, adc_bits=8, adc_bound=10), ja.WeightScaling(fraction=0.25)
    model = evaluating(
        ja.TileConfig(
            forward=io, weight_scaling=scaling, input_range=ja.InputRange(), adc_range="column"
        )
    )
    x = normal(1, 256, 6)

    def calibrate(model):
        return ja.inference.calibrate(model, x, inputs="max", adc="max")

    def right(name, value):
        chip = calibrate(ja.inference.configure(model, {name: value}))
        return float(np.std(chip(x) - x @ chip.kernel[...]) / np.std(x @ chip.kernel[...]))

    found = relative_errors(calibrate(model), x, {"weight_scaling.fraction": [1.0]})
    assert found[0] == pytest.approx(right("weight_scaling.fraction", 1.0), rel=0.02)
    remapped = ja.models.remap(calibrate(model), omega=1.0)
    assert_close(remapped(x), calibrate(model)(x), 1e-3)
    for name, values in {"forward.dac_bound": [1, 0.5], "max_inputs": [3]}.items():
        with refused("adc_range of the layer was calibrated for other .* calibrate=lambda"):
            relative_errors(calibrate(model), x, {name: values})
        found = relative_errors(calibrate(model), x, {name: values}, calibrate=calibrate)
        np.testing.assert_allclose(found, [right(name, value) for value in values], rtol=0.02)


def test_a_sweep_keeps_the_overrides_of_other_fields():
    model = evaluating(ja.TileConfig(forward=ja.IO(out_gain=2, in_asymmetry=0.5)))
    ja.inference.override(model, {"forward.out_gain": 3, "forward.in_asymmetry": 0.1})
    over = {"forward.in_asymmetry": [None], "max_inputs": [3]}
    assert_close(relative_errors(model, X, over), np.array([2.0]))


@pytest.mark.parametrize(
    "over", [{"backward.out_noise": [0.1, 1]}, {"backward.adc_bits": [4, 8]}], ids=str
)
def test_a_field_that_the_metric_does_not_use_is_refused(over):
    io = ja.IO(out_noise=0.1, adc_bits=6, adc_bound=4)
    state = ja.tile.init(None, X.T, ja.TileConfig(forward=io, backward=io))

    def swept(metric):
        return ja.sweep(metric, state, key=KEY, chips=1, over=over, progress=False)["mean"]

    def output(state, key, x=X):
        return (ja.tile.mvm(key, state, x) ** 2).sum()

    with refused(f"{next(iter(over))} is swept, but has no effect on the metric"):
        swept(output)
    low, high = swept(lambda state, key: jax.grad(output, 2)(state, key, X).std())
    assert low != high


def test_a_perfect_converter_is_not_priced_below_one_that_rounds():
    model = evaluating(ja.TileConfig(forward=ja.IO(adc_bits=8, adc_bound=10)))
    options = {"key": KEY, "chips": 1, "data": [X], "costs": ja.costs.isaac, "progress": False}
    over = {"forward.adc_bits": [12, None]}
    table = ja.sweep(lambda chip, x: chip(x).mean(), model, over=over, **options)
    for name in ("energy", "area"):
        assert 0 < table[name][0] < table[name][1] == np.inf


def test_more_chips_than_a_table_can_hold_are_refused_at_once():
    with refused("chips is 1000000000, .* use up to 10000000"):
        ja.sweep(lambda chip: chip(X).mean(), evaluating(ja.TileConfig()), key=KEY, chips=10**9)

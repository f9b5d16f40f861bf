"""Figures show the right numbers, on labelled axes."""

import io

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from matplotlib.figure import Figure
from measurements import measure_memory
from support import KEY, assert_close, normal, refused

import jaxanalog as ja

TEXT = "_a $x^$ \\frac"


def drawn(function, *arguments, **options):
    ax = Figure().subplots()
    assert function(*arguments, ax=ax, **options) is ax
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    ax.figure.savefig(io.BytesIO())  # Text that is taken for mathematics would raise here.
    return ax


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def test_the_pulse_response():
    ax = drawn(ja.plot.pulse_response, ja.devices.SoftBounds(step=0.1), pulses=20, devices=1)
    up = 1 - 2 * 0.9 ** np.arange(1, 21)
    assert_close(ax.lines[0].get_ydata(), np.r_[up, -1 + (up[-1] + 1) * 0.9 ** np.arange(1, 21)])
    with refused("device is Ideal"):
        ja.plot.pulse_response(ja.devices.Ideal())


def test_steps_cross_at_the_symmetry_point():
    device = ja.devices.SoftBounds(step=0.1, asymmetry=0.5, step_variation=0.3)
    found = lines(drawn(ja.plot.steps, device))
    assert_close(found["Down"][:, 1], 0.05 * (1 + found["Down"][:, 0]))
    assert_close(found["Symmetry point, 0.33"], np.array([[1 / 3, 0.2 / 3]]))
    assert "Symmetry point, 0.00" in lines(
        drawn(ja.plot.steps, device.replace(subtract_symmetry_point=True))
    )
    assert not any(
        "Symmetry" in name for name in lines(drawn(ja.plot.steps, ja.presets.gokmen_vlasov))
    )


def test_drift_follows_the_law():
    memory = ja.memories.Measured(exponent=(0.1,), onset=1)
    found = lines(drawn(ja.plot.drift, memory, targets=[10], seconds=[99, 9]))
    assert_close(found["Target 10 µS"], np.array([[9, 10**0.9], [99, 10**0.8]]))
    drawn(ja.plot.drift, ja.memories.WanReRAM())


def test_the_product_error():
    state = ja.tile.init(None, jnp.eye(2), ja.TileConfig(forward=ja.IO(adc_bound=3.0)))
    ax = drawn(ja.plot.product_error, state, jnp.array([[3.0, 4.0]]))
    assert ax.lines[0].get_xydata().tolist() == [[3, 0], [4, -1]]
    assert ax.get_title() == "Relative error 20.0%"


def test_histograms_and_the_layout():
    tile = ja.TileConfig(max_inputs=8, max_outputs=4, weight_scaling=ja.WeightScaling())
    model = nnx.Dict({TEXT: ja.nnx.AnalogLinear(10, 3, tile=tile, rngs=nnx.Rngs(0))})
    model.eval()
    shares, edges, _ = drawn(ja.plot.weights, model).patches[0].get_data()
    assert (shares.sum(), np.abs(edges).max()) == pytest.approx((100, 1))
    ax = drawn(ja.plot.conductances, ja.nnx.program(model, ja.memories.Measured(), key=KEY))
    assert ax.patches[0].get_data()[1][[0, -1]] == pytest.approx([0, 25])
    assert ax.get_legend().texts[0].get_text() == " _a \\$x^\\$ \\frac"
    filled, frames = (
        [p.get_extents().bounds for p in c.get_paths()]
        for c in drawn(ja.plot.layout, model).collections
    )
    assert (filled, frames) == ([(0, 0, 3, 5), (0, 8, 3, 5)], [(0, 0, 4, 8), (0, 8, 4, 8)])


def test_sweeps_show_their_intervals():
    table = ja.SweepTable(
        {TEXT: [None, None, 6, 6], "seconds": [1.0, 1e4] * 2}, normal(0, 4, 5), 0.95
    )
    ax = drawn(ja.plot.sweep, table, label=TEXT)
    line, _, (bars,) = ax.containers[1]
    assert_close(np.float32(line.get_ydata()), table["mean"][2:])
    assert_close(np.array(bars.get_segments())[..., 1], np.c_[table["low"], table["high"]][2:])
    assert ax.get_xscale() == "log"
    drawn(ja.plot.sweep, table, TEXT)
    ax = drawn(ja.plot.heat_map, table)
    assert_close(ax.images[0].get_array(), table["mean"].reshape(2, 2))
    assert ax.texts[3].get_text().endswith(f"±{table['high'][3] - table['mean'][3]:.2g}")
    with refused("metric is None"):
        ja.plot.sweep(
            ja.SweepTable({"seconds": [1, 1], "metric": ["a", "b"]}, normal(0, 2, 3), 0.95)
        )


def test_fits_are_drawn_over_their_data():
    rising = 10 - 8 * 0.95 ** np.arange(100)
    found = ja.fit.device(ja.fit.PulseData([rising, 12 - rising], unit=TEXT), family="SoftBounds")
    shown = lines(drawn(ja.plot.fit, found))
    assert_close(shown["Up pulses"][:, 1], rising)
    assert_close(shown["SoftBounds, mean response"][:100, 1], rising, 1e-3)
    memory = ja.fit.memory(measure_memory(0))
    assert len(lines(drawn(ja.plot.fit, memory))["Devices"]) == 180
    assert len(lines(drawn(ja.plot.fit, memory, part="drift"))["Readings"]) == 900


def test_a_perfect_converter_is_named_and_leaves_the_axis_of_energy_alone():
    tile = ja.TileConfig(forward=ja.IO(adc_bits=8, adc_bound=10))
    state, over = ja.tile.init(None, jnp.eye(4), tile), {"forward.adc_bits": [7, 8, None]}
    options = {"key": KEY, "chips": 2, "data": [normal(0, 3, 4)], "progress": False}

    def output(state, key, x):
        return ja.tile.forward(key, state, x).mean()

    table = ja.sweep(output, state, over=over, costs=ja.costs.isaac, **options)
    ax = drawn(ja.plot.sweep, table, "energy")
    assert "a perfect converter lies at infinity" in ax.get_title() + ax.get_title("left")
    assert ax.get_xscale() == "linear"
    assert ax.get_xlim()[0] < table["energy"][0] < table["energy"][1] < ax.get_xlim()[1]

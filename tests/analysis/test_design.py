"""Gradients of the hardware, and the specifications that they lead to."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from scipy import stats
from support import KEY, normal, refused

import jaxanalog as ja

W, X = normal(0, 6, 5) / 2, normal(1, 16, 6)
NOISY = ja.TileConfig(forward=ja.IO(out_noise=0.1, in_noise=0.1))


def error(state, key, x):
    return jnp.mean((ja.tile.forward(key, state, x) - x @ W) ** 2)


def assert_like_differences(loss, model, memory, fields, **options):
    """Each chip's derivative is the finite difference of a sweep with the same keys."""
    options |= {"key": KEY, "chips": 2}
    table = ja.design.gradients(loss, model, memory, fields=fields, **options)
    rows = np.flatnonzero(table["layer"] == "(all)")
    over = {
        f: v * np.array([0.995, 1, 1.005])
        for f, v in zip(fields, table["value"][rows], strict=True)
    }
    if "seconds" in over:
        over["seconds"] = over.pop("seconds")
    order, options["seconds"] = list(over), over.pop("seconds", options.get("seconds"))
    swept = ja.sweep(loss, model, memory, over=over, progress=False, **options)
    losses = swept.samples.reshape(*[3] * len(fields), 2)
    np.testing.assert_allclose(table.losses, losses[(1,) * len(fields)], 1e-5)
    for field, row in zip(fields, rows, strict=True):
        line = losses[tuple(slice(None) if name == field else 1 for name in order)]
        per_efold = table.samples[row] * table["value"][row]
        assert np.abs(per_efold).min() > 1e-3 * table.losses.max(), field
        # An output that starts to clip within a step puts a kink on one side.
        differences = np.gradient(line, 0.005, axis=0)
        assert np.abs(differences / per_efold - 1).min(0).max() < 0.02, field
    return table


def test_wires_drift_and_time_agree_with_finite_differences():
    wires = ja.Wires(row_ohms=300, column_ohms=500)
    state = ja.tile.init(
        None, W, ja.TileConfig(wires=wires, slicing=ja.Slicing(bits=5, levels=(4, 4)))
    )
    fields = ["wires.row_ohms", "wires.column_ohms", "memory.exponent", "seconds"]
    memory = ja.memories.StateIndependent(compensation=None)
    assert_like_differences(error, state, memory, fields, seconds=1e4, data=[X])


def test_so_do_programming_noise_and_a_compensated_drift():
    fields = ["memory.programming_noise_scale", "memory.drift_scale", "memory.read_noise_scale"]
    state = ja.tile.init(None, W, NOISY)
    assert_like_differences(error, state, ja.presets.pcm_memory, fields, seconds=1e7, data=[X])


def test_so_do_noise_and_ranges_whatever_the_backward_pass():
    io = ja.IO(out_noise=0.1, read_noise=0.1, adc_bound=1, input_scaling="abs_max")
    tile = ja.TileConfig(forward=io, backward=ja.IO(out_noise=100, adc_bound=0.01))
    layers = [ja.nnx.AnalogLinear(6, 6, tile=tile, rngs=nnx.Rngs(n)) for n in range(2)]
    model = nnx.Sequential(layers[0], jnp.tanh, layers[1])
    model.eval()
    fields = ["forward.out_noise", "forward.read_noise", "forward.adc_bound"]
    table = assert_like_differences(
        lambda model, x: jnp.mean(model(x) ** 2), model, None, fields, data=[X], batch_size=8
    )
    parts = [table.at(fields[0], layer)[0] for layer in ("layers/0", "layers/2")]
    assert sum(parts) == pytest.approx(table.at(fields[0])[0])


def test_each_layers_gradient_and_its_error_follow_the_closed_form():
    io = ja.IO(out_noise=0.1, adc_bound=1.5, bound_management="iterative")
    model = linen.Sequential(
        [ja.linen.AnalogDense(5, tile=ja.TileConfig(forward=io)) for _ in "ab"]
    )
    variables = model.init({"params": KEY, "noise": KEY}, X)
    second = variables["params"]["layers_1"]["kernel"][...]

    def loss(variables, key):
        return jnp.mean(model.apply(variables, 0 * X, rngs={"noise": key}) ** 2)

    table = ja.design.gradients(loss, variables, key=KEY, chips=200, chunk=200)
    assert set(table["field"]) == {"forward.out_noise"}
    for layer, gain in [("layers_0", np.sum(second**2) / 5), ("layers_1", 1)]:
        mean, its_error = table.at("forward.out_noise", layer)
        assert abs(mean - 0.2 * gain) < 4 * its_error < 0.02


def test_rounding_counts_as_noise_of_its_step():
    state = ja.tile.init(None, W, ja.TileConfig(forward=ja.IO(adc_bound=10, adc_steps=100)))
    table = ja.design.gradients(error, state, key=KEY, chips=2, data=[normal(2, 2000, 6)])
    assert table.at("forward.adc_bound")[0] == pytest.approx(2 * (0.2**2 / 12) / 10, rel=0.04)


def test_a_step_that_is_larger_than_the_signal_hides_its_range_from_the_loss():
    io = ja.IO(dac_bits=2, dac_bound=10, out_noise=3)
    state = ja.tile.init(None, W, ja.TileConfig(forward=io))
    table = ja.design.gradients(error, state, key=KEY, data=[X])
    assert table.at("forward.dac_bound") == (0, 0)
    gradient, its_error = table.at("forward.out_noise")
    assert abs(gradient - 2 * 3) < 4 * its_error


@pytest.mark.parametrize("bits", [5, 4])
def test_gradients_through_a_coarse_adc_follow_the_closed_form(bits):
    """On a signal of 0 an ADC gives a step, squared, as often as the noise passes half of one."""
    step, noise = 2 * 4 / (2**bits - 2), 0.1
    io = ja.IO(adc_bits=bits, adc_bound=4, out_noise=noise)
    state = ja.tile.init(None, W, ja.TileConfig(forward=io))
    table = ja.design.gradients(error, state, key=KEY, data=[jnp.zeros((20_000, 6))])
    edge = step / (2 * noise)
    tail, density = 2 * stats.norm.sf(edge), 2 * stats.norm.pdf(edge)
    per_efold = {
        "forward.out_noise": edge * density,
        "forward.adc_bound": 2 * tail - edge * density,
    }
    for (field, expected), value in zip(per_efold.items(), (noise, 4), strict=True):
        gradient, its_error = table.at(field)
        expected *= step**2 / value
        assert abs(gradient - expected) < 4 * its_error + 0.05 * abs(expected), field


def test_the_loosest_specification_shares_the_error_evenly():
    within = {"forward.in_noise": (0.001, 1), "forward.out_noise": (0.05, 100)}
    options = {"loss": error, "within": within, "key": KEY, "data": [normal(2, 400, 6)]}
    state, gain = ja.tile.init(None, W), np.sum(W**2) / 5
    found = ja.design.loosest(error, state, target=0.02, higher_is_better=False, **options)
    inputs, outputs = found.values.values()
    np.testing.assert_allclose([gain * inputs**2, outputs**2], 0.01, 0.1)
    assert found.is_confirmed
    assert 0.0185 < found.check["mean"][0] < 0.02
    assert "Confirmed on 64 other chips" in repr(found)
    with refused("target is 0.001, but the tightest values assure only 0.002"):
        ja.design.loosest(error, state, target=0.001, higher_is_better=False, **options)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_an_accuracy_is_no_loss(batch_size):
    def accuracy(state, key, x):
        return jnp.mean(ja.tile.forward(key, state, x).argmax(1) == 0)

    with refused("loss has no derivative"):
        state = ja.tile.init(None, W, NOISY)
        ja.design.gradients(accuracy, state, key=KEY, data=[X], batch_size=batch_size)


@pytest.mark.parametrize(
    ("field", "match"),
    [
        ("forward.adc_bits", "forward.adc_bits is not one continuous number"),
        ("max_inputs", "max_inputs is not one continuous number"),
        ("memory.stuck_low", "memory.stuck_low acts by jumps"),
        ("memory.mapping", "memory.mapping is not one"),
        ("forward.read_noise", "forward.read_noise is None"),
        ("forward.adc_bound", "forward.adc_bound decides which reads bound_management repeats"),
        ("forward.out_nose", "out_noise"),
        ("backward.out_noise", "backward.out_noise is no setting"),
        ("memory.drift_scale", "memory.drift_scale acts only as chips drift"),
        ("seconds", "seconds is None"),
    ],
)
def test_fields_without_a_derivative(field, match):
    state = ja.tile.init(None, W, ja.presets.training_tile)
    with refused(match):
        ja.design.gradients(error, state, ja.presets.pcm_memory, key=KEY, fields=[field], data=[X])

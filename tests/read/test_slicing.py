"""Sliced weights and bit-serial inputs."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import KEY, assert_close, keys, normal, refused

import jaxanalog as ja

CROSSSIM = json.loads((Path(__file__).parents[1] / "reference/crosssim.json").read_text())
Q, CODES = np.array(CROSSSIM["weights"]), np.array(CROSSSIM["inputs"])
W, X = np.float32(Q / 127), np.float32(CODES / 15)
HALVES = ja.Slicing(bits=8, levels=(8, 16), full_scale=1)


def read(tile, w=W, x=X):
    return ja.tile.forward(KEY, ja.tile.init(KEY, w, tile), x)


def on_chips(tile, memory, chips=400):
    def one(key):
        return ja.tile.forward(key, ja.tile.program(key, ja.tile.init(None, W, tile), memory), X)

    return np.asarray(jax.jit(jax.vmap(one))(keys(chips)), float)


def assert_mean_square(errors, expected, its_error=0):
    squares = np.mean(errors**2, (1, 2))
    error = np.hypot(squares.std(ddof=1) / len(squares) ** 0.5, its_error)
    assert error < 0.06 * expected
    assert abs(squares.mean() - expected) < 4 * error


@pytest.mark.parametrize(
    "slices",
    [
        {"levels": (2,) * 7},
        {"levels": (6, 5, 5)},
        {"levels": (16, 16), "significances": (9, 1)},
        {"levels": (4,) * 4, "offset_column": True},
    ],
)
def test_noiseless_slices_give_integer_arithmetic(slices):
    tile = ja.TileConfig(slicing=ja.Slicing(bits=8, full_scale=127, **slices), max_outputs=4)
    np.testing.assert_array_equal(read(tile, np.float32(Q), np.float32(CODES)), CODES @ Q)


@pytest.mark.parametrize(("serial", "bits"), [("digital", 1), ("digital", 3), ("analog", 2)])
def test_so_do_serial_inputs_and_an_adc_with_a_level_for_each_sum(serial, bits):
    step = 15 / (15 * (2**bits - 1 if serial == "digital" else 15))
    io = ja.IO(dac_bits=5, dac_bound=15, bit_serial=serial, bits_per_pass=bits)
    io = io.replace(adc_bits=14, adc_bound=step * (2**13 - 1))
    slices = ja.Slicing(bits=8, levels=(16, 16), full_scale=127, offset_column=True)
    tile = ja.TileConfig(forward=io, slicing=slices, max_inputs=12)
    np.testing.assert_array_equal(read(tile, np.float32(Q), np.float32(CODES)), CODES @ Q)


def test_weights_round_to_the_bits_in_both_directions():
    w = normal(0, 9, 5)
    tile = ja.TileConfig(slicing=ja.Slicing(bits=4, levels=(2, 4)), max_inputs=5, max_outputs=3)
    state = ja.tile.init(None, w, tile.replace(weight_scaling=ja.WeightScaling(per="column")))
    steps = [np.abs(part).max(0) / 7 for part in (w[:5], w[5:])]
    rounded = np.vstack(
        [np.round(w[:5] / steps[0]) * steps[0], np.round(w[5:] / steps[1]) * steps[1]]
    )
    assert_close(ja.tile.forward(None, state, jnp.eye(9)), rounded)
    assert_close(ja.tile.backward(None, state, jnp.eye(5)), rounded.T)


@pytest.mark.parametrize("offset", [False, True])
def test_programming_noise_follows_the_closed_form(offset):
    slices = HALVES.replace(levels=(16, 16), offset_column=offset, noise_scales=(0.5, 8))
    memory = ja.memories.StateIndependent(g_min=10, g_max=30, programming_noise=(0.2,))
    errors = on_chips(ja.TileConfig(slicing=slices), memory) - X @ W
    # Two devices count in each digit: a pair, or its own and the offset column's.
    variance = 2 * sum(
        (worth * 15 / 127 * scale * 0.01) ** 2 for worth, scale in [(16, 0.5), (1, 8)]
    )
    assert_mean_square(errors, variance * np.mean(np.sum(X**2, 1)))


@pytest.mark.parametrize("serial", ["analog", "digital"])
def test_each_conversion_has_noise_of_its_own(serial):
    io = ja.IO(dac_bits=5, dac_bound=1, out_noise=0.1, bit_serial=serial)
    x = np.tile(X, (200, 1))
    errors = read(ja.TileConfig(forward=io, slicing=HALVES), x=x) - x @ W
    passes = (1 + 4 + 16 + 64) / 15**2 if serial == "digital" else 1
    assert_mean_square(errors.reshape(200, 4, -1), 0.01 * passes * (112**2 + 15**2) / 127**2)


def as_crosssim(case):
    levels = (2 ** (8 // case["slices"]),) * case["slices"]
    return HALVES.replace(levels=levels, offset_column=case["offset"])


@pytest.mark.parametrize("case", CROSSSIM["rounded"])
def test_outputs_equal_crosssims(case):
    io = ja.IO(dac_bits=5, dac_bound=1, adc_bits=5, adc_bound=1)
    io = io.replace(bit_serial=case["serial"], bits_per_pass=case["bits_per_pass"])
    tile = ja.TileConfig(forward=io, slicing=as_crosssim(case).replace(adc_scales=case["bounds"]))
    assert np.abs(X @ W - case["outputs"]).max() > 0.1
    assert_close(read(tile), np.array(case["outputs"]))


@pytest.mark.parametrize("case", CROSSSIM["noisy"])
def test_errors_agree_with_crosssims(case):
    noise = (25 * case["noise"],)
    memory = ja.memories.StateIndependent(g_min=25 * case["g_min"], programming_noise=noise)
    errors = on_chips(ja.TileConfig(slicing=as_crosssim(case)), memory) - X @ W
    assert_mean_square(errors, case["mean_square"], case["error"])


def test_each_slice_drifts_and_is_compensated_alone():
    memory = ja.memories.StateIndependent(
        programming_noise_scale=0, read_noise_scale=0, exponent_deviation=0, compensation=None
    )
    state = ja.tile.init(None, W, ja.TileConfig(slicing=HALVES.replace(drift_scales=(0, 2))))
    high = np.sign(Q) * (np.abs(Q) // 16 * 16)
    decayed = (high + (Q - high) * ((1980 + 20) / 20) ** -0.2) / 127
    for compensation, expected in [(None, decayed), ("global", W)]:
        chip = ja.tile.drift(KEY, state, 1980, memory.replace(compensation=compensation))
        assert_close(ja.tile.forward(None, chip, X), X @ expected)
    conductances = ja.inference.conductances(ja.tile.program(KEY, state, memory))
    first, second = (np.subtract(*conductances[f"tile_0_0/slice_{n}"]) for n in range(2))
    assert_close((first * 112 + second * 15) / 25, np.float32(Q))
    with refused("the tile of kernel has slicing"):
        ja.probe.read_weights(KEY, state)


def test_the_compensation_reads_through_each_slices_adc():
    def drifted(bound, scales):
        io, slices = ja.IO(adc_bits=8, adc_bound=bound), HALVES.replace(adc_scales=scales)
        state = ja.tile.init(None, W, ja.TileConfig(forward=io, slicing=slices))
        return ja.tile.forward(None, ja.tile.drift(KEY, state, 1e7, ja.presets.pcm_memory), X)

    assert_close(drifted(512, (1 / 64, 1 / 64)), drifted(8, None))


def test_a_tiles_record_has_all_its_slices():
    slices = HALVES.replace(levels=(16, 16), offset_column=True)
    state = ja.tile.init(None, W[:, :4], ja.TileConfig(slicing=slices, max_outputs=2))
    found = ja.models.tiles(state)
    assert list(found) == ["tile_0_0", "tile_0_1"]
    np.testing.assert_array_equal(found["tile_0_1"].weights, W[:, 2:4])
    high, low = found["tile_0_1"].device_weights * 15
    assert_close(16 * high + low, np.float32(np.pad(Q[:, 2:4], ((0, 0), (1, 0))) + 128))
    assert ja.plot.layout(state).get_xticklabels()[0].get_text() == f"{len(W)}x4, in 2 slices"


def test_calibration_finds_each_slices_range():
    io = ja.IO(dac_bound=1, adc_bound=32, adc_bits=8)
    tile = ja.TileConfig(forward=io, slicing=HALVES.replace(levels=(64, 16)), adc_range="tile")
    state = ja.tile.init(None, W, tile)
    tuned = ja.inference.calibrate(state, X, quantile=1)
    before, after = (np.std(ja.tile.forward(None, s, X) - X @ W) for s in (state, tuned))
    assert after < before / 10


def test_a_sliced_layer_trains_hardware_aware_sweeps_and_is_stored(tmp_path):
    io = ja.IO(dac_bits=6, input_scaling="abs_max", bit_serial="digital", bits_per_pass=2)
    tile = ja.TileConfig(
        forward=io,
        slicing=ja.Slicing(bits=6, levels=(4, 8)),
        weight_noise=ja.WeightNoise(additive=0.02),
        analog_bias=True,
    )

    def built():
        return ja.nnx.AnalogConv(2, 4, (2,), feature_group_count=2, tile=tile, rngs=nnx.Rngs(0))

    def loss(model, x):
        return jnp.mean((model(x) - jnp.repeat(x, 2, -1) / 2 - 0.25) ** 2)

    model, x = built(), normal(0, 16, 5, 2)
    optimizer = nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model, x)))
    for _ in range(60):
        step(model, optimizer)
    model.eval()
    over, memory = {"memory.programming_noise_scale": [0, 3]}, ja.presets.pcm_memory
    exact, noisy = ja.sweep(loss, model, memory, key=KEY, over=over, data=[x], progress=False)[
        "mean"
    ]
    assert exact < 1e-3 < noisy

    chip, other = (ja.nnx.program(model, memory, key=key) for key in keys(2))
    ja.checkpoint.save(tmp_path / "chip", model=chip)
    assert_close(ja.checkpoint.load(tmp_path / "chip", model=other).model(x), chip(x))
    with refused("kernel has slicing, but pulses"):
        nnx.Optimizer(model, ja.optim.sgd(0.1, ja.presets.gokmen_vlasov, key=KEY), wrt=nnx.Param)


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"slicing.levels": (4, 16)}, r"levels is \(4, 16\), which holds numbers up to 63"),
        ({"slicing.offset_column": True}, "levels is .* needs 255"),
        ({"slicing.levels": (2, 8, 16)}, "levels is .* would stay empty"),
        ({"slicing.levels": (1, 128)}, "levels"),
        ({"slicing.significances": (18, 1)}, "significances is .* cannot make 16"),
        ({"slicing.noise_scales": (1,)}, "noise_scales is .* one for each"),
        ({"slicing.adc_scales": (1, 2)}, "adc_scales needs a finite forward.adc_bound"),
        ({"forward.bit_serial": "digital"}, "bit_serial"),
        ({"forward.bits_per_pass": 2}, "bits_per_pass"),
    ],
)
def test_bad_settings(changes, match):
    with refused(match):
        ja.TileConfig(slicing=HALVES).replace(changes)

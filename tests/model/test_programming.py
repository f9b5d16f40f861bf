"""Memories, mappings and compensations, and programming in each framework."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx, serialization
from support import KEY, assert_close, keys, normal, refused

import jaxanalog as ja
from jaxanalog import memories
from jaxanalog.inference import conductances, with_conductances

PCM, DAY = ja.presets.pcm_memory, 86_400
W, X = normal(0, 7, 5), normal(1, 20, 7)
SPLIT = ja.TileConfig(max_inputs=4, max_outputs=3)
HALVING = memories.CustomMemory(
    drift=lambda key, written, seconds: written.conductance / (1 + seconds), compensation=None
)


def programmed(memory, w=W, tile=SPLIT, key=KEY):
    return ja.tile.program(key, ja.tile.init(None, w, tile), memory)


def weights(state):
    return np.asarray(ja.tile.forward(KEY, state, np.eye(len(state.weights), dtype="f")))


def test_pcm_follows_its_laws():
    start = programmed(PCM.replace(read_noise_scale=0), np.ones((200, 100), "f"), ja.TileConfig())
    (g, _), (later, _) = (
        conductances(s)["tile_0_0"] for s in (start, ja.tile.drift(KEY, start, DAY))
    )
    assert (g.mean(), g.std()) == pytest.approx((25, 0.26348 + 1.965 - 1.1731), rel=0.02)
    exponent = np.log(g / later) / np.log(1 + DAY / 20)
    assert (exponent.mean(), exponent.std()) == pytest.approx((0.049, 0.008), rel=0.02)
    year = conductances(ja.tile.drift(keys(1)[0], start, 365 * DAY))["tile_0_0"][0]
    assert_close(year, g * (1 + 365 * DAY / 20) ** -exponent, 1e-4)


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        (memories.Pairs(), [[5, 5, 15, 25], [25, 5, 5, 5]]),
        (
            memories.Pairs(gains=[1, 3]),
            [[5, 5, 25, 25], [25, 5, 5, 5], [5, 5, 35 / 3, 25], [25, 5, 5, 5]],
        ),
        (memories.SingleDevice(), [[5, 15, 20, 25]]),
        (memories.Table(conductances=[[5, 9, 25], [25, 9, 5]]), [[5, 9, 17, 25], [25, 9, 7, 5]]),
        (
            memories.CustomMapping(
                to_conductances=lambda w: 9 - w[None], to_weights=lambda g: 9 - g[0]
            ),
            [[10, 9, 8.5, 8]],
        ),
    ],
)
def test_mappings_place_weights_and_read_them_back(mapping, expected):
    memory, w = memories.CustomMemory(mapping=mapping, g_min=5), np.float32([[-2, 0, 1, 2]])
    assert_close(
        conductances(programmed(memory, w, ja.TileConfig()))["tile_0_0"][:, 0], np.array(expected)
    )
    assert_close(weights(programmed(memory, W + 3)), W + 3)


def test_a_scaling_uses_its_fraction_of_the_range():
    tile = ja.TileConfig(weight_scaling=ja.WeightScaling(fraction=0.4))
    for fill_range, top in [(False, 10), (True, 25)]:
        chip = programmed(memories.CustomMemory(fill_range=fill_range), tile=tile)
        assert_close(conductances(chip)["tile_0_0"].max((0, 1)), np.full(5, top))
        assert_close(weights(chip), W)


def test_stuck_devices_stay_stuck():
    memory = HALVING.replace(
        stuck_low=0.1, stuck_high=0.2, stuck_random=0.3, mapping=memories.SingleDevice()
    )
    w = np.zeros((100, 100), "f")
    w[0, :2] = -1, 1
    chip = programmed(memory, w, ja.TileConfig())
    g, later = (conductances(s)["tile_0_0"] for s in (chip, ja.tile.drift(KEY, chip, 1)))
    shares = [(g == 0).mean(), (g == 25).mean(), (g == later).mean()]
    np.testing.assert_allclose(shares, [0.1, 0.2, 0.6], atol=0.015)


@pytest.mark.parametrize(
    ("compensation", "gain"),
    [
        (None, 0.25),
        ("global", 1),
        ("per_column", 1),
        ("exact_reference", 1 / 0.8),
        (lambda before, now: before[-1] / now[-1], 1),
        (lambda before, now: jnp.abs(before).min() / jnp.abs(now).min() / 2, 0.5),
    ],
)
def test_compensations_restore_the_gain_and_times_do_not_add_up(compensation, gain):
    tile = SPLIT.replace({"forward.out_gain": 0.8})
    chip = programmed(HALVING.replace(compensation=compensation), tile=tile)
    assert_close(weights(ja.tile.drift(KEY, ja.tile.drift(KEY, chip, 9), 3)), 0.8 * gain * W)


def test_a_measured_table_refuses_other_times_and_a_law_does_not():
    chip = programmed(memories.WanReRAM(compensation=None), normal(0, 80, 80), ja.TileConfig())
    errors = [(weights(ja.tile.drift(KEY, chip, t)) - chip.weights).std() for t in (1, 300, DAY)]
    assert errors[0] < errors[1] < errors[2]
    with refused("measured from 1 to 172800 s"):
        ja.tile.drift(KEY, chip, 3 * DAY)
    assert np.isnan(weights(jax.jit(ja.tile.drift)(KEY, chip, 3.0 * DAY))).all()
    for memory in (PCM, memories.Hermes(), memories.CMOReRAM(), memories.StateIndependent()):
        chip = programmed(memory)
        assert all(np.isfinite(weights(ja.tile.drift(KEY, chip, t))).all() for t in (0, 1e-9, 1e12))


@pytest.mark.parametrize("seconds", [-1, np.nan, np.inf, "day"])
def test_bad_times_are_refused(seconds):
    with refused("seconds is .*use a finite number >= 0"):
        ja.tile.drift(KEY, ja.tile.init(None, W), seconds, PCM)


class Net(nnx.Module):
    def __init__(self, tile):
        options = {"tile": tile, "bias_init": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
        self.conv = ja.nnx.AnalogConv(2, 4, (3,), feature_group_count=2, **options)
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.head = ja.nnx.AnalogLinear(4, 3, **options)

    def __call__(self, x):
        return self.head(self.norm(self.conv(x), use_running_average=True))


class LinenNet(nn.Module):
    tile: ja.TileConfig

    @nn.compact
    def __call__(self, x):
        options = {"tile": self.tile, "bias_init": nn.initializers.normal(1)}
        x = ja.linen.AnalogConv(4, (3,), feature_group_count=2, name="conv", **options)(x)
        x = nn.BatchNorm(use_running_average=True, name="norm")(x)
        return ja.linen.AnalogDense(3, name="head", **options)(x)


BIASED, IMAGES = ja.TileConfig(analog_bias=True, max_inputs=3), normal(2, 30, 6, 2)


def evaluating(tile=BIASED):
    model = Net(tile)
    model.eval()
    return model


def test_an_nnx_model_drifts_with_its_convolutions_and_biases_and_is_left_alone():
    model = evaluating()
    before, chip = model(IMAGES), ja.nnx.drift(model, seconds=1, key=KEY, memory=HALVING)
    assert_close(chip.conv(IMAGES), model.conv(IMAGES) / 2)
    assert_close(chip.head(X[:, :4]), model.head(X[:, :4]) / 2)
    assert (model(IMAGES) == before).all()
    assert conductances(chip)["conv/tile_1_1"].shape == (2, 2, 2)
    fixed = ja.nnx.recalibrate_batch_norm(chip, [IMAGES[:20], IMAGES[20:]])
    seen = np.asarray(chip.conv(IMAGES))
    assert_close((fixed.norm.mean[...], fixed.norm.var[...]), (seen.mean((0, 1)), seen.var((0, 1))))
    assert fixed.norm.use_running_average
    assert not chip.norm.mean[...].any()


def test_nnx_refuses_training_and_a_programming_that_is_stale():
    with refused("conv is in training mode; call model.eval"):
        ja.nnx.program(Net(BIASED), PCM, key=KEY)
    with refused("conv is not programmed; call program first, or pass memory="):
        ja.nnx.drift(evaluating(), seconds=1, key=KEY)
    chip = ja.nnx.program(evaluating(), PCM, key=KEY)
    for grad in (nnx.grad, ja.nnx.grad, lambda f: nnx.grad(nnx.jit(f))):
        with refused("programmed kernel is being differentiated"):
            grad(lambda m: m(IMAGES).sum())(chip)
    jacobian = jax.jacrev(lambda x: chip.head(x))(jnp.ones(4))
    assert_close(jacobian.T, chip.head(jnp.eye(4)) - chip.head(jnp.zeros((1, 4))))
    chip.head.kernel[...] *= 2
    with refused("head has new weights since it was programmed"):
        ja.nnx.drift(chip, seconds=1, key=KEY)
    with refused("configure the model before it is programmed"):
        ja.inference.configure(chip, {"max_inputs": 2})
    chip.train()
    for action in (lambda: chip(IMAGES), lambda: ja.nnx.drift(chip, seconds=1, key=KEY)):
        with refused("in training mode"):
            action()


def test_linen_variables_drift_are_stored_and_refuse_training():
    model = LinenNet(BIASED)
    variables = model.init(KEY, IMAGES)
    chip = ja.linen.drift(model, variables, seconds=1, key=KEY, memory=HALVING)
    halved = variables | {"params": jax.tree.map(lambda a: a / 2, variables["params"])}
    halved["params"]["norm"] = variables["params"]["norm"]
    assert_close(model.apply(chip, IMAGES), model.apply(halved, IMAGES))

    stored, target = (
        serialization.to_bytes(chip),
        ja.linen.program(model, variables, HALVING, key=KEY),
    )
    assert_close(
        model.apply(serialization.from_bytes(target, stored), IMAGES), model.apply(chip, IMAGES)
    )
    with refused("the target is programmed, and the stored variables are not"):
        serialization.from_bytes(chip, serialization.to_bytes(variables))
    with refused("stored variables are programmed"):
        serialization.from_bytes(variables, stored)

    fixed = ja.linen.recalibrate_batch_norm(model, chip, [IMAGES[:20], IMAGES[20:]], key=KEY)
    seen = model.apply(chip, IMAGES, capture_intermediates=True)[1]["intermediates"]["conv"][
        "__call__"
    ][0]
    assert_close(fixed["batch_stats"]["norm"], {"mean": seen.mean((0, 1)), "var": seen.var((0, 1))})
    with refused("is programmed, .* leave out the stream 'weight_noise'"):
        model.apply(chip, IMAGES, rngs={"weight_noise": KEY})
    with refused("programmed kernel is being differentiated"):
        jax.grad(lambda v: model.apply(v, IMAGES).sum())(chip)
    with refused("is programmed; train"):
        ja.optim.hardware_aware(optax.sgd(1)).init(chip["params"])
    with refused("another tile than its variables"):
        LinenNet(BIASED.replace(max_inputs=2)).apply(chip, IMAGES)


def test_programming_reaches_into_a_scan_that_lifts_only_parameters():
    class Loop(nn.Module):
        @nn.compact
        def __call__(self, x):
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
            scanned = nn.scan(lambda dense, x, _: (dense(x), None), **options)
            return scanned(ja.linen.AnalogDense(7, name="dense"), x, None)[0]

    variables = Loop().init(KEY, X)
    chip = ja.linen.drift(Loop(), variables, seconds=1, key=KEY, memory=HALVING)
    assert_close(Loop().apply(chip, X), Loop().apply(variables, X) / 8)
    variables = jax.tree.map(jnp.ones_like, variables)
    g = conductances(ja.linen.program(Loop(), variables, PCM, key=KEY))["dense/tile_0_0"]
    assert g.shape == (3, 2, 7, 7)
    assert (g[0, 0] != g[1, 0]).all()


def test_a_tile_trained_in_memory_can_be_programmed():
    tile = ja.TileConfig(weight_scaling=ja.WeightScaling(fraction=0.5))
    state = ja.tile.init(KEY, W, tile, ja.devices.ConstantStep())
    state = ja.tile.update(KEY, state, X[:1], np.ones((1, 5)), 0.01)
    assert np.mean((W - state.weights) * X[0, :, None]) == pytest.approx(
        0.01 * np.mean(X[0] ** 2), rel=0.3
    )
    chip = ja.tile.drift(KEY, state, 1, HALVING)
    assert_close(weights(chip), state.weights / 2)
    assert_close(weights(chip.with_weights(W)), W / 2)
    with refused("the tile is programmed"):
        ja.tile.update(KEY, chip, X[:1], np.ones((1, 5)), 0.01)


def test_conductances_go_out_and_come_back(tmp_path):
    first, other = (programmed(PCM, key=key) for key in keys(2))
    np.savez(tmp_path / "chip.npz", **conductances(first))
    loaded = with_conductances(other, np.load(tmp_path / "chip.npz"))
    assert_close(weights(loaded), weights(first))
    aged = ja.tile.drift(KEY, first, DAY)
    assert_close(weights(with_conductances(aged, conductances(aged))), weights(aged))

    ideal = programmed(HALVING.replace(compensation="global"))
    weaker = {"tile_1_0": conductances(ideal)["tile_1_0"] / 4}
    expected = W.copy()
    expected[4:, :3] /= 4
    assert_close(weights(ja.tile.drift(KEY, with_conductances(ideal, weaker), 1)), expected)
    assert_close(weights(with_conductances(ja.tile.drift(KEY, ideal, 1), weaker)), W)


G = np.full((2, 4, 3), 10.0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tile_0_0": G[0]}, r"has shape \(4, 3\); use .*\(2, 4, 3\)"),
        ({"tile_0_0": -G}, "out of range"),
        ({"tile_0_0": 1e3 * G}, "out of range.*give microsiemens"),
        ({"tile_0_0": 1e-6 * G}, "out of range.*give microsiemens"),
        ({"tile_0_0": np.nan * G}, "not finite"),
        ({"tile_0_0": G.astype(str)}, "use an array of numbers"),
        ({"tile0_0": G}, "did you mean 'tile_0_0'"),
        ({}, "conductances is empty"),
    ],
)
def test_bad_conductances_are_refused(given, message):
    with refused(message):
        with_conductances(programmed(PCM), given)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: memories.PCM(g_min=30), "use a value below g_max"),
        (lambda: memories.PCM(compensation="globl"), "did you mean 'global'"),
        (lambda: memories.PCM(stuck_low=0.6, stuck_high=0.6), "add up to 1.2"),
        (lambda: memories.Hermes(devices=1), "use at most 10.35"),
        (lambda: memories.Table(conductances=[[0, 1, 9], [9, 5, 0]]), "would not read back"),
        (lambda: memories.CustomMemory(program=lambda key, g: g[0]), "program returns an array"),
        (
            lambda: memories.CustomMemory(drift=lambda g: g),
            r"function of \(key, written, seconds\)",
        ),
        (
            lambda: memories.CustomMapping(
                to_conductances=lambda w: w[None], to_weights=lambda g: -g[0]
            ),
            "undo",
        ),
        (lambda: ja.tile.program(KEY, ja.tile.init(None, W), ja.presets.pcm), "use a memory model"),
    ],
)
def test_bad_memories_are_refused(build, message):
    with refused(message):
        build()


def test_a_programming_is_not_lost_to_a_cast_a_bare_kernel_or_another_memory():
    model = LinenNet(BIASED)
    variables = model.init(KEY, IMAGES)
    chip = ja.linen.program(model, variables, HALVING, key=KEY)
    with refused("has been cast to another type"):
        model.apply(jax.tree.map(lambda a: a.astype("bfloat16"), chip), IMAGES)
    other = ja.linen.program(model, variables, HALVING.replace(g_max=50), key=KEY)
    with refused("loaded from another memory"):
        ja.linen.drift(
            model, serialization.from_bytes(other, serialization.to_bytes(chip)), seconds=1, key=KEY
        )
    chip["params"]["head"]["kernel"] = jnp.ones((4, 3))
    with refused("head is not programmed, since its kernel has lost its analog mark"):
        model.apply(chip, IMAGES)
    layer = ja.nnx.program(evaluating().head, HALVING, key=KEY)
    layer.kernel.set_value(layer.kernel[...].astype("bfloat16"))
    with refused("has been cast to another type"):
        layer(X[:, :4])


def test_digital_weights_load_into_linen_and_bypass_gives_their_product():
    twin, tile = nn.Dense(5), ja.presets.inference_tile
    weights, model = twin.init(keys(1)[0], X), ja.linen.AnalogDense(5, tile=tile)
    variables = ja.linen.with_weights(model.init(KEY, X), weights)
    variables = ja.inference.configure(variables, {"forward.adc_bits": 3})
    bypassed = model.clone(tile=tile.replace(bypass=True))
    assert_close(bypassed.apply(variables, X), twin.apply(weights, X))
    with refused("another tile than its variables"):
        model.clone(tile=SPLIT).apply(variables, X)
    with refused("params/kernel has shape"):
        ja.linen.with_weights(variables, {"params": {"kernel": W.T}})


def test_compensation_is_not_clipped_by_calibrated_adcs():
    tile = ja.TileConfig(forward=ja.IO(adc_bound=10), adc_range="column")
    state = ja.inference.calibrate(ja.tile.init(None, W, tile), X / 100, adc="max")
    chip = ja.tile.drift(KEY, state, 3, HALVING.replace(compensation="global"))
    assert_close(ja.tile.forward(None, chip, X / 100), X @ W / 100)
    with refused("calibrated for other tiles or settings"):
        ja.inference.configure(state, {"adc_range": "tile"})


def test_a_memory_that_forgets_its_programming_refuses_to_drift_a_measured_one():
    chip = programmed(memories.WanReRAM())
    with refused("holds measured conductances"):
        ja.tile.drift(KEY, with_conductances(chip, conductances(chip)), 1)

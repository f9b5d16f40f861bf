"""Operations on whole models, their summary, and their sensitivity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from conversions import Net
from flax import linen as nn
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import KEY, assert_close, normal, refused

import jaxanalog as ja
from jaxanalog import models

TILE = ja.TileConfig(
    max_inputs=3, weight_scaling=ja.WeightScaling(fraction=0.5), out_scale="column"
)
NAMES = {"nnx": ("stack", "blocks/layers/0"), "linen": ("scanned", "blocks/Dense_0")}


@pytest.fixture(params=NAMES)
def stack(request):
    """Three stacked layers of 4x4 with learned output scales, and their name."""
    kind, name = NAMES[request.param]
    net = Net.of(request.param, kind).converted(TILE)

    def scaled(path, leaf):
        return 2 * leaf if "out_scale" in jax.tree_util.keystr(path) else leaf

    return net._replace(state=jax.tree.map_with_path(scaled, net.state)), name


def outputs(net, state):
    other = net._replace(state=state)
    return other(other.params, net.x)


def test_weights_are_those_of_the_digital_twin(stack):
    net, name = stack
    (kernel, bias), y = models.get_weights(net.state)[name], outputs(net, net.state)
    x = net.x
    for w, b in zip(np.asarray(kernel), np.asarray(bias), strict=True):
        x = np.tanh(x @ w + b)
    assert_close(y, x)
    assert_close(outputs(net, models.set_weights(net.state, {name: (kernel, None)})), y)
    cleared = models.set_weights(net.state, {name: (0 * kernel, 0 * bias + 1)})
    assert_close(outputs(net, cleared), np.full(y.shape, np.tanh(1)))
    assert_close(outputs(net, net.state), y)
    for weights, message in [
        ({"block": (kernel, bias)}, "did you mean"),
        ({name: kernel}, r"use \(kernel, bias\)"),
        ({name: (kernel[0], None)}, rf"kernel of {name} has shape \(4, 4\)"),
        ({name: (None, bias * np.nan)}, "not real and finite"),
    ]:
        with refused(message):
            models.set_weights(net.state, weights)


def test_layers_and_tiles_are_listed_and_mapped(stack):
    net, name = stack
    (layer,), tiles = models.layers(net.state).values(), models.tiles(net.state)
    assert list(tiles) == [f"{name}/tile_0_0", f"{name}/tile_1_0"]
    last = tiles[f"{name}/tile_1_0"]
    assert (last.layer, last.rows, last.columns) == (name, slice(2, 4), slice(0, 4))
    assert_close(last.weights, layer.kernel[:, 2:])
    assert_close(abs(last.device_weights).max(1), np.full((3, 4), 0.5))

    def clear(name, tile):
        return tile.replace(weights=0 * tile.weights) if tile.rows.start else None

    (new,) = models.layers(models.map_tiles(clear, net.state)).values()
    assert_close(new.kernel, layer.kernel.at[:, 2:].set(0))
    other = TILE.replace({"forward.adc_bound": 1e-3})
    mapped = models.map_layers(lambda _, a: a.replace(bias=0 * a.bias, tile=other), net.state)
    assert 0 < abs(outputs(net, mapped)).max() < 0.1
    with refused("the result for blocks.* use None, or the Layer"):
        models.map_layers(lambda name, layer: layer.kernel, net.state)
    with refused("did you mean 'weights'"):
        last.replace(config=other)


def test_remapping_moves_the_device_weights_and_not_the_function(stack):
    net, _ = stack
    chosen = models.remap(net.state, 0.8)
    for state, omega in [(chosen, 0.8), (models.remap(chosen), 0.5), (models.reset(chosen), 0.5)]:
        for tile in models.tiles(state).values():
            assert_close(abs(tile.device_weights).max(1), np.full((3, 4), omega))
        assert_close(outputs(net, state), outputs(net, net.state))


def test_bare_tiles_in_a_container_are_remapped_programmed_and_reset():
    w = normal(0, 400, 30)
    plain = [ja.tile.init(None, w, ja.TileConfig(input_range=ja.InputRange())), "text"]
    with refused("no layer has a tile.weight_scaling"):
        models.remap(plain)
    mapped = models.remap(plain, 1.0)
    assert_close(models.tiles(mapped)["0/tile_0_0"].device_weights, w / abs(w).max())
    tile = ja.inference.calibrate(mapped[0], 5 * normal(1, 8, 400))
    chip = ja.tile.drift(KEY, tile, 1e6, ja.memories.PCM(compensation=None))
    held = models.get_weights(chip, programmed=True)[""][0]
    assert_close(ja.tile.forward(None, chip, np.eye(400)), held)
    assert 0.3 < np.std(held) / np.std(w) < 0.8
    with refused("is programmed; remap"):
        models.remap(chip)
    new = models.reset(chip)
    assert (new.memory, new.input_range.tolist()) == (None, [1])
    assert_close(new.weights, w)
    assert np.std(models.reset(chip, key=KEY).weights) == pytest.approx(0.05, rel=0.05)


def test_devices_and_shardings():
    first, second = jax.devices()[:2]
    split = NamedSharding(Mesh([first, second], "model"), PartitionSpec(None, "model"))
    tile, rngs = ja.presets.inference_tile, nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
    analog = ja.nnx.convert(jax.device_put(model, second), tile, rngs=rngs)
    assert {d for a in jax.tree.leaves(analog) for d in a.devices()} == {second}
    assert ja.models.device(analog) == second
    assert ja.models.device(ja.models.to_device(analog, first)) == first
    assert ja.models.device(analog) == second
    with pytest.raises(ValueError, match=r"several devices .0/layers/0 on .*, 1/layers/0 on"):
        ja.models.device([analog, ja.models.to_device(analog, first)])

    model.layers[0].kernel.set_value(jax.device_put(model.layers[0].kernel[...], split))
    analog = ja.nnx.convert(model, tile, rngs=rngs)
    analog.layers[0].out_scale[...] *= 2
    for other in (analog, ja.nnx.to_digital(analog), ja.models.reset(analog, key=rngs())):
        assert other.layers[0].kernel[...].sharding == split
    variables = {"params": {"kernel": model.layers[0].kernel[...]}}
    _, variables = ja.linen.convert(nn.Dense(4, use_bias=False), tile, variables, jnp.ones(4))
    assert variables["params"]["kernel"].value.sharding == split
    assert ja.models.device(ja.models.to_device(variables, second)) == second


def test_a_summary_has_the_counts_worked_out_by_hand():
    rngs, tile = nnx.Rngs(0), ja.TileConfig(max_inputs=16, max_outputs=4, analog_bias=True)
    digital = nnx.eval_shape(
        lambda rngs: nnx.Sequential(
            nnx.Conv(4, 6, (3, 3), 2, feature_group_count=2, rngs=rngs),
            nnx.Conv(6, 4, (1, 1), use_bias=False, rngs=rngs),
            zoo.Stack(rngs),
        ),
        rngs,
    )
    digital = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), digital)
    model = ja.nnx.convert(digital, tile, rules=[("layers/1", None)])
    summary = ja.summary(model, jax.ShapeDtypeStruct((5, 8, 8, 4), jnp.float32))
    conv, skipped, stack = summary.layers.values()
    assert conv == ((3, 3, 2, 6), 19 * 6, 4, 19 * 6 / (4 * 64), 16, tile, None)
    assert skipped == ((1, 1, 6, 4), 24, 0, None, None, None, None)
    assert stack == ((3, 4, 4), 60, 3, 20 / 64, 3 * 16, tile, None)
    assert summary.analog_weight_share == summary.analog_operation_share == 174 / 198
    assert summary.operations == 16 * 198
    assert "tile 1: TileConfig(max_inputs=16" in repr(summary)
    assert ja.summary(model).analog_operation_share is None
    assert ja.summary(digital, np.ones((1, 8, 8, 4))).analog_weight_share == 0


def test_a_linen_summary_counts_time_steps_and_attention_and_escapes_names():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RNN(nn.SimpleCell(4, name="<b>"))(x)
            return nn.MultiHeadAttention(2, use_bias=False, name="attention")(x)

    x = np.ones((2, 5, 3), "f")
    variables = jax.tree.map(jnp.zeros_like, jax.eval_shape(Model().init, KEY, x))
    rules = [("attention/out", None)]
    summary = ja.summary(
        *ja.linen.convert(Model(), ja.presets.inference_tile, variables, x, rules=rules), x
    )
    assert [row.reads for row in summary.layers.values()] == [5, 5, 5, None, 5, 5]
    assert summary.analog_operations == 5 * (12 + 16 + 3 * 16)
    assert summary.operations == summary.analog_operations + 5 * 16 + 2 * 5 * 5 * 4
    assert summary.parameters == 12 + 16 + 4 + 4 * 16
    assert "<td>&lt;b&gt;/h</td>" in summary._repr_html_()


@pytest.mark.parametrize("framework", ["nnx", "linen"])
def test_sensitivity_ranks_by_what_each_layer_alone_loses(framework):
    x, bounds = jnp.ones((1, 2)), [0.9, 0.5, 0.7]
    tiles = [ja.TileConfig(forward=ja.IO(adc_bound=bound)) for bound in bounds]
    options = {"kernel_init": lambda *_: jnp.eye(2), "use_bias": False}
    if framework == "nnx":
        digital = nnx.Sequential(*(nnx.Linear(2, 2, **options, rngs=nnx.Rngs(0)) for _ in tiles))
        names = [f"layers/{i}" for i in range(3)]
        model = ja.nnx.convert(digital, None, rules=dict(zip(names, tiles, strict=True)))
        model.eval()
        found = ja.sensitivity(lambda chip: chip(x).mean(), model, key=KEY, chips=2)
    else:
        digital, names = (
            nn.Sequential([nn.Dense(2, **options) for _ in tiles]),
            [f"layers_{i}" for i in range(3)],
        )
        rules = dict(zip(names, tiles, strict=True))
        model, variables = ja.linen.convert(digital, None, digital.init(KEY, x), x, rules=rules)
        found = ja.sensitivity(
            lambda chip, key: 2 - model.apply(chip, x).mean(),
            variables,
            key=KEY,
            higher_is_better=False,
        )
    assert found.baseline == 1
    assert_close(found["mean"], np.array([0.5, 0.3, 0.1]))
    assert found.rules(2) == [(names[1], None), (names[2], None)]
    with refused("worst is 4"):
        found.rules(4)

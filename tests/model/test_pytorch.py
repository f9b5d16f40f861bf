"""Weights from PyTorch and aihwkit give the outputs that they gave there."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import zoo
from conversions import randomised
from flax import linen as nn
from flax import nnx
from support import KEY, assert_close, normal, refused

import jaxanalog as ja

STORED = safetensors.numpy.load_file(
    Path(__file__).parents[1] / "reference" / "pytorch.safetensors"
)
SPREAD = {"padding": [(1, 2), (0, 1)]}


def case(name):
    """Return the state dict, the input with its channels last, and the output."""
    prefix, x = f"{name}.state.", STORED[f"{name}.x"]
    state = {k.removeprefix(prefix): a for k, a in STORED.items() if k.startswith(prefix)}
    return state, np.moveaxis(x, 1, 3) if x.ndim == 4 else x, STORED[f"{name}.y"]


def flat(x):
    return x.reshape(len(x), -1)


def abstract(make):
    return randomised(nnx.eval_shape(lambda: make(nnx.Rngs(0))))


def images(rngs, **options):
    return nnx.Sequential(
        nnx.Conv(2, 4, (3, 2), 2, padding=1, feature_group_count=2, rngs=rngs),
        nnx.BatchNorm(4, use_running_average=True, rngs=rngs),
        nnx.ConvTranspose(4, 3, (3, 2), 2, **SPREAD, **options, rngs=rngs),
        flat,
        nnx.Linear(90, 5, rngs=rngs),
        nnx.LayerNorm(5, epsilon=1e-5, rngs=rngs),
    )


def small(rngs):
    return nnx.Sequential(
        nnx.Conv(2, 3, (2, 2), padding=0, rngs=rngs), flat, nnx.Linear(36, 5, rngs=rngs)
    )


def linen_images():
    first = nn.Conv(4, (3, 2), 2, 1, feature_group_count=2), nn.BatchNorm(True)
    last = flat, nn.Dense(5), nn.LayerNorm(1e-5)
    return nn.Sequential([*first, nn.ConvTranspose(3, (3, 2), (2, 2), **SPREAD), *last])


NNX = [
    ("images", images),
    ("images", lambda r: images(r, transpose_kernel=True)),
    ("attention", lambda r: nnx.MultiHeadAttention(2, 6, decode=False, rngs=r)),
    (
        "lstm",
        lambda r: nnx.Bidirectional(
            nnx.RNN(nnx.LSTMCell(6, 3, rngs=r)), nnx.RNN(nnx.OptimizedLSTMCell(6, 3, rngs=r))
        ),
    ),
    ("rnn", lambda r: nnx.RNN(nnx.SimpleCell(6, 3, rngs=r))),
]
LINEN = {
    "images": linen_images,
    "attention": lambda: nn.MultiHeadAttention(2),
    "lstm": lambda: nn.Bidirectional(nn.RNN(nn.LSTMCell(3)), nn.RNN(nn.OptimizedLSTMCell(3))),
    "gru": lambda: nn.RNN(nn.GRUCell(3)),
}


def assert_exported(back, state):
    """All is as it was, but that a cell's two biases are only the same in their sum."""
    assert back.keys() == state.keys()
    assert all(a.flags.c_contiguous for a in back.values())
    for key, array in state.items():
        if "bias_ih" in key:
            other = key.replace("_ih", "_hh")
            assert_close(back[key] + back[other], array + state[other])
        elif "bias_hh" not in key:
            np.testing.assert_array_equal(back[key], array, strict=True)


@pytest.mark.parametrize(("name", "make"), NNX)
def test_nnx_layers_give_pytorchs_outputs(name, make):
    (state, x, y), layout = (
        case(name),
        ja.TorchLayout(flatten={"layers/4": 3} if name == "images" else None),
    )
    model = ja.nnx.from_torch(abstract(make), state, layout)
    assert_close(nnx.jit(lambda model: model(x))(model), y)
    assert_exported(ja.nnx.to_torch(model, layout), state)


@pytest.mark.parametrize("name", LINEN)
def test_linen_layers_give_pytorchs_outputs(name):
    (state, x, y), layout = (
        case(name),
        ja.TorchLayout(flatten={"layers_4": 3} if name == "images" else None),
    )
    model = LINEN[name]()
    variables = jax.eval_shape(model.init, KEY, x)
    variables = ja.linen.from_torch(model, variables, state, x, layout=layout)
    assert_close(jax.jit(model.apply)(variables, x), y)
    model, variables = ja.linen.convert(model, ja.TileConfig(analog_bias=True), variables, x)
    variables = ja.linen.from_torch(model, variables, state, x, layout=layout)
    assert_exported(ja.linen.to_torch(model, variables, x, layout=layout), state)


@pytest.mark.parametrize("name", ["tiles", "analog_bias", "ranges", "torch_tile"])
def test_aihwkits_tiles_are_put_together(name):
    state, x, y = case(name)
    model = ja.nnx.from_torch(abstract(small), state, ja.TorchLayout(flatten={"layers/2": 3}))
    assert_close(model(x), y)


def test_an_analog_model_gets_aihwkits_ranges_from_nested_entries_and_new_scales():
    state, x, y = case("ranges")
    for layer in "02":
        prefix = f"{layer}.analog_module.analog_tile_state"
        weights = state.pop(f"{prefix}.analog_tile_weights")
        state[prefix] = {"analog_tile_weights": weights, "rpu_config": object()}
    tile = ja.TileConfig(input_range=ja.InputRange(), out_scale="column", max_inputs=20)
    model = ja.nnx.convert(abstract(small), tile)
    model.layers[2].out_scale[...] *= 2
    model = ja.nnx.from_torch(model, state, ja.TorchLayout(flatten={"layers/2": 3}))
    assert_close(model.layers[2].input_range[...], state["2.analog_module.input_range"].repeat(2))
    assert_close(model(x), y)


def test_stacked_renamed_transposed_and_shared_weights():
    model = abstract(zoo.Stack)
    layout = ja.TorchLayout(rename={r"blocks\.(\d)\.0": r"h.\1"}, transposed="h.1.weight")
    state, kernel = ja.nnx.to_torch(model, layout), model.blocks.layers[0].kernel[...]
    assert_close([state["h.1.weight"], state["h.2.weight"]], [kernel[1], kernel[2].T])
    doubled = ja.nnx.from_torch(model, {key: 2 * a for key, a in state.items()}, layout)
    assert_close(doubled.blocks.layers[0].kernel[...], 2 * kernel)

    tied = abstract(lambda r: nnx.List(nnx.Linear(2, 2, use_bias=False, rngs=r) for _ in "ab"))
    tied[1].kernel = tied[0].kernel
    assert list(ja.nnx.to_torch(tied)) == ["0.weight", "1.weight"]
    loaded = ja.nnx.from_torch(tied, {"1.weight": np.eye(2)})
    assert loaded[0].kernel is loaded[1].kernel
    assert_close(loaded[0].kernel[...], np.eye(2))
    with refused("0.weight and 1.weight differ"):
        ja.nnx.from_torch(tied, {"0.weight": np.ones((2, 2)), "1.weight": np.eye(2)})


def test_files_shards_and_narrow_types(tmp_path):
    layer = nnx.eval_shape(lambda: nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    weight = normal(0, 2, 3).astype(jnp.bfloat16)
    safetensors.numpy.save_file({"weight": weight}, tmp_path / "a.safetensors")
    safetensors.numpy.save_file({"bias": np.ones(2, "e")}, tmp_path / "b.safetensors")
    loaded = ja.nnx.from_torch(layer, tmp_path)
    np.testing.assert_array_equal(loaded.kernel[...], np.float32(weight.T), strict=True)
    whole = (tmp_path / "a.safetensors").read_bytes()
    for content, message in [
        (pickle.dumps({}), "a pickle"),
        (whole[:-1], "truncated"),
        (b"", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
    ]:
        (tmp_path / "model.bin").write_bytes(content)
        with refused(f"model.bin is .*{message}"):
            ja.nnx.from_torch(layer, tmp_path / "model.bin")
    with refused("nowhere cannot be read"):
        ja.nnx.from_torch(layer, tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("F8_E4M3", [1, -2, 448, 2**-9]), ("F8_E5M2", [0.5, -2, 57344, 2**-16])],
)
def test_8_bit_floats_in_a_file(dtype, values, tmp_path):
    """The bytes are worked out from each format's sign, exponent and mantissa."""
    data = bytes([0x38, 0xC0, 0x7E if dtype == "F8_E4M3" else 0x7B, 0x01]) + np.float32(3).tobytes()
    header = {
        "weight": {"dtype": dtype, "shape": [1, 4], "data_offsets": [0, 4]},
        "weight_scale": {"dtype": "F32", "shape": [], "data_offsets": [4, 8]},
    }
    text = json.dumps(header).encode()
    (tmp_path / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    layer = abstract(lambda rngs: nnx.Linear(4, 1, use_bias=False, rngs=rngs))
    kernel = ja.nnx.from_torch(layer, tmp_path).kernel[...]
    np.testing.assert_array_equal(kernel[:, 0], 3 * np.array(values))


def test_the_scales_of_8_bit_floats_are_multiplied_in():
    layer = abstract(lambda rngs: nnx.Linear(192, 2, use_bias=False, rngs=rngs))
    state = {"weight": np.ones((2, 192), jnp.float8_e4m3fn), "input_scale": np.float32(9)}
    for name, scale, expected in [
        ("weight_scale", [2, 3], [[2] * 192, [3] * 192]),
        ("weight_scale_inv", [[2, 3]], [[2] * 128 + [3] * 64] * 2),
        ("weight_scale", [[2, 3, 4]], [[2] * 64 + [3] * 64 + [4] * 64] * 2),
    ]:
        loaded = ja.nnx.from_torch(layer, state | {name: np.float32(scale)})
        np.testing.assert_array_equal(loaded.kernel[...].T, expected)
    with refused(r"weight_scale has shape \(1, 5\), and its weight \(2, 192\)"):
        ja.nnx.from_torch(layer, state | {"weight_scale": np.ones((1, 5))})


@pytest.mark.parametrize(("flatten", "ranges"), [({}, [1, 2]), ({"layers/1": 2}, [2, 2])])
def test_a_dense_layer_beside_a_convolution_keeps_each_tiles_range(flatten, ranges):
    def digital(rngs):
        options = {"use_bias": False, "rngs": rngs}
        return nnx.Sequential(nnx.Conv(1, 2, (1,), **options), nnx.Linear(4, 1, **options))

    state = {"0.weight": np.ones((2, 1, 1))}
    for i in (0, 1):
        tile = {"tile.weight": np.ones((1, 2)), "input_range": np.float32(i + 1)}
        state[f"1.analog_module.array.{i}.0"] = tile
    config = ja.TileConfig(input_range=ja.InputRange(), max_inputs=2)
    model = ja.nnx.convert(abstract(digital), config)
    model = ja.nnx.from_torch(model, state, ja.TorchLayout(flatten=flatten))
    assert model.layers[1].input_range[...].tolist() == ranges


def test_every_fault_of_a_state_dict_is_listed():
    model, layout = abstract(small), ja.TorchLayout(flatten={})
    state = ja.nnx.to_torch(model, layout)
    faulty = {"0.weight": np.ones(1), "2.weight": state["2.weight"].T, "a": 1.0, "b": 2.0}
    faults = r"missing: 0.bias, 2.bias; extra: a, b; misshapen: 0.weight \(1,\).*2.weight \(36, 5\)"
    with refused(faults):
        ja.nnx.from_torch(model, faulty, layout)
    ja.nnx.from_torch(model, state | {"a": 1}, layout.replace(ignore=["a*"]))
    for value, message in [(np.full(5, np.nan), "not finite"), (np.ones(5, "i1"), "holds int8")]:
        with refused(f"2.bias.*{message}"):
            ja.nnx.from_torch(model, state | {"2.bias": value}, layout)


def test_what_would_differ_silently_is_refused():
    model = abstract(small)
    for layout, message in [
        ({}, "layers/2 may take a flattened image"),
        ({"flatten": {"layers/2": 5}}, "divide the layer's 36 inputs"),
        ({"flatten": {"layer/2": 3}}, "did you mean 'layers/2'"),
        ({"flatten": {}, "rename": {"fc": ""}}, "'fc', which matches no key"),
        ({"flatten": {}, "rename": lambda key: "w"}, "several arrays the key 'w'"),
        ({"flatten": {}, "transposed": ["1.*"]}, "transposed has '1.*'"),
        ({"rename": {"(": ""}}, "rename has '\\('"),
    ]:
        with refused(message):
            ja.nnx.to_torch(model, ja.TorchLayout(**layout))
    for kind in (nnx.Conv, nnx.ConvTranspose):
        strided = abstract(lambda rngs, kind=kind: nnx.Sequential(kind(1, 1, 3, 2, rngs=rngs)))
        with refused("a stride in layers/0"):
            ja.nnx.to_torch(strided)
        assert ja.nnx.to_torch(strided, ja.TorchLayout(check_padding=False))

    weight, einsum = normal(0, 2, 2), abstract(lambda r: nnx.Einsum("i,io->o", (2, 2), rngs=r))
    assert_close(ja.nnx.from_torch(einsum, {"weight": weight})(np.ones(2)), weight.sum(1))
    with refused("missing: kernel; extra: weight"):
        ja.nnx.from_torch(nnx.Dict(kernel=nnx.Param(weight)), {"weight": weight})
    with refused("abstract, and rngs/count has no value"):
        ja.nnx.from_torch(nnx.eval_shape(lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0))), {})

    state, x, _ = case("gru")
    gru, twin = abstract(lambda rngs: nnx.RNN(nnx.GRUCell(6, 3, rngs=rngs))), LINEN["gru"]()
    with refused("bias_hh_l0 has a bias that the reset gate multiplies"):
        ja.nnx.from_torch(gru, state)
    state["bias_hh_l0"] = state["bias_hh_l0"] * (np.arange(9) < 6)
    variables = ja.linen.from_torch(twin, jax.eval_shape(twin.init, KEY, x), state, x)
    assert_close(ja.nnx.from_torch(gru, state)(x), twin.apply(variables, x))

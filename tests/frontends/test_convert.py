"""Converting models: every kind of layer, rules, and what NNX's graphs add."""

import itertools

import chex
import conversions
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from conversions import NOISY, Net
from flax import nnx
from support import KEY, assert_close, assert_uncorrelated, normal, refused

import jaxanalog as ja

IDEAL, SMALL = ja.TileConfig(), ja.TileConfig(max_inputs=2)
X = normal(0, 2, 4)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(("framework", "name"), conversions.KINDS)
def test_an_ideal_tile_gives_the_original(framework, name):
    conversions.check_ideal(Net.of(framework, name))


@pytest.mark.parametrize(
    ("check", "framework", "name"),
    [
        ("noisy", "nnx", "stack"),
        ("noisy", "linen", "mapped"),
        ("programmed", "linen", "scanned"),
        ("programmed", "nnx", "einsum"),
        ("trained", "nnx", "transposed"),
        ("trained", "nnx", "optimized lstm"),
    ],
)
def test_converted_layers_are_analog(check, framework, name):
    getattr(conversions, f"check_{check}")(Net.of(framework, name))


def test_transposed_convolutions_have_flaxs_outputs():
    cases = itertools.product(
        ["SAME", "VALID", "CIRCULAR", [(2, 1)]], [(1, 3, 1), (3, 2, 2), (4, 3, 1)], [False, True]
    )
    x, pairs = normal(0, 3, 2), []
    for padding, (size, stride, dilation), flipped in cases:
        options = {"padding": padding, "kernel_dilation": dilation, "transpose_kernel": flipped}
        options["kernel_init"] = lambda key, shape, dtype: normal(1, *shape)
        layer = nnx.ConvTranspose(2, 3, size, stride, use_bias=False, rngs=nnx.Rngs(0), **options)
        pairs.append((layer, ja.nnx.convert(layer, IDEAL)))
    for found, expected in jax.jit(lambda: [(analog(x), layer(x)) for layer, analog in pairs])():
        assert_close(found, expected)


def test_an_einsums_columns_and_bias_follow_its_outputs():
    layer = nnx.Einsum("bnd,ndh->hbn", (2, 3, 4), (4, 2), rngs=nnx.Rngs(0), **zoo.BIASED)
    analog, x = ja.nnx.convert(layer, SMALL), normal(0, 5, 2, 3)
    assert_close(analog(x), layer(x))
    assert_close(ja.models.tiles(analog)["tile_1_1"].weights, layer.kernel[1, 2:])
    with refused("analog_bias is True"):
        ja.nnx.convert(layer, ja.TileConfig(analog_bias=True))
    with refused(r"takes \[any, 2, 3\]"):
        analog(X)
    with refused("sum over the same axes"):
        analog(x, "bnd,ndh->bh")


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List(
            nnx.Dict(
                mlp=nnx.Linear(4, 4, rngs=rngs), attention=nnx.MultiHeadAttention(1, 4, rngs=rngs)
            )
            for _ in range(2)
        )
        self.norm, self.head = nnx.LayerNorm(4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)


def tiles_of(model):
    return {name: layer.tile for name, layer in ja.models.layers(model).items()}


def test_the_first_matching_rule_wins():
    rules = [("blocks/0/attention/out", IDEAL), (nnx.MultiHeadAttention, None), ("blocks/*", SMALL)]
    expected = {"blocks/0/attention/out": IDEAL, "blocks/0/mlp": SMALL, "blocks/1/mlp": SMALL}
    assert tiles_of(ja.nnx.convert(Model(), None, rules=rules)) == expected
    assert tiles_of(ja.nnx.convert(Model(), IDEAL, rules=dict(rules))) == expected | {"head": IDEAL}
    with pytest.warns(UserWarning, match=r"rules\[1\] selects 'head', but earlier rules"):
        ja.nnx.convert(Model(), None, rules=[(nnx.Linear, IDEAL), ("head", None)])


def test_bad_input_names_its_cause_and_changes_nothing():
    model, rngs = Model(), nnx.Rngs(0)
    before = jax.tree.flatten(nnx.clone(model))
    for tile, rules, message in [
        (IDEAL, [("haed", None)], "'haed', which matches no weight matrix; did you mean 'head'"),
        (IDEAL, [(nnx.Conv, None)], "selects Conv, which matches no"),
        (IDEAL, [("norm", None)], "matches no weight matrix"),
        (IDEAL, ["head"], r"rules\[0\] is 'head'; use pairs"),
        (IDEAL, [("head", "digital")], r"the tile of rules\[0\]"),
        (None, [], "nothing to convert: every layer is excluded"),
        (NOISY, [], "needs the RNG stream"),
    ]:
        with refused(message):
            ja.nnx.convert(model, tile, rules=rules)
    for layer, message in [
        (nnx.LayerNorm(2, rngs=rngs), "nothing to convert"),
        (nnx.Linear(2, 2, dot_general=print, rngs=rngs), "layers/0: dot_general is given"),
        (nnx.Einsum("bi,ii->bi", (2, 2), rngs=rngs), "layers/0: einsum_str.*no matrix product"),
        (nnx.Linear(2, 2, param_dtype=jnp.complex64, rngs=rngs), "layers/0 has a complex64 kernel"),
    ]:
        with refused(message):
            ja.nnx.convert(nnx.Sequential(layer), IDEAL)
    with refused("model is abstract"):
        ja.nnx.convert(nnx.eval_shape(Model), IDEAL)
    with refused("use an NNX module"):
        ja.nnx.convert(print, IDEAL)
    ja.nnx.to_digital(ja.nnx.convert(model, ja.presets.inference_tile, rngs=rngs))
    assert jax.tree.structure(model) == before[1]
    chex.assert_trees_all_equal(jax.tree.leaves(model), before[0])


class Doubled(nnx.Linear):
    def __init__(self, rngs):
        super().__init__(4, 4, rngs=rngs)
        self.mask, self.rngs = 2, rngs

    def __call__(self, x):
        return self.mask * super().__call__(x)


class Bare(nnx.Linear):
    def __call__(self, x):
        return x @ self.kernel[...]


class Negated(ja.nnx.AnalogLinear):
    def __call__(self, x):
        return -super().__call__(x)


def test_a_subclass_keeps_its_behaviour():
    rngs, clipping = nnx.Rngs(0), ja.TileConfig(forward=ja.IO(adc_bound=0.01))
    layer = Doubled(rngs)
    analog = ja.nnx.convert(layer, clipping)
    assert isinstance(analog, Doubled)
    assert_close(nnx.jit(lambda layer: abs(layer(X)).max())(analog), 0.02)
    assert type(ja.nnx.to_digital(analog)) is Doubled
    digital = ja.nnx.to_digital(Negated(4, 4, tile=clipping, rngs=rngs))
    assert_close(digital(X), -X @ digital.kernel[...])
    assert_close(abs(ja.nnx.convert(digital, clipping)(X)).max(), 0.01)


def test_a_subclass_may_make_its_product_in_any_way():
    class Helped(nnx.Linear):
        def __call__(self, x):
            return self._product(x)

        def _product(self, x):
            return super().__call__(x)

    class Nested(nnx.Linear):
        def __call__(self, x):
            return jax.vmap(lambda row: super(Nested, self).__call__(row))(x)

    class Initialised(nnx.Linear):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

        def __call__(self, x):
            return x @ self.kernel[...]

    model = [kind(4, 4, rngs=nnx.Rngs(0)) for kind in (Helped, Nested, Initialised)]
    doubled = ja.nnx.convert(model, ja.TileConfig(forward=ja.IO(out_gain=2)))
    assert_close([layer(X) for layer in doubled], [2 * layer(X) for layer in model])


def test_a_subclass_that_computes_with_its_kernel_in_any_other_way_is_refused():
    class Distance(nnx.Linear):
        def describe(self):
            return super().__repr__()

        def __call__(self, x):
            return jnp.abs(x[..., None] - self.kernel[None]).sum(-2)

    class Skippable(nnx.Linear):
        def __call__(self, x, skip):
            return x[:, : self.kernel.shape[1]] if skip else super().__call__(x)

    with refused("Distance computes with its kernel itself"):
        ja.nnx.convert(Distance(4, 4, rngs=nnx.Rngs(0)), IDEAL)(X)
    assert_close(ja.nnx.convert(Skippable(4, 4, rngs=nnx.Rngs(0)), IDEAL)(X, True), X)


def test_a_programmed_subclass_may_not_swap_its_kernel():
    class Centred(nnx.Linear):
        def __call__(self, x):
            self.kernel[...] -= self.kernel[...].mean()
            return super().__call__(x)

    @nnx.eval_shape
    def _():
        rngs = nnx.Rngs(0)
        model = ja.nnx.convert(nnx.Sequential(Doubled(rngs), Centred(4, 4, rngs=rngs)), IDEAL)
        model.eval()
        chip = ja.nnx.program(model, ja.presets.pcm_memory, key=KEY)
        with refused("Centred changes its kernel in each call"):
            chip(X)


def test_what_stays_digital_is_named_unless_it_is_excluded():
    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        lora=nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs),
        bare=Bare(4, 4, rngs=rngs),
        normed=nnx.WeightNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs),
        embed=nnx.Embed(3, 4, rngs=rngs),
        norms=nnx.vmap(lambda _: nnx.LayerNorm(4, rngs=nnx.Rngs(0)))(jnp.ones(2)),
    )
    with pytest.warns(ja.DigitalLayerWarning) as caught:
        assert list(tiles_of(ja.nnx.convert(model, IDEAL))) == ["bare", "lora"]
    names = [str(warning.message).split()[0] for warning in caught]
    assert sorted(names) == [
        "embed",
        "lora/lora/lora_a",
        "lora/lora/lora_b",
        "normed/layer_instance",
    ]
    assert {warning.filename for warning in caught} == {__file__}
    ja.nnx.convert(model, IDEAL, rules=[(nnx.LoRA, None), ("[bn]*", None), (nnx.Embed, None)])


def test_shared_layers_and_weights_stay_shared():
    rngs = nnx.Rngs(0)
    first, second = (nnx.Linear(4, 4, rngs=rngs) for _ in "ab")
    second.kernel = first.kernel
    model = nnx.Sequential(first, second, first)
    tile = ja.TileConfig(weight_scaling=ja.WeightScaling(), out_scale="column")
    analog = ja.nnx.convert(model, tile)
    one, other, again = analog.layers
    assert one is again
    assert one.kernel is other.kernel
    assert ja.nnx.grad(lambda m: m(X).sum())(analog).layers[0].kernel.get_value().n_rows == 6
    one.out_scale[...] *= 2
    digital = ja.nnx.to_digital(analog)
    assert digital.layers[0].kernel is digital.layers[1].kernel
    assert_close(digital(X), analog(X))
    with refused("kernel of layers/0 is shared"):
        ja.models.set_weights(
            analog, ja.models.get_weights(analog) | {"layers/0": (np.eye(4), None)}
        )
    half = ja.nnx.convert(model, tile, rules=[("layers/2", None)])
    assert list(tiles_of(half)) == ["layers/1"]
    half.layers[1].out_scale[...] *= 2
    with refused("a weight that another layer shares"):
        ja.nnx.to_digital(half)


def test_converting_again_swaps_the_hardware_and_keeps_weights_ranges_and_mode():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5), nnx.Linear(4, 2, rngs=rngs)
    )
    assert not ja.nnx.convert(model, IDEAL).layers[0].deterministic
    model.eval()
    ranged = ja.TileConfig(input_range=ja.InputRange(initial=9.0), out_scale="column")
    analog = ja.nnx.convert(model, ranged)
    analog.layers[0].input_range[...] = jnp.array([7.0])
    analog.layers[0].out_scale[...] *= 3
    chip = ja.nnx.program(analog, ja.memories.PCM(compensation=None), key=KEY)
    other = ranged.replace(max_inputs=3, analog_bias=True)
    again = ja.nnx.convert(chip, other, rules=[("layers/2", None)])
    assert tiles_of(again) == {"layers/0": other}
    assert type(again.layers[2]) is nnx.Linear
    assert again.layers[0].deterministic
    assert again.layers[0].input_range[...].tolist() == [7, 7]
    assert_close(again(X), analog(X))


def test_containers_types_and_metadata_stay():
    class Frozen(nnx.Param):
        pass

    options = {"param_dtype": jnp.bfloat16, "kernel_metadata": {"note": 1}, "rngs": nnx.Rngs(0)}
    models = {"a": [nnx.Linear(4, 2, **options)], "b": nnx.Linear(4, 2, **options)}
    models["b"].kernel = Frozen(models["b"].kernel[...])
    analog = ja.nnx.convert(models, SMALL)
    assert list(tiles_of(analog)) == ["a/0", "b"]
    assert (analog["a"][0].kernel.dtype, analog["a"][0].kernel.note) == (jnp.bfloat16, 1)
    assert isinstance(analog["b"].kernel, Frozen)
    assert jax.tree.structure(ja.nnx.to_digital(analog)) == jax.tree.structure(models)
    assert not set(map(id, jax.tree.leaves(analog))) & set(map(id, jax.tree.leaves(models)))


def test_a_stack_that_splits_its_streams_has_fresh_noise_in_each_layer_and_call():
    @nnx.jit
    @nnx.split_rngs(splits=3)
    @nnx.vmap
    def call(block):
        return block.layers[0](X)

    blocks = zoo.Stack(nnx.Rngs(0)).blocks
    blocks.layers[0].kernel[...] *= 0
    analog = ja.nnx.convert(blocks, NOISY, rngs=nnx.Rngs(1))
    noise = np.stack([call(analog) - call(blocks) for _ in "ab"])
    assert len(np.unique(noise)) == noise.size


class Echo(nnx.SimpleCell):
    def __call__(self, carry, inputs):
        return carry, self.dense_i(inputs)


def test_a_recurrent_layer_holds_its_weight_noise_but_not_its_read_noise():
    rnn, x = nnx.RNN(Echo(4, 200, rngs=nnx.Rngs(0))), np.ones((1, 3, 4), "f")
    tile = ja.TileConfig(weight_noise=ja.WeightNoise(additive=1.0), forward=ja.IO(out_noise=1e-3))
    analog, call = ja.nnx.convert(rnn, tile, rngs=nnx.Rngs(1)), nnx.jit(lambda rnn: rnn(x)[0])
    analog.train()
    first, second = (call(analog) - rnn(x)[0] for _ in "ab")
    assert_uncorrelated(first[0], second[0])
    assert first.std() > 0.1
    assert np.std(first[1:] - first[:1]) == pytest.approx(2**0.5 * 1e-3, rel=0.2)


def test_general_kernels_train_hardware_aware_and_are_measured_by_their_columns():
    layer = nnx.LinearGeneral(4, (2, 3), rngs=nnx.Rngs(0), **zoo.BIASED)
    tile = ja.TileConfig(weight_scaling=ja.WeightScaling(), analog_bias=True)
    analog = ja.nnx.convert(layer, tile)
    tx = ja.optim.hardware_aware(optax.sgd(0.0), max_weight=0.5)
    nnx.Optimizer(analog, tx, wrt=nnx.Param).update(analog, nnx.grad(lambda m: m(X).sum())(analog))
    limit = np.maximum(abs(layer.kernel[...]).max(0), abs(layer.bias[...])) / 2
    assert_close(analog.kernel[...], np.clip(layer.kernel[...], -limit, limit))
    assert_close(analog.bias[...], np.clip(layer.bias[...], -limit, limit))
    optimizer = nnx.Optimizer(analog, ja.optim.sgd(0.1, conversions.DEVICE, key=KEY), wrt=nnx.Param)
    for name in ("kernel", "bias"):
        assert_close(
            ja.probe.read_weights(KEY, (analog, optimizer), name), getattr(analog, name)[...]
        )

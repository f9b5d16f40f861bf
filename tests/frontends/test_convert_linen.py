"""What converting adds for Linen, whose layers exist only while a model runs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import linen as nn
from flax.core import FrozenDict, freeze
from support import KEY, assert_close, assert_uncorrelated, keys, normal, refused

import jaxanalog as ja

X, IDEAL = normal(0, 2, 4), ja.TileConfig()
CLIPPING = ja.TileConfig(forward=ja.IO(adc_bound=0.01))
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Doubled(nn.Dense):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Coder(nn.Module):
    def setup(self):
        self.encoder, self.decoder = nn.Sequential([Doubled(3)]), nn.Dense(4)
        self.dropout = nn.Dropout(0.5)

    def encode(self, x):
        return self.encoder(x)

    def __call__(self, x, train=False):
        return self.decoder(self.dropout(self.encode(x), deterministic=not train))


def converted(model, tile, *args, **options):
    return ja.linen.convert(model, tile, model.init(KEY, *args), *args, **options)


def test_every_way_into_a_model_reaches_its_tiles():
    model, variables = converted(Coder(), CLIPPING, X, train=True)
    assert isinstance(model, Coder)

    class Outer(nn.Module):
        inner: nn.Module

        def __call__(self, x):
            return self.inner.encode(x)

    for y in [
        *(model.apply(variables, X, method=m) for m in ("encode", Coder.encode, model.encode)),
        model.apply(variables, X, method=lambda self, x: self.encoder(x)),
        model.bind(variables).encoder.layers[0](X),
        Outer(model).apply({"params": {"inner": variables["params"]}}, X),
    ]:
        assert_close(abs(y).max(), 0.02)
    chex.assert_trees_all_equal(model.init(KEY, X), variables)
    assert hash(model) == hash(converted(Coder(), CLIPPING, X)[0])


def test_another_model_inside_keeps_its_own_paths():
    other = nn.Sequential([nn.Dense(4)])
    own = other.init(KEY, X)
    outer = nn.Sequential([nn.Dense(4), lambda y: other.apply(own, X)])
    model, variables = converted(outer, CLIPPING, X)
    assert_close(model.apply(variables, X), other.apply(own, X))


def test_rules_and_converting_again():
    model, variables = converted(Coder(), CLIPPING, X, rules=[(nn.Sequential, None)])
    assert list(ja.models.layers(variables)) == ["decoder"]
    again, others = ja.linen.convert(model, None, freeze(variables), X, rules=[("encoder", IDEAL)])
    assert isinstance(others, FrozenDict)
    assert list(ja.models.layers(others)) == ["encoder/layers_0"]
    assert_close(again.apply(others, X), Coder().apply(Coder().init(KEY, X), X))
    with refused("decoder is digital in this model, but analog in its variables"):
        again.apply(variables, X)


@pytest.mark.parametrize("name", ["general", "einsum", "transposed"])
def test_layers_that_are_built_analog_are_those_that_convert_makes(name):
    make, shape = zoo.LINEN[name]
    twin, x = make(), normal(0, *shape)
    fields = {key: value for key, value in vars(twin).items() if key in twin.__dataclass_fields__}
    layer = getattr(ja.linen, f"Analog{type(twin).__name__}")(**fields, tile=CLIPPING)
    model, variables = converted(twin, CLIPPING, x)
    chex.assert_trees_all_equal(layer.init(KEY, x), variables)
    assert_close(layer.apply(variables, x), model.apply(variables, x))
    digital, plain = ja.linen.to_digital(layer, variables)
    assert_close(digital.apply(plain, x), twin.apply(twin.init(KEY, x), x))


class Bare(nn.Dense):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("kernel", self.kernel_init, (4, 4))


class Odd(nn.Module):
    def setup(self):
        self.embed, self.bare = nn.Embed(5, 4), Bare(4)
        self.dense, self.spare = nn.Dense(4), nn.Dense(4)
        self.offsets = self.param("offsets", nn.initializers.zeros, (2, 4))

    def __call__(self, x, spare=False):
        x = self.dense(self.bare(x + self.offsets))
        return self.embed.attend(self.spare(x) if spare else x)


def test_what_stays_digital_is_named_with_its_remedy():
    variables = Odd().init(KEY, X, True)
    with pytest.warns(ja.DigitalLayerWarning) as caught:
        _, analog = ja.linen.convert(
            Odd(), IDEAL, variables, jax.ShapeDtypeStruct(X.shape, X.dtype)
        )
    assert sorted(ja.models.layers(analog)) == ["bare", "dense", "embed"]
    found = {str(w.message).split()[0]: str(w.message) for w in caught}
    assert sorted(found) == ["offsets", "spare"]
    assert "does not reach it" in found["spare"]
    ja.linen.convert(Odd(), IDEAL, variables, X, rules=dict.fromkeys(found))


def test_bad_input():
    model = nn.Sequential([nn.Dense(2, dot_general=jax.lax.dot_general)])
    variables = model.init(KEY, X)
    for arguments, message in [
        ((model, IDEAL, variables, X), "layers_0: dot_general is given"),
        ((model, IDEAL, variables), "example_args is empty"),
        ((model, IDEAL, variables["params"], X), "has no 'params'"),
        ((variables, IDEAL, variables, X), "use the module"),
        ((nn.Dense(2), IDEAL, variables, X), "variables lacks kernel"),
        ((nn.LayerNorm(), IDEAL, nn.LayerNorm().init(KEY, X), X), "nothing to convert"),
        ((nn.Sequential([]), IDEAL, {"params": {}}), "example_args is empty"),
    ]:
        with refused(message):
            ja.linen.convert(*arguments)


class Probe(nn.SimpleCell):
    """Its output is its layer's noise."""

    @nn.compact
    def __call__(self, carry, x):
        return carry, nn.Dense(200, kernel_init=nn.initializers.ones)(x) - x.sum(-1, keepdims=True)


class Lifted(nn.Module):
    is_stacked: bool

    @nn.compact
    def __call__(self, x):
        axes = (
            {"variable_axes": {"params": 0}}
            if self.is_stacked
            else {"variable_broadcast": "params"}
        )
        probe = nn.scan(Probe, **axes, split_rngs={"params": self.is_stacked}, in_axes=1)(1)
        return jnp.concatenate([probe(0.0, x)[1][:, 0] for _ in "ab"])


def test_noise_and_state_get_through_lifts_that_do_not_name_them():
    x, (first, second) = np.ones((1, 3, 4), "f"), keys(2)
    tile = ja.TileConfig(
        weight_noise=ja.WeightNoise(additive=1.0),
        forward=ja.IO(out_noise=1e-3),
        input_range=ja.InputRange(),
    )
    streams = {"noise": first, "weight_noise": second}
    model, variables = converted(nn.RNN(Probe(1)), tile, x)
    steps = jax.jit(model.apply)(variables, x, rngs=streams)[0]
    assert steps.std() > 1
    assert np.std(steps[1:] - steps[:1]) == pytest.approx(2**0.5 * 1e-3, rel=0.2)

    model, variables = converted(Lifted(True), tile, x)
    noise = jax.jit(model.apply)(variables, x, rngs=streams)
    assert noise.std() > 1
    assert_uncorrelated(*noise)
    assert jax.tree.structure(jax.eval_shape(model.init, KEY, x)) == jax.tree.structure(variables)

    model, variables = converted(Lifted(False), tile, x)
    with refused("name it in the split_rngs"):  # One key would repeat the noise at each step.
        model.apply(variables, x, rngs=streams)


def test_jitted_blocks_share_no_program_with_each_other_or_with_the_original():
    block = nn.jit(Doubled)
    digital = nn.Sequential([block(4), block(4)])
    plain = digital.init(KEY, X)
    exact = digital.apply(plain, X)
    for _ in "ab":
        model, variables = ja.linen.convert(
            digital, CLIPPING, plain, X, rules=[("layers_0", IDEAL)]
        )
    for state in (variables, model.init(KEY, X)):
        assert [layer.tile for layer in ja.models.layers(state).values()] == [IDEAL, CLIPPING]
        assert_close(abs(model.apply(state, X)).max(), 0.02)
    assert_close(digital.apply(plain, X), exact)


class Centred(nn.Dense):
    def param(self, name, *args):
        value = super().param(name, *args)
        return value - value.mean()


def test_a_kernel_that_is_worked_out_in_each_call_stays_digital_by_a_rule():
    digital = nn.Sequential([Centred(4), nn.WeightNorm(nn.Dense(4)), nn.Dense(4)])
    with pytest.warns(ja.DigitalLayerWarning) as caught, refused("worked out anew"):
        converted(digital, IDEAL, X)
    names = [str(w.message).split()[0] for w in caught]
    assert len(names) == 2
    model, variables = converted(digital, IDEAL, X, rules=dict.fromkeys(names))
    assert_close(model.apply(variables, X), digital.apply(digital.init(KEY, X), X))


def test_a_module_refuses_variables_of_another_conversion():
    model, variables = converted(nn.Dense(2), CLIPPING, X)
    with refused("being used digitally"):
        nn.Dense(2).apply(variables, X)
    with refused("has another tile than its variables"):
        model.apply(converted(nn.Dense(2), IDEAL, X)[1], X)
    outer = nn.Sequential([model])
    digital, plain = ja.linen.to_digital(*converted(outer, IDEAL, X))
    assert abs(digital.apply(plain, X)).max() > 0.1


def test_the_lanes_of_a_plain_vmap_have_their_own_noise():
    class Mapped(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jax.vmap(nn.Dense(500, kernel_init=nn.initializers.zeros))(x)

    model, variables = converted(Mapped(), ja.TileConfig(forward=ja.IO(out_noise=1)), X)
    assert_uncorrelated(*model.apply(variables, np.ones_like(X), rngs={"noise": KEY}))


def test_partitioned_kernels_keep_their_names():
    init = nn.with_partitioning(nn.initializers.ones, (None, "model"))
    model, variables = converted(nn.Dense(2, kernel_init=init), IDEAL, X)
    assert variables["params"]["kernel"].value.names == (None, "model")
    assert_close(model.apply(variables, X)[:, 0], X.sum(1))
    assert ja.linen.to_digital(model, variables)[1]["params"]["kernel"].names == (None, "model")

"""A weight product in a Flax model's own code is made on tiles, or else refused."""

import functools
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from support import KEY, assert_close, normal, refused

import jaxanalog as ja

pytestmark = pytest.mark.filterwarnings("ignore::jaxanalog.DigitalLayerWarning")
TILE, X = ja.TileConfig(forward=ja.IO(out_gain=2)), normal(0, 3, 4)
USES = {
    "kernel": ("dense", lambda m, x: x @ m.dense.kernel[...].T.astype(x.dtype)),
    "scanned": ("dense", lambda m, x: jax.lax.map(lambda row: row @ m.dense.kernel[...], x)),
    "attend": ("embed", lambda m, x: m.embed.attend(x)),
    "table": ("embed", lambda m, x: jnp.einsum("bd,vd->bv", x, m.embed.embedding[...])),
    "scaled": ("dense", lambda m, x: x @ (2 * m.dense.kernel[...])),
    "parameter": ("extra", lambda m, x: x @ (m.extra[...] @ m.extra[...])),
    "expert": ("experts", lambda m, x: x @ m.experts[...][x.argmax() % 2]),
}


class Model(nnx.Module):
    def __init__(self, use):
        rngs, self.use = nnx.Rngs(0), use
        self.first, self.dense = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.embed = nnx.Embed(4, 4, rngs=rngs)
        self.extra, self.experts = nnx.Param(jnp.eye(4)), nnx.Param(jnp.ones((2, 4, 4)))

    def __call__(self, x):
        return USES[self.use][1](self, self.first(x))

    def harmless(self, x):
        """A lookup, an addend, a penalty and a product of activations."""
        x = self.dense(self.embed(x.argmax(-1)) + self.extra[:3])
        queries = self.first(self.extra[...])
        return x @ queries + jnp.trace(self.dense.kernel[...] @ self.dense.kernel[...].T)


@pytest.mark.parametrize("use", ["kernel", "scanned", "attend", "table"])
def test_nnx_makes_a_kernels_or_an_embeddings_product_on_its_tiles(use):
    digital = Model(use)
    model = ja.nnx.convert(digital, TILE)
    assert_close(model(X), 4 * digital(X))
    assert_close(nnx.jit(type(model).__call__)(model, X), 4 * digital(X))
    assert_close(ja.nnx.convert(digital, TILE, rules=[(USES[use][0], None)])(X), 2 * digital(X))
    assert ja.summary(model, X).analog_operation_share == 1
    ideal = ja.nnx.convert(digital, ja.TileConfig())
    traces = ja.nnx.grad(lambda m: jnp.sin(m(X)).sum())(ideal)
    expected = nnx.grad(lambda m: jnp.sin(m(X)).sum())(digital)
    name = "dense/kernel" if USES[use][0] == "dense" else "embed/embedding"
    assert_close(ja.traces.get(traces, name).dense(), ja.traces.get(expected, name))


def test_such_a_product_has_noise_state_and_a_programming():
    class Dropping(nnx.Module):
        def __init__(self):
            self.dense = nnx.Linear(4, 400, rngs=nnx.Rngs(0))
            self.calls = nnx.Variable(jnp.int32(0))

        def __call__(self, x, rngs):
            self.calls[...] += 1
            return x @ self.dense.kernel[...], rngs.other(), "done"

    digital, rngs = Dropping(), nnx.Rngs(1)
    model = ja.nnx.convert(digital, ja.TileConfig(forward=ja.IO(out_noise=0.1)), rngs=rngs)
    (first, key, text), (second, other, _) = model(X, rngs), model(X, rngs)
    assert (model.calls[...], text, key != other) == (2, "done", True)
    assert (first - second).std() == pytest.approx(0.1 * 2**0.5, rel=0.06)
    model = ja.nnx.convert(digital, ja.TileConfig())
    chip = ja.inference.drift(model, seconds=1e6, key=KEY, memory=ja.presets.pcm_memory)
    assert_close(chip(X, rngs)[0], X @ ja.models.get_weights(chip, programmed=True)["dense"][0])


def test_a_tied_head_that_no_guess_reaches_needs_an_example():
    class Masked(Model):
        def __call__(self, x, mask, scale):
            return super().__call__(x * mask * scale)

    digital = Masked("attend")
    with refused("the product with embed.*example inputs"):
        ja.nnx.convert(digital, TILE)(X, X, 1)
    assert_close(ja.nnx.convert(digital, TILE, X, X, 1)(X, X, 1), 4 * digital(X, X, 1), 1e-4)


@pytest.mark.parametrize("use", ["scaled", "parameter", "expert"])
def test_nnx_refuses_any_other_at_the_first_call(use):
    digital, selector = Model(use), USES[use][0]
    model = ja.nnx.convert(digital, TILE)
    for call in (
        model,
        lambda x: nnx.jit(Model.harmless)(model, x) + nnx.jit(type(model).__call__)(model, x),
    ):
        with refused(rf"the product with {selector}.* would stay digital.*\('{selector}', None\)"):
            call(X)
    assert_close(ja.nnx.convert(digital, TILE, rules=[(selector, None)])(X), 2 * digital(X))


def test_other_uses_of_a_weight_pass_and_the_model_is_still_its_own():
    digital = Model("attend")
    model = ja.nnx.convert(digital, ja.TileConfig())
    assert_close(model.harmless(X), digital.harmless(X))
    assert isinstance(model, Model)
    assert_close(pickle.loads(pickle.dumps(model)).harmless(X), digital.harmless(X))
    assert nnx.graphdef(ja.nnx.to_digital(model)) == nnx.graphdef(digital)
    assert_close(ja.nnx.convert(model, TILE)(X), 4 * digital(X))


def test_each_shape_is_checked_and_a_call_that_cannot_be_traced_says_so():
    class Branching(nnx.Module):
        def __init__(self, use):
            self.inner = Model(use)

        def __call__(self, x):
            return self.inner(x) if len(x) > 1 else x

        def guarded(self, x, method):
            assert jnp.isfinite(x).all()
            return getattr(self.inner, method)(x)

    model = ja.nnx.convert(Branching("scaled"), TILE)
    model(X[:1])
    for call in (model, lambda x: model.guarded(x, "__call__")):
        with refused("the product with inner/dense|the product with dense"):
            call(X)
    with pytest.warns(ja.DigitalLayerWarning, match="guarded cannot be traced"):
        model.guarded(X, "harmless")


class Tied(nn.Module):
    use: str

    @nn.compact
    def __call__(self, x):
        embed, dense = nn.Embed(4, 4, name="embed"), nn.Dense(4, name="dense")
        x = dense(nn.Dense(4)(x) + embed(x.argmax(-1)))
        kernel = dense.variables["params"]["kernel"]
        if self.use == "own":
            return x @ self.param("kernel", nn.initializers.normal(1), (4, 3))
        uses = {"dense": lambda: x @ kernel.T, "embed": lambda: embed.attend(x)}
        return (uses | {"scaled": lambda: x @ (2 * kernel)})[self.use]()


@pytest.mark.parametrize("use", ["embed", "dense", "own"])
def test_linen_makes_such_products_on_tiles(use, tmp_path):
    module, digital = Tied(use), Tied(use).init(KEY, X)
    layer = "kernel" if use == "own" else use
    analog, variables = ja.linen.convert(module, None, digital, X, rules=[(layer, TILE)])
    gain = analog.apply(variables, X) - module.apply(digital, X)
    assert_close(gain, (3 if use == "dense" else 1) * module.apply(digital, X))
    assert jax.tree.structure(analog.init(KEY, X)) == jax.tree.structure(variables)
    assert jax.tree.structure(analog.apply(variables, X, mutable=True)[1]) == jax.tree.structure(
        variables
    )
    with refused("only its own apply"):
        analog.bind(variables)(X)

    analog, variables = ja.linen.convert(module, ja.presets.inference_tile, digital, X)
    call = functools.partial(analog.apply, rngs={"noise": KEY})
    variables = ja.inference.calibrate(variables, X, apply=analog.apply)
    chip = ja.inference.program(variables, ja.presets.pcm_memory, key=KEY)
    assert ja.summary(analog, chip, X, costs=ja.costs.isaac).analog_operation_share == 1
    ja.checkpoint.save(tmp_path, chip)
    assert_close(
        call(ja.checkpoint.load(tmp_path, variables, hardware="saved").model, X), call(chip, X), 0
    )
    plain, plain_variables = ja.linen.to_digital(analog, chip)
    assert_close(plain.apply(plain_variables, X), module.apply(digital, X))
    with refused("no RNG stream 'noise'"):
        analog.apply(chip, X)


def test_linen_refuses_any_other_as_it_converts():
    module, variables = Tied("scaled"), Tied("scaled").init(KEY, X)
    with refused(r"the product with dense/.* would stay digital.*\('dense', None\)"):
        ja.linen.convert(module, TILE, variables, X)
    analog, converted = ja.linen.convert(
        module, ja.TileConfig(), variables, X, rules=[("dense", None)]
    )
    assert_close(analog.apply(converted, X), module.apply(variables, X))

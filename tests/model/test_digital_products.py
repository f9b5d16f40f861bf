"""A converted model refuses a weight product that is on no tile, until a rule keeps it digital."""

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


@pytest.mark.parametrize("use", USES)
def test_nnx_refuses_at_the_first_call(use):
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
    with refused("the product with embedding would stay digital"):
        model.embed.attend(X)
    assert isinstance(model, Model)
    assert_close(pickle.loads(pickle.dumps(model)).harmless(X), digital.harmless(X))
    assert nnx.graphdef(ja.nnx.to_digital(model)) == nnx.graphdef(digital)
    assert_close(ja.nnx.convert(model, TILE, rules=[("embed", TILE)])(X), 4 * digital(X))


def test_each_shape_is_checked_and_a_call_that_cannot_be_traced_says_so():
    class Branching(nnx.Module):
        def __init__(self, use):
            self.inner = Model(use)

        def __call__(self, x):
            return self.inner(x) if len(x) > 1 else x

        def guarded(self, x, method):
            assert jnp.isfinite(x).all()
            return getattr(self.inner, method)(x)

    model = ja.nnx.convert(Branching("kernel"), TILE)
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
        if self.use == "dense":
            return x @ dense.variables["params"]["kernel"][...]
        return embed.attend(x) if self.use == "embed" else x


@pytest.mark.parametrize("selector", ["embed", "dense"])
def test_linen_refuses_as_it_converts(selector):
    module, variables = Tied(selector), Tied(selector).init(KEY, X)
    with refused(rf"the product with {selector}/.* would stay digital.*\('{selector}', None\)"):
        ja.linen.convert(module, TILE, variables, X)
    for one, rules in ((module, [(selector, None)]), (Tied("none"), [])):
        analog, converted = ja.linen.convert(one, ja.TileConfig(), variables, X, rules=rules)
        assert_close(analog.apply(converted, X), one.apply(variables, X))

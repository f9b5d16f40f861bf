"""On an ideal tile each layer equals its Flax twin, in its outputs and in all its gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KEY, assert_close, normal

import jaxanalog as ja

SPLIT = ja.IO(adc_bound=1e6)  # Out of reach, but it sends the read through the split tiles.
tiles = st.just(ja.TileConfig()) | st.builds(
    ja.TileConfig,
    forward=st.just(SPLIT),
    backward=st.just(SPLIT),
    max_inputs=st.none() | st.integers(1, 7),
    max_outputs=st.none() | st.integers(1, 3),
    analog_bias=st.booleans(),
)
batches = st.lists(st.integers(1, 3), max_size=2)
PADDINGS = ["SAME", "VALID", "SAME_LOWER", "CIRCULAR", "REFLECT", "CAUSAL", "number", "pairs"]


@st.composite
def convolutions(draw, padding):
    rank = 1 if padding == "CAUSAL" else draw(st.integers(1, 3))

    def per_axis(values):
        return draw(st.lists(values, min_size=rank, max_size=rank).map(tuple))

    def one_or_each(most):
        values = st.integers(1, most)
        return per_axis(values) if draw(st.booleans()) else draw(st.none() | values)

    groups = draw(st.integers(1, 3))
    n_in, n_out = (groups * draw(st.integers(1, 3)) for _ in range(2))
    options = {
        "kernel_size": per_axis(st.integers(1, 3)),
        "strides": one_or_each(3),
        "kernel_dilation": one_or_each(2),
        "feature_group_count": groups,
        "use_bias": draw(st.booleans()),
        "padding": padding,
    }
    if padding == "number":
        options["padding"] = draw(st.integers(0, 2))
    if padding == "pairs":
        options["padding"] = per_axis(st.tuples(st.integers(-1, 2), st.integers(0, 2)) | st.just(1))
    if padding in ("number", "pairs"):  # Flax refuses input dilation with named paddings.
        options["input_dilation"] = one_or_each(2)
    if draw(st.booleans()):
        options["mask"] = normal(3, *options["kernel_size"], n_in // groups, n_out).clip(0)
    return (*draw(batches), *per_axis(st.integers(6, 7)), n_in), n_out, options


def compare(analog, digital, x):
    """Each is `(apply, params)`. The trace's dense gradient must agree too."""

    def results(apply, params, traced):
        def loss(params, x):
            y = apply(params, x)
            return jnp.sin(y).sum(), y

        grads, y = jax.grad(loss, (0, 1), has_aux=True)(params, x)
        if traced:
            again = ja.traces.dense(ja.grad(loss, (0, 1), has_aux=True)(params, x)[0])
        return jax.tree.leaves((params, y, grads, again if traced else grads))

    actual, expected = jax.jit(lambda: (results(*analog, True), results(*digital, False)))()
    assert [a.dtype for a in actual] == [a.dtype for a in expected]
    assert_close(actual, expected, 2e-4)


def both(adapter, kind, shape, n_out, tile, options):
    x = normal(0, *shape)
    options = {"kernel_init": constant(1), "bias_init": constant(2)} | options
    if adapter == "nnx":
        classes = {
            "dense": (ja.nnx.AnalogLinear, nnx.Linear),
            "conv": (ja.nnx.AnalogConv, nnx.Conv),
        }
        pairs = zip(classes[kind], ({"tile": tile}, {}), strict=True)
        layers = [cls(shape[-1], n_out, **options, **own, rngs=nnx.Rngs(0)) for cls, own in pairs]
        splits = [nnx.split(layer, nnx.Param, ...) for layer in layers]
        return *[(lambda p, x, g=g, r=r: nnx.merge(g, p, r)(x), p) for g, p, r in splits], x
    classes = {"dense": (ja.linen.AnalogDense, nn.Dense), "conv": (ja.linen.AnalogConv, nn.Conv)}
    layers = [classes[kind][0](n_out, **options, tile=tile), classes[kind][1](n_out, **options)]
    return *[(layer.apply, jax.jit(layer.init)(KEY, x)) for layer in layers], x


def constant(seed):
    return lambda key, shape, dtype: jnp.asarray(0.3 * normal(seed, *shape), dtype)


@pytest.mark.parametrize("adapter", ["nnx", "linen"])
@settings(max_examples=12)
@given(
    batch=batches, n_in=st.integers(1, 9), n_out=st.integers(1, 6), tile=tiles, bias=st.booleans()
)
def test_dense(adapter, batch, n_in, n_out, tile, bias):
    compare(*both(adapter, "dense", (*batch, n_in), n_out, tile, {"use_bias": bias}))


@pytest.mark.parametrize("padding", PADDINGS)
@settings(max_examples=6)
@given(adapter=st.sampled_from(["nnx", "linen"]), tile=tiles, data=st.data())
def test_conv(padding, adapter, tile, data):
    shape, n_out, options = data.draw(convolutions(padding))
    compare(*both(adapter, "conv", shape, n_out, tile, options))


@pytest.mark.parametrize("adapter", ["nnx", "linen"])
@pytest.mark.parametrize(("kind", "options"), [("dense", {}), ("conv", {"kernel_size": 3})])
@pytest.mark.parametrize(
    ("inputs", "types"),
    [
        (jnp.float32, {"dtype": jnp.bfloat16}),
        (jnp.bfloat16, {}),
        (jnp.float16, {"param_dtype": jnp.float16, "precision": "default"}),
        (jnp.int32, {}),
    ],
)
def test_types(adapter, kind, options, inputs, types):
    *layers, x = both(adapter, kind, (2, 5, 4), 3, ja.TileConfig(), options | types)
    actual, expected = (apply(params, jnp.asarray(x, inputs)) for apply, params in layers)
    assert actual.dtype == expected.dtype
    assert_close(np.float32(actual), np.float32(expected), 4 * float(jnp.finfo(actual.dtype).eps))

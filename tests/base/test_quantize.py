import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import KEY, assert_close, refused

import jaxanalog as ja

X = jnp.linspace(-5, 5, 1001) + 0.001


@pytest.mark.parametrize(
    "resolution",
    [
        {"step": 0.5},
        {"step": 0.5, "bound": np.inf},
        {"steps": 6, "bound": 1.5},
        {"bits": 3, "bound": 1.5},
        {"fraction": 0.25, "bound": 1},
    ],
)
def test_each_way_gives_the_step_and_none_clips(resolution):
    assert_close(ja.quantize(X, **resolution), np.round(X * 2) / 2)


@given(st.integers(2, 10), st.floats(0.01, 100))
def test_bits_give_one_level_fewer_than_codes(bits, bound):
    x = np.linspace(-bound, bound, 4001, dtype=np.float32)
    assert len(np.unique(ja.quantize(x, bits=bits, bound=bound))) == 2**bits - 1


@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic", "key": KEY}])
def test_the_gradient_is_the_identity(options):
    gradient = jax.grad(lambda x: (ja.quantize(x, bits=4, bound=1, **options) * X).sum())(X)
    np.testing.assert_array_equal(gradient, X)


def test_stochastic_rounding_is_unbiased_and_keeps_the_levels():
    x = jnp.tile(jnp.array([0.3, -1.9, 2.0]), (40_000, 1))
    y = np.asarray(ja.quantize(x, step=1, rounding="stochastic", key=KEY))
    assert [set(column) for column in y.T] == [{0, 1}, {-2, -1}, {2}]
    np.testing.assert_allclose(y.mean(0), x[0], atol=5 * 0.5 / 200)


def test_types_and_traced_steps():
    assert ja.quantize(X.astype(jnp.bfloat16), step=0.5).dtype == jnp.bfloat16
    assert ja.quantize(2, step=1.5) == 1.5
    np.testing.assert_array_equal(ja.quantize(X, bound=np.inf), X)
    traced = jax.jit(lambda bound: ja.quantize(0.4, steps=4, bound=bound))
    assert traced(1.0) == 0.5
    assert np.isnan([traced(-1.0), traced(0.0), traced(np.inf)]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 4}, "no bound to refer to"),
        ({"steps": 4, "bound": np.inf}, "no bound to refer to"),
        ({"fraction": 0.1, "bound": None}, "no bound to refer to"),
        ({"bits": 0, "bound": 1}, "bits is 0"),
        ({"bits": 1, "bound": 1}, "bits is 1"),
        ({"step": 0}, "step is 0"),
        ({"fraction": 2, "bound": 1}, "fraction is 2"),
        ({"steps": 4, "bound": -1}, "bound is -1"),
        ({"step": 1, "bits": 4}, "give one of them"),
        ({"step": 1, "rounding": "stochastic"}, "key is None"),
        ({"step": 1, "key": KEY}, "pass rounding='stochastic'"),
    ],
)
def test_bad_arguments(options, message):
    with refused(message):
        ja.quantize(X, **options)

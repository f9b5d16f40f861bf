"""Reads against a plain NumPy model of each tile, and against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, assert_close, assert_uncorrelated, keys, normal

import jaxanalog as ja


def read(io, w, x, key=KEY, **sizes):
    return np.asarray(
        ja.tile.forward(key, ja.tile.init(None, w, ja.TileConfig(forward=io, **sizes)), x)
    )


def one_tile(x, w, rereads):
    """Abs-max scaling, a 6-bit DAC, and an 8-bit ADC of bound 2, one row at a time."""
    for halvings in range(rereads + 1):
        scale = np.abs(x).max() * 2**halvings
        levels = np.round(np.round(x / scale * 31) / 31 @ w * 127 / 2)
        if np.abs(levels).max() <= 127:
            break
    return np.clip(levels, -127, 127) * 2 / 127 * scale


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("rereads", [0, 1, 3])
def test_each_tile_scales_converts_and_rereads_alone(direction, rereads):
    io = ja.IO(dac_bits=6, adc_bits=8, adc_bound=2, input_scaling="abs_max")
    if rereads:
        io = io.replace(bound_management="iterative", max_rereads=rereads)
    w = normal(0, 23, 10) * np.geomspace(0.1, 3, 10, dtype="f")
    state = ja.tile.init(None, w, ja.TileConfig(**{direction: io}, max_inputs=8, max_outputs=4))
    cuts = [np.split(np.arange(23), [8, 16]), np.split(np.arange(10), [4, 7])]
    matrix, (sources, targets) = (w, cuts) if direction == "forward" else (w.T, cuts[::-1])
    x = normal(1, 100, len(matrix))
    expected = [
        np.concatenate(
            [sum(one_tile(row[s], matrix[np.ix_(s, t)], rereads) for s in sources) for t in targets]
        )
        for row in x
    ]
    assert_close(getattr(ja.tile, direction)(None, state, x), np.array(expected), 1e-4)


def test_converters_round_then_clip():
    x = np.array([[-3, -0.7, 0.2, 0.3, 1.2]], "f")
    for name in ("dac", "adc"):
        io = ja.IO(**{f"{name}_steps": 4, f"{name}_bound": 1})
        np.testing.assert_array_equal(read(io, np.eye(5), x), [[-1, -0.5, 0, 0.5, 1]])
        io = ja.IO(**{f"{name}_bound": 1})
        np.testing.assert_array_equal(read(io, np.eye(5), x), x.clip(-1, 1))


def test_stochastic_converters_are_unbiased_and_differ_between_tiles():
    for name in ("dac", "adc"):
        io = ja.IO(**{f"{name}_steps": 2, f"{name}_bound": 1, f"{name}_rounding": "stochastic"})
        y = read(io, np.ones((1, 2)), np.full((20_000, 1), 0.3), max_outputs=1)
        assert set(y.ravel()) == {0, 1}
        assert y.mean() == pytest.approx(0.3, abs=5 * np.sqrt(0.21 / y.size))
        assert_uncorrelated(*y.T)


def test_noise_has_its_closed_form_variance():
    w, x = normal(0, 12, 3), np.tile(normal(1, 12), (40_000, 1))
    io = ja.IO(in_noise=0.05, out_noise=0.2, input_scaling="abs_max", dac_bound=2)
    y = read(io, w, x, max_inputs=4)
    scales = np.abs(x[0]).reshape(3, 4).max(1) / 2
    variance = scales**2 @ (0.2**2 + 0.05**2 * (w**2).reshape(3, 4, 3).sum(1))
    np.testing.assert_allclose(y.var(0), variance, rtol=5 * np.sqrt(2 / len(x)))
    assert (np.abs(y.mean(0) - x[0] @ w) < 5 * np.sqrt(variance / len(x))).all()


def test_input_noise_is_shared_only_within_a_tile():
    y = read(ja.IO(in_noise=1), np.ones((1, 4)), np.zeros((5000, 1)), max_outputs=2)
    np.testing.assert_array_equal(y[:, 0], y[:, 1])
    assert_uncorrelated(y[:, 0], y[:, 2])


def test_only_reads_that_clip_are_repeated_and_with_new_noise():
    io = ja.IO(adc_bound=3, out_noise=0.05)
    w, x = np.array([[1, 0, 0.1, 0]]), np.tile([[1.0], [-5.0]], (2000, 1))
    once = read(io, w, x, max_outputs=2)
    managed = read(io.replace(bound_management="iterative"), w, x, max_outputs=2)
    assert_close(managed[::2], once[::2], 1e-6)
    assert_close(managed[:, 2:], once[:, 2:], 1e-6)
    assert (once[1::2, 0] == -3).all()
    assert managed[1::2, 0].mean() == pytest.approx(-5, abs=0.02)
    assert managed[1::2, 1].std() == pytest.approx(0.1, rel=0.08)
    assert len(set(managed[1::2, 1])) > 1990
    assert_uncorrelated(managed[1::2, 1], once[1::2, 1], once[::2, 1])


@pytest.mark.parametrize(("dac_bits", "rereads"), [(None, 10), (7, 4), (4, 1), (3, 0)])
def test_rereads_stop_before_the_dac_runs_out_of_steps(dac_bits, rereads):
    io = ja.IO(dac_bits=dac_bits, dac_bound=1, adc_bound=1, bound_management="iterative")
    assert read(io, np.full((1, 1), 1e9), np.ones((1, 1))) == 2**rereads


def test_the_top_level_does_not_count_as_clipped():
    io = ja.IO(dac_bits=7, dac_bound=1, adc_bits=9, adc_bound=20, bound_management="iterative")
    assert read(io, np.full((1, 1), 20.01), np.ones((1, 1))) == pytest.approx(20, abs=1e-5)


def test_noise_is_independent_between_keys_passes_and_scan_steps():
    io = ja.IO(out_noise=1)
    state = ja.tile.init(None, np.zeros((64, 64)), ja.TileConfig(forward=io, backward=io))
    x = jnp.zeros((64, 64))
    y, pullback = jax.vjp(lambda x: ja.tile.mvm(KEY, state, x), x)
    steps = jax.lax.map(lambda key: ja.tile.forward(key, state, x), keys(3))
    neighbours = [ja.tile.forward(jax.random.key(seed), state, x) for seed in (1, 2)]
    assert_uncorrelated(y, pullback(x)[0], *steps, *neighbours, jax.random.normal(KEY, x.shape))


def test_zero_rows_read_zero_and_bad_rows_spoil_only_themselves():
    state = ja.tile.init(None, normal(0, 300, 300), ja.presets.training_tile)
    x = normal(1, 4, 300)
    x[0], x[1, 3], x[2, 3] = 0, np.nan, np.inf
    for direction in (ja.tile.forward, ja.tile.backward):
        y = direction(KEY, state, x)
        assert (y[0] == 0).all()
        assert np.isnan(y[1:3]).all()
        assert np.isfinite(y[3]).all()

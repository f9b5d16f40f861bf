"""The random numbers and array operations beneath everything else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats
from support import KEY, assert_uncorrelated, normal

from jaxanalog._src.base import arrays, prng
from jaxanalog._src.base.layout import Split

SEED = prng.seeds(KEY)


def test_the_generator_is_jaxs_threefry():
    counts = jax.random.bits(KEY, (2, 100), jnp.uint32)
    ours = jnp.stack(prng.threefry(SEED, *counts))
    np.testing.assert_array_equal(ours, threefry_2x32(SEED, counts))
    np.testing.assert_array_equal(prng.seeds(KEY, 3), jax.random.bits(KEY, (3, 2), "uint32"))


def test_13_rounds_give_random123s_known_answers():
    for word, answer in [(0, (0x9D1C5EC6, 0x8BD50731)), (2**32 - 1, (0xFD36D048, 0x2D17272C))]:
        words = np.full(2, word, "uint32")
        assert prng.threefry(words, *words, prng.QUICK) == tuple(map(np.uint32, answer))


def test_noise_is_the_normal_quantile_out_to_6_sigma():
    tail = np.unique(np.uint32([*range(1000), *np.geomspace(1000, 2**31 - 1, 100_000)]))
    expected = stats.norm.isf((tail + 0.5) / 2**32)
    assert expected.max() > 6.3
    for sign, bit in [(-1, 0), (1, 1)]:
        np.testing.assert_allclose(prng.as_normal(2 * tail + bit), sign * expected, 0, 3e-5)


def test_draws_have_their_distributions():
    index = prng.counters((1000, 1000))
    pair = prng.noise(SEED, index, 1), prng.noise(SEED, index, 2)
    assert_uncorrelated(*pair, *(z**2 for z in pair))
    for z in map(np.ravel, (prng.normal(SEED, index, 0), *pair)):
        assert stats.kstest(z, "norm").pvalue > 1e-4
        assert z.var() == pytest.approx(1, abs=5 * np.sqrt(2 / z.size))
        assert np.sum(np.abs(z) > 4) == pytest.approx(63, abs=5 * np.sqrt(63))
    for u in (*prng.uniform_pair(SEED, index, 0), *prng.uniform_pair(SEED, index, 0, prng.QUICK)):
        assert stats.kstest(np.ravel(u), "uniform").pvalue > 1e-4


@pytest.mark.parametrize("rounds", [prng.QUICK, 20])
def test_neighbouring_streams_are_uncorrelated(rounds):
    index = prng.counters((100_000,))
    seeds = [SEED, prng.stream(SEED, 1), prng.stream(SEED, 0, 1)]
    pairs = [prng.uniform_pair(seed, index, count, rounds) for seed in seeds for count in (0, 1)]
    assert_uncorrelated(*(draw for pair in pairs for draw in pair))


@pytest.mark.parametrize(("length", "size"), [(5, 8), (1000, 64), (20_000, 128), (90_000, 64)])
def test_set_bits_are_visited_in_order(length, size):
    flags = np.random.default_rng(0).random(length) < 0.02
    flags[[0, -1]] = True
    bits = arrays.SetBits.of(arrays.pack_flags(jnp.asarray(flags)))
    take = jax.jit(bits.take, static_argnums=1)
    position, exists = np.concatenate(
        [take(start, size) for start in range(0, flags.sum() + size, size)], axis=1
    )
    np.testing.assert_array_equal(position[exists == 1], np.flatnonzero(flags))
    assert (position[exists == 0] >= length).all()


def test_abs_max_keeps_nan():
    x = normal(0, 300, 256)
    x[0, 5], x[1, 7] = np.nan, -np.inf
    np.testing.assert_array_equal(jax.jit(arrays.abs_max, static_argnums=1)(x, 1), abs(x).max(1))


@pytest.mark.parametrize(
    ("lines", "limit", "sizes"),
    [(784, 512, (392, 392)), (512, 512, (512,)), (10, 4, (4, 3, 3)), (3, None, (3,))],
)
def test_lines_split_evenly(lines, limit, sizes):
    split, x = Split.even(lines, limit), jnp.arange(1, lines + 1)
    assert split.sizes == sizes
    assert tuple((split.apply(x, 0) > 0).sum(1)) == sizes
    np.testing.assert_array_equal(split.undo(split.apply(x, 0), 0), x)

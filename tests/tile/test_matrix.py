"""Linear algebra on tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, assert_close, assert_uncorrelated, keys, normal, refused

import jaxanalog as ja

NOISY = ja.TileConfig(forward=ja.IO(out_noise=0.01))


def drawn(is_complex, *shape):
    return normal(sum(shape), *shape) + (1j * normal(0, *shape) if is_complex else 0)


@pytest.mark.parametrize("kinds", [(False, False), (False, True), (True, False), (True, True)])
def test_ideal_products_equal_numpys(kinds):
    a = drawn(kinds[0], 3, 5)
    matrix = ja.AnalogMatrix(a, ja.TileConfig(max_inputs=4))
    assert (matrix.shape, matrix.dtype) == (a.shape, a.dtype)
    assert_close(matrix.values, a)
    for shape in [(5,), (2, 5, 4)]:
        x, y = drawn(kinds[1], *shape), drawn(kinds[1], *shape[:-1], 3)
        assert_close(jax.jit(lambda m, x, y: (m @ x, y @ m))(matrix, x, y), (a @ x, y @ a))
    assert_close(y @ matrix, y @ a)


def test_keys_are_explicit_and_both_sides_are_noisy():
    matrix, x = ja.AnalogMatrix(np.zeros((40, 40)), NOISY), np.ones((40, 40))
    first, second = (matrix.with_key(key) for key in keys(2))
    np.testing.assert_array_equal(first @ x, first @ x)
    assert_uncorrelated(first @ x, second @ x, x @ first)
    assert np.std(x @ first) == pytest.approx(0.01, rel=0.1)
    with refused("use A.with_key"):
        matrix @ x


def test_both_sides_read_one_programming_and_derivatives_are_exact():
    a = drawn(False, 3, 4)
    chip = ja.AnalogMatrix(a).drift(seconds=1e6, key=KEY, memory=ja.presets.pcm_memory)
    assert_close(chip @ np.eye(4), np.eye(3) @ chip)
    assert 0.01 < np.abs(chip @ np.eye(4) - a).max() < 1
    assert_close(jax.jacfwd(lambda x: chip @ x)(jnp.ones(4)), a)


def test_a_fourier_transforms_error_is_the_noise():
    dft, x = np.fft.fft(np.eye(32)), normal(0, 32, 100)

    def error(matrix, key, x):
        return jnp.mean(jnp.abs(matrix.with_key(key) @ x - jnp.fft.fft(x, axis=0)) ** 2) ** 0.5

    over = {"forward.out_noise": [0, 0.01, 0.1]}
    table = ja.sweep(
        error, ja.AnalogMatrix(dft, NOISY), key=KEY, over=over, data=[x], progress=False
    )
    np.testing.assert_allclose(table["mean"], 2**0.5 * np.array([0, 0.01, 0.1]), 0.02, 1e-5)


def test_an_iterative_solve_settles_where_its_noise_says():
    a = np.eye(24) * 1.5 + (np.eye(24, k=1) + np.eye(24, k=-1)) / 2
    b = normal(0, 24, 50)

    def error(matrix, key):
        def step(x, key):
            return x + 0.5 * (b - matrix.with_key(key) @ x), None

        x, _ = jax.lax.scan(step, 0 * b, jax.random.split(key, 60))
        return jnp.mean((x - np.linalg.solve(a, b)) ** 2) ** 0.5

    over = {"forward.out_noise": [0, 0.01, 0.1]}
    table = ja.sweep(error, ja.AnalogMatrix(a, NOISY), key=KEY, over=over, progress=False)
    gain = np.mean(0.25 / (1 - (1 - 0.5 * np.linalg.eigvalsh(a)) ** 2)) ** 0.5
    np.testing.assert_allclose(table["mean"], gain * np.array([0, 0.01, 0.1]), 0.03, 1e-5)


def test_it_is_calibrated_on_columns():
    matrix = ja.AnalogMatrix(np.ones((2, 3)), ja.TileConfig(input_range=ja.InputRange(initial=1)))
    x = np.full((3, 5), 4.0)
    assert_close(
        (matrix @ x, ja.inference.calibrate(matrix, x, inputs="max") @ x), (x[1:] - 1, 3 * x[1:])
    )


def test_bad_operands():
    ranged = ja.TileConfig(forward=ja.IO(adc_bound=9), adc_range="tile")
    with refused("adc_range sets the ADCs of one direction alone"):
        np.ones(2) @ ja.AnalogMatrix(np.eye(2), ranged)
    for values, match in [
        ([1, 2], "values has shape"),
        ([[np.nan]], "finite"),
        ("text", "values is"),
    ]:
        with refused(match):
            ja.AnalogMatrix(values)
    with refused(r"x has shape \(2,\); with a \(2, 3\) matrix"):
        ja.AnalogMatrix(np.ones((2, 3))) @ np.ones(2)

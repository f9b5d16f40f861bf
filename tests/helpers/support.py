"""Helpers that several test files share."""

import contextlib

import chex
import jax
import numpy as np
import pytest

from jaxanalog._src.base.jax.jaxprs import ELEMENTWISE

KEY = jax.random.key(0)


def keys(n, seed=1):
    return jax.random.split(jax.random.key(seed), n)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = jax.tree.map(np.asarray, (actual, expected))
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_uncorrelated(*samples):
    """Every pair's correlation is within five standard errors of zero."""
    rows = np.stack([np.ravel(sample) for sample in samples])
    assert (rows.std(axis=1) > 0).all()
    off_diagonal = np.corrcoef(rows) - np.eye(len(rows))
    assert np.abs(off_diagonal).max() < 5 / np.sqrt(rows.shape[1])


@contextlib.contextmanager
def refused(match):
    """The block raises a one-line ValueError or TypeError."""
    with pytest.raises((ValueError, TypeError), match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


def running_sums(seed):
    """Sequences `[4, 32, 1]` and their scaled sums, which only a network with memory can give."""
    xs = normal(seed, 4, 32, 1)
    return xs, xs.sum(0) / 8


@contextlib.contextmanager
def full_disk(size):
    """Within the block, the system refuses to let a file grow past so many bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def in_kernel(walk):
    """Return the engine's `_walk`, made to use the kernel for each device that it can hold."""

    def through_kernel(pulses, most, is_fast, platform, state, target, source):
        if target.operations() <= ELEMENTWISE:
            pulses = pulses.replace(engine="kernel")
        return walk(pulses, most, is_fast, platform, state, target, source)

    return through_kernel

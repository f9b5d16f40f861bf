"""Pooling the statistics that batch normalisation finds in several batches."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxanalog._src.base.arrays import PyTree

K = TypeVar("K", bound=Hashable)
Statistics = dict[K, tuple[ArrayLike, ArrayLike]]
"""Each normalisation layer's mean and variance, by its path."""


def pooled(batches: list[tuple[PyTree, ...]], found: Iterable[Statistics[K]]) -> Statistics[K]:
    """Return the mean and the variance over all the batches, each weighted by its length."""
    weights = [(*np.shape(jax.tree.leaves(batch)[0]), 1)[0] for batch in batches]
    each = jax.device_get(list(found))
    result: Statistics[K] = {}
    for path in each[0]:
        means, variances = np.array([one[path] for one in each], np.float64).swapaxes(0, 1)
        mean = np.average(means, 0, weights)
        variance = np.average(variances + (means - mean) ** 2, 0, weights)
        result[path] = mean, variance
        if not np.isfinite([mean, variance]).all():
            raise ValueError("batches gave statistics that are not finite; remove NaN and infinity")
    return result

"""Pooling the statistics that batch normalisation finds in several batches."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

Statistics = dict[Any, tuple[Any, Any]]
"""Each normalisation's mean and variance."""


def pooled(batches: list[tuple], found: Iterable[Statistics]) -> Statistics:
    """Return the mean and the variance over all the batches, each weighted by its length."""
    weights = [(*np.shape(jax.tree.leaves(batch)[0]), 1)[0] for batch in batches]
    each, result = jax.device_get(list(found)), {}
    for path in each[0]:
        means, variances = np.array([one[path] for one in each], np.float64).swapaxes(0, 1)
        mean = np.average(means, 0, weights)
        result[path] = mean, np.average(variances + (means - mean) ** 2, 0, weights)
        if not np.isfinite(result[path]).all():
            raise ValueError("batches gave statistics that are not finite; remove NaN and infinity")
    return result

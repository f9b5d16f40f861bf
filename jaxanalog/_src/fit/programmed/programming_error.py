"""A memory's programming error against the target."""

import numpy as np

from jaxanalog._src.fit.intervals import Estimate, mean_of, student
from jaxanalog._src.fit.programmed import level_bins
from jaxanalog._src.fit.programmed.level_bins import LEAST_DEVICES, Tables

_MOST_GAIN = 10
"""The factor by which programmed conductances may differ from their targets, on average."""


def tables(
    targets: np.ndarray, errors: np.ndarray, read_noise: np.ndarray
) -> tuple[np.ndarray, Tables]:
    """Return some rising targets, and the errors' mean and spread at each.

    The nodes reach the lowest and the highest target, since a table is constant beyond its ends.
    """
    if len(targets) < LEAST_DEVICES and len(set(targets)) > 1:
        raise ValueError(
            f"targets has {len(targets)} programmed devices; give at least {LEAST_DEVICES}"
        )
    _check_following(targets, targets + errors)
    rows = []
    groups = level_bins.groups(targets)
    for own in groups:
        levels, values = targets[own], errors[own]
        noise = level_bins.spread(levels, values, np.mean(read_noise[own] ** 2), "µS")
        rows.append((levels.mean(), mean_of(values, "µS"), noise))
        for end in {targets.min(), targets.max()} & {levels.min(), levels.max()}:
            if abs(end - levels.mean()) > 0.01 * targets.max():
                rows.append((end, _on_line(levels, values, end), noise))
    nodes, offsets, noises = zip(*sorted(rows), strict=True)
    return np.array(nodes), {"programming_offset": list(offsets), "programming_noise": list(noises)}


def _check_following(targets: np.ndarray, g: np.ndarray) -> None:
    """Refuse readings of other targets, which offsets would imitate even in a replay."""
    if targets.any() and not 1 / _MOST_GAIN < g.mean() / targets.mean() < _MOST_GAIN:
        raise ValueError(
            f"conductances average {g.mean():.3g} µS, for targets of {targets.mean():.3g} µS; check"
            " the units of both, and --target-column"
        )
    if np.ptp(targets) > targets.max() / 2:
        slope = np.polyfit(targets, g, 1)[0]
        if slope < 1 / _MOST_GAIN:
            raise ValueError(
                f"conductances do not rise with their targets, but by {slope:.2g} µS for each µS;"
                " check --target-column and --columns, and that their rows belong together"
            )


def _on_line(levels: np.ndarray, values: np.ndarray, level: float) -> Estimate:
    """Return the value at one level of the straight line through some values."""
    (_, value), covariance = np.polyfit(levels - level, values, 1, cov=True)
    reach = student(len(values) - 1) * covariance[1, 1] ** 0.5
    return Estimate(float(value), float(value - reach), float(value + reach), "µS")


def strays(targets: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return which errors are far beyond all at their level, if they are too few to be real.

    More than one in 500 are failed writes, which belong to the memory and stay in its noise.
    """
    found = np.zeros(len(targets), bool)
    for own in level_bins.groups(targets):
        distances = np.abs(errors[own] - np.median(errors[own]))
        if len(own) >= LEAST_DEVICES:
            usual = np.quantile(distances, 0.9, method="lower")
            found[own] = distances > max(10 * usual, 0.1 * targets.max())
    return found & (found.sum() <= max(1, len(targets) // 500))

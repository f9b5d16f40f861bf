"""Grouping a memory's devices by conductance, and the range that they span."""

import numpy as np

from jaxanalog._src.fit.intervals import Estimate, deviation_of

LEAST_DEVICES = 10
"""The devices that a group has, unless they share one target."""
_MOST_LEVELS, _MOST_BINS = 16, 8

Tables = dict[str, list[Estimate]]
"""Some quantities by name, each with an estimate for each level."""


def groups(levels: np.ndarray) -> list[np.ndarray]:
    """Return the positions of each level, or if levels hardly repeat those of neighbouring ones.

    No group is wider than an eighth of the range, or holds more than an eighth of the devices, so
    long as it has enough of them.
    """
    distinct, number, counts = np.unique(levels, return_inverse=True, return_counts=True)
    if len(distinct) > _MOST_LEVELS or counts.min() < 3:
        bins = np.clip(len(levels) // LEAST_DEVICES, 1, _MOST_BINS)
        by_share = (np.cumsum(counts) - counts) * bins // len(levels)
        by_width = np.searchsorted(np.linspace(distinct[0], distinct[-1], bins + 1)[1:-1], distinct)
        number = (by_share + by_width)[number]
        found = [np.flatnonzero(number == own) for own in np.unique(number)]
        return _merged(levels, found, max(LEAST_DEVICES, min(len(levels) // 40, 100)))
    return [np.flatnonzero(number == own) for own in range(len(distinct))]


def _merged(levels: np.ndarray, found: list[np.ndarray], least: int) -> list[np.ndarray]:
    """Join each group of under `least` devices to its nearer neighbour."""
    while len(found) > 1 and len(found[small := int(np.argmin(list(map(len, found))))]) < least:
        gaps = np.diff([-np.inf, *(levels[own].mean() for own in found), np.inf])
        first = small - (gaps[small] < gaps[small + 1])
        found[first : first + 2] = [np.concatenate(found[first : first + 2])]
    return found


def spread(levels: np.ndarray, values: np.ndarray, error: float, unit: str) -> Estimate:
    """Return the values' standard deviation about any trend, less the variance of their errors."""
    has_trend = len(values) >= LEAST_DEVICES and np.ptp(levels) > 0
    trend = (
        np.polyval(np.polyfit(levels - levels.mean(), values, 1), levels - levels.mean())
        if has_trend
        else values.mean()
    )
    return deviation_of(((values - trend) ** 2).sum(), len(values) - 1 - has_trend, error, unit)


def reach(levels: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest conductance that several devices hold.

    One device in a hundred, and at least one more, must lie within 5 % of each. Where devices are
    too sparse for that, the outermost one counts.
    """
    ordered, company = np.sort(levels), max(1, len(levels) // 100)
    spare, window = max(1, len(levels) // 10), 0.05 * np.quantile(levels, 0.9)

    def end(values: np.ndarray) -> float:
        has_company = np.abs(values[company:] - values[:-company]) <= window
        return float(values[has_company[: spare + 1].argmax() if len(values) > 4 else 0])

    return end(ordered), end(ordered[::-1])

"""Readings and devices so unlike all others that a fit leaves them out, and counts them."""

import numpy as np
import scipy

_SHARE = 0.02
_LONGEST_BURST = 3


def allowed(count: int) -> int:
    """Return how many of so many readings may be left out. More are no accident."""
    return max(1, int(_SHARE * count))


def _spikes(readings: np.ndarray, ways: np.ndarray | None = None) -> np.ndarray:
    """Return where a trace leaves its path for one reading, unless its pulses explain that.

    The first and the last reading have one neighbour, so only a move against the pulse tells.
    """
    found, known = np.zeros(len(readings), bool), np.flatnonzero(~np.isnan(readings))
    if len(known) < 10:
        return found
    steps = np.diff(values := readings[known])
    span = np.ptp(scipy.ndimage.median_filter(values, 3, mode="mirror"))
    is_large = np.abs(steps) > max(8 * np.quantile(np.abs(steps), 0.8), 0.1 * span)
    is_odd = is_large[:-1] & is_large[1:] & (steps[:-1] * steps[1:] < 0)
    is_odd &= np.abs(steps[:-1] + steps[1:]) < np.abs(np.diff(steps)) / 4
    if ways is not None:
        is_against = is_large & (steps * np.diff(np.cumsum(ways, dtype=int)[known]) <= 0)
        is_odd &= is_against[:-1] | is_against[1:]
        found[known[[0, -1]]] = is_against[[0, -1]] & ~is_odd[[0, -1]]
    found[known[1:-1]] = is_odd
    return found & (found.sum() <= allowed(len(known)))


def _burst(readings: np.ndarray) -> np.ndarray:
    """Return where a trace leaps far out of its range and back, if it does so only once.

    The pulses cannot excuse that, even at a turn, since they do it nowhere else.
    """
    found, known = np.zeros(len(readings), bool), np.flatnonzero(~np.isnan(readings))
    if len(known) < 10:
        return found
    steps = np.diff(values := readings[known])
    span = np.ptp(scipy.ndimage.median_filter(values, 2 * _LONGEST_BURST + 1, mode="mirror"))
    leaps = np.flatnonzero(np.abs(steps) > 2 * span)
    if len(leaps) > 1 and leaps[-1] - leaps[0] <= min(_LONGEST_BURST, allowed(len(known))):
        is_back = abs(values[leaps[-1] + 1] - values[leaps[0]]) <= span
        found[known[leaps[0] + 1 : leaps[-1] + 1]] = is_back
    return found


def without_spikes(readings: np.ndarray, ways: np.ndarray | None = None) -> np.ndarray:
    """Return a trace with NaN for its spikes, and for a burst."""
    readings = np.where(_spikes(readings, ways), np.nan, readings)
    return np.where(_burst(readings), np.nan, readings)

"""Statistics of values that arrive in batches, in a fixed amount of memory."""

import numpy as np

_PER_OCTAVE, _OCTAVES = 32, 40
_BINS = _PER_OCTAVE * _OCTAVES


class Magnitudes:
    """The largest magnitude, a quantile or the spread, of each of some sets of values.

    A quantile comes from a histogram whose bins are 2.2 % wide, and is interpolated within its bin.
    """

    def __init__(self, sets: int, method: str, quantile: float, sigmas: float) -> None:
        self._method, self._quantile, self._sigmas = method, quantile, sigmas
        self._peak, self._spread, self._batches = np.zeros((3, sets))
        self._counts = np.zeros((sets, _BINS + 1), np.int64) if method == "quantile" else None
        self.is_empty = True

    def add(self, values: np.ndarray, sets: np.ndarray) -> None:
        """Take in `values[rows, lines]`, where each line belongs to the set `sets[line]`."""
        if not len(values):
            return
        size, n = np.abs(values), len(self._peak)
        self.is_empty = False
        with np.errstate(invalid="ignore", divide="ignore"):
            np.maximum.at(self._peak, sets, size.max(0))
            if self._method == "std":
                count = len(values) * np.bincount(sets, minlength=n)
                wide = values.astype(np.float64)
                total, squares = (np.bincount(sets, (wide**k).sum(0), n) for k in (1, 2))
                spread = np.sqrt(np.maximum(squares - total**2 / count, 0) / (count - 1))
                self._spread += np.where(spread > 0, spread, 0)
                self._batches += spread > 0
            elif self._counts is not None:
                place = np.nan_to_num(np.ceil(np.log2(size) * _PER_OCTAVE) + _BINS // 2)
                index = place.clip(0, _BINS).astype(np.int64) + sets[None] * (_BINS + 1)
                self._counts += np.bincount(index.ravel(), None, self._counts.size).reshape(n, -1)

    @property
    def is_finite(self) -> bool:
        """Whether every value was."""
        return bool(np.isfinite(self._peak).all())

    def result(self) -> np.ndarray:
        """Return each set's range. It is 0 only where all values were."""
        if self._method == "std":
            mean = self._spread / np.maximum(self._batches, 1)
            return np.where(mean > 0, self._sigmas * mean, self._peak)
        if self._counts is None:
            return self._peak
        ends = self._counts.cumsum(1)
        rank, sets = self._quantile * ends[:, -1], np.arange(len(ends))
        place = (ends < rank[:, None]).sum(1)
        above = (ends[sets, place] - rank) / np.maximum(self._counts[sets, place], 1)
        value = 2 ** ((place - above - _BINS // 2) / _PER_OCTAVE)
        return np.where((place == 0) | (place == _BINS), self._peak, np.minimum(value, self._peak))

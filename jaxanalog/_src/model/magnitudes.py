"""Statistics of values that arrive in batches, in a fixed amount of memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base.arrays import abs_max

_PER_OCTAVE, _OCTAVES = 32, 40
_BINS = _PER_OCTAVE * _OCTAVES


class Tally(NamedTuple):
    """What one batch adds to `Magnitudes`, for each set of lines in each stacked layer.

    Attributes:
        peak: The bits of the largest magnitude as an integer, so that NaN wins. `[sets]`.
        spread: The sum of the calls' standard deviations, `[sets]`.
        batches: The number of calls in `spread`, `[sets]`.
        is_used: Whether any row was not padding.
        counts: The histogram of the magnitudes, `[sets, bins]`, if a quantile is wanted.
    """

    peak: Array
    spread: Array
    batches: Array
    is_used: Array
    counts: Array | None


class Magnitudes:
    """The largest magnitude, a quantile or the spread, of each set of lines in each stacked layer.

    Each batch is tallied on the JAX device, and the tallies are added up on the host. A quantile
    comes from a histogram whose bins are 2.2 % wide, and is interpolated within its bin.
    """

    def __init__(
        self, layers: int, sets: np.ndarray, size: int, method: str, quantile: float, sigmas: float
    ) -> None:
        """`sets[line]`, which rises, names the line's set among a layer's `size` sets."""
        self._method, self._quantile, self._sigmas = method, quantile, sigmas
        self._sets, self._size = sets, size
        self._peak, self._spread, self._batches = np.zeros((3, layers * size))
        shape = (layers * size, _BINS + 1)
        self._counts = np.zeros(shape, np.int64) if method == "quantile" else None
        self.is_empty = True

    def no_tally(self) -> Tally:
        """Return the tally of no values."""
        zeros = jnp.zeros(self._peak.shape, jnp.int32)
        counts = None if self._counts is None else jnp.zeros(self._counts.shape, jnp.int32)
        return Tally(zeros, jnp.float32(zeros), zeros, jnp.bool(False), counts)

    def tallied(self, tally: Tally, layer: Array, values: Array, is_real: Array) -> Tally:
        """Return a tally with the real rows of one layer's `values[rows, lines]`."""
        values = jnp.where(is_real[:, None], jnp.float32(values), 0)
        first = jnp.int32(layer) * self._size
        bits = lax.bitcast_convert_type(abs_max(values, 0), jnp.int32)
        tally = tally._replace(
            peak=tally.peak.at[first + self._sets].max(bits), is_used=tally.is_used | is_real.any()
        )
        if self._method == "std":
            spread, sets = self._spread_of(values, is_real), first + np.arange(self._size)
            return tally._replace(
                spread=tally.spread.at[sets].add(jnp.where(spread > 0, spread, 0)),
                batches=tally.batches.at[sets].add(jnp.int32(spread > 0)),
            )
        if tally.counts is None:
            return tally
        place = jnp.nan_to_num(jnp.ceil(jnp.log2(jnp.abs(values)) * _PER_OCTAVE) + _BINS // 2)
        index = first + self._sets[None], jnp.int32(place.clip(0, _BINS))
        return tally._replace(counts=tally.counts.at[index].add(jnp.int32(is_real)[:, None]))

    def _spread_of(self, values: Array, is_real: Array) -> Array:
        def total(a: Array) -> Array:
            return jax.ops.segment_sum(a.sum(0, where=is_real[:, None]), self._sets, self._size)

        count = total(jnp.ones_like(values))
        # Measured from one of its own values, a set of equal ones has a spread of exactly 0.
        values = values - values[None, is_real.argmax(), np.searchsorted(self._sets, self._sets)]
        return jnp.sqrt(
            total((values - (total(values) / count)[None, self._sets]) ** 2) / (count - 1)
        )

    def add(self, tally: Tally) -> None:
        """Take in a batch's tally."""
        tally = jax.device_get(tally)
        self._peak = np.maximum(self._peak, tally.peak.view(np.float32))
        self._spread += tally.spread
        self._batches += tally.batches
        self.is_empty &= not tally.is_used
        if self._counts is not None:
            self._counts += np.asarray(tally.counts)

    @property
    def is_finite(self) -> bool:
        """Whether every value so far was finite."""
        return bool(np.isfinite(self._peak).all())

    def result(self) -> np.ndarray:
        """Return each set's range. A range is 0 only where all of its values were 0."""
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

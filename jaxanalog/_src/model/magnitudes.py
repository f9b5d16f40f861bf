"""Statistics of values that arrive in batches, in a fixed amount of memory."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base.arrays import Tree, abs_max

_PER_OCTAVE, _OCTAVES = 32, 40
_BINS = _PER_OCTAVE * _OCTAVES


class Magnitudes:
    """The largest magnitude, a quantile or the spread, of each set of lines in each stacked layer.

    Each batch is tallied on the device, and the tallies are added up on the host. A quantile comes
    from a histogram whose bins are 2.2 % wide, and is interpolated within its bin.
    """

    def __init__(
        self, layers: int, sets: np.ndarray, size: int, method: str, quantile: float, sigmas: float
    ) -> None:
        """Each line belongs to the set `sets[line]`, which rises, of `size` in each layer."""
        self._method, self._quantile, self._sigmas = method, quantile, sigmas
        self._sets, self._size = sets, size
        self._peak, self._spread, self._batches = np.zeros((3, layers * size))
        shape = (layers * size, _BINS + 1)
        self._counts = np.zeros(shape, np.int64) if method == "quantile" else None
        self.is_empty = True

    def no_tally(self) -> Tree:
        """Return the tally of no values."""
        tally = {name: jnp.zeros(self._peak.shape, jnp.int32) for name in ("peak", "batches")}
        tally |= {"spread": jnp.zeros(self._peak.shape, jnp.float32), "is_used": jnp.bool(False)}
        counts = None if self._counts is None else jnp.zeros(self._counts.shape, jnp.int32)
        return tally | {"counts": counts}

    def tallied(self, tally: Tree, layer: Array, values: Array, is_real: Array) -> Tree:
        """Return a tally with the real rows of one layer's `values[rows, lines]`."""
        values = jnp.where(is_real[:, None], jnp.float32(values), 0)
        first, tally = jnp.int32(layer) * self._size, dict(tally)
        bits = lax.bitcast_convert_type(abs_max(values, 0), jnp.int32)
        tally["peak"] = tally["peak"].at[first + self._sets].max(bits)
        tally["is_used"] |= is_real.any()
        if self._method == "std":
            spread, own = self._spread_of(values, is_real), first + np.arange(self._size)
            tally["spread"] = tally["spread"].at[own].add(jnp.where(spread > 0, spread, 0))
            tally["batches"] = tally["batches"].at[own].add(jnp.int32(spread > 0))
        elif self._method == "quantile":
            place = jnp.nan_to_num(jnp.ceil(jnp.log2(jnp.abs(values)) * _PER_OCTAVE) + _BINS // 2)
            index = first + self._sets[None], jnp.int32(place.clip(0, _BINS))
            tally["counts"] = tally["counts"].at[index].add(jnp.int32(is_real)[:, None])
        return tally

    def _spread_of(self, values: Array, is_real: Array) -> Array:
        def total(a: Array) -> Array:
            return jax.ops.segment_sum(a.sum(0, where=is_real[:, None]), self._sets, self._size)

        count = total(jnp.ones_like(values))
        # Measured from one of its own values, a set of equal ones has a spread of exactly 0.
        values = values - values[None, is_real.argmax(), np.searchsorted(self._sets, self._sets)]
        return jnp.sqrt(
            total((values - (total(values) / count)[None, self._sets]) ** 2) / (count - 1)
        )

    def add(self, tally: Tree) -> None:
        """Take in a batch's tally."""
        tally = jax.device_get(tally)
        self._peak = np.maximum(self._peak, tally["peak"].view(np.float32))
        self._spread += tally["spread"]
        self._batches += tally["batches"]
        self.is_empty &= not tally["is_used"]
        if self._counts is not None:
            self._counts += tally["counts"]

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

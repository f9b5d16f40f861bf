"""Writes in which each device's pulses all go one way, so that only their number matters."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import abs_max, only_where
from jaxanalog._src.base.jax import loops
from jaxanalog._src.read.line_selection import INPUTS, across
from jaxanalog._src.write.pulses import trips
from jaxanalog._src.write.pulses.drives import Batch, LineWrite
from jaxanalog._src.write.pulses.train_plan import chances, fixed_count, plan


class Counts(NamedTuple):
    """Each device's number of pulses, negative if they go down."""

    signed: Array

    def touched(self) -> Array:
        """Return which devices get any pulse."""
        return self.signed != 0

    def totals(self) -> tuple[Array, Array]:
        """Return each device's number of up pulses, and of down pulses."""
        return jnp.maximum(self.signed, 0), jnp.maximum(-self.signed, 0)

    def at(self, position: Array) -> "Counts":
        """Return the counts of the devices at these flat positions."""
        return Counts(self.signed.ravel().at[position].get(mode="clip"))

    def queue(self) -> "Counts":
        """Return what has the `length` and the `directions` of a `Queue`."""
        return self

    @property
    def length(self) -> Array:
        """Each device's number of pulses."""
        return jnp.abs(self.signed)

    def directions(self, first: Array) -> Array:
        """Return a word whose bits say whether the pulses from `first` on go up."""
        return jnp.where(self.signed > 0, ~jnp.uint32(0), 0)


def line_counts(write: LineWrite, step: float) -> Array:
    """Return the signed pulses that a write sends to each device of a nominal step."""
    pulses, values = write.pulses, jnp.float32(write.values)
    peak = jnp.expand_dims(abs_max(values, across(write.axis)), across(write.axis))
    one = jnp.ones_like(peak)
    x, x_max, d, d_max = (
        (one, one, values, peak) if write.axis == INPUTS else (values, peak, one, one)
    )
    length, x_gain, d_gain = plan(x_max, d_max, jnp.float32(write.rate / step), pulses)
    p = chances(prng.fork(write.seed, 0), x, x_gain, pulses.input_resolution, pulses)
    q = chances(prng.fork(write.seed, 1), d, d_gain, pulses.error_resolution, pulses)
    if pulses.scheme != "stochastic":
        return fixed_count(p, q, length, pulses)

    def coincidences(p: Array, q: Array, length: Array, *lines: Array) -> Array:
        def slot(number: Array, count: Array) -> Array:
            x_fires, d_fires = (
                prng.uniform(write.seed, lines[i], 2 * number + i) < jnp.abs(a)
                for i, a in enumerate((p, q))
            )
            return count + (x_fires & d_fires & (number < length))

        def trip(number: Array, count: Array) -> Array:
            for i in range(size):
                count = slot(size * number + i, count)
            return count

        size = min(trips.current().slots, pulses.max_length)
        return loops.fori_loop(0, -(-length.max() // size), trip, jnp.zeros_like(p * q, jnp.int32))

    arrays = (p, q, length, prng.counters(p.shape), prng.counters(q.shape))
    count = only_where(values != 0, coincidences, arrays, jnp.zeros_like(values, jnp.int32))
    return jnp.where(values < 0, -count, count)


def row_counts(batch: Batch, step: float) -> Array:
    """Return the signed pulses that a batch of one row sends, under a deterministic scheme."""
    pulses = batch.pulses
    length, x_gain, d_gain = plan(batch.x_max, batch.d_max, batch.rate / step, pulses)
    x_seed, d_seed = (prng.fork(batch.seed, side) for side in (0, 1))
    p = chances(x_seed, batch.x[..., 0, :], x_gain, pulses.input_resolution, pulses)
    q = chances(d_seed, batch.d[..., 0, :], d_gain, pulses.error_resolution, pulses)
    count = fixed_count(p[..., None], q[..., None, :], length[..., None], pulses)
    return -count.transpose(0, 3, 1, 2, 4)

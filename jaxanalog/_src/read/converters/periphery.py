"""One direction of reading: each row is scaled, read, and read again if it clips."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base.arrays import SetBits, pack_flags
from jaxanalog._src.base.jax import loops, tracing_modes
from jaxanalog._src.base.overrides import overridden
from jaxanalog._src.read.converters.input_scaling import peaks, to_dac, worst_case
from jaxanalog._src.read.converters.io_config import IO, dac, rereads
from jaxanalog._src.read.converters.single_read import Read, Wiring

_FEW = 128
"""Up to so many rows are all read again if any clips, which makes a far smaller program."""

_Attempt = Callable[["_Rows", Array | int, Array | int], tuple[Array, Array]]


class _Rows(NamedTuple):
    """Inputs, their peaks if they are scaled, and any factor that replaces the first halving."""

    x: Array
    peak: Array | None
    first: Array | None


class Reading(NamedTuple):
    """Arrays `[groups, source tiles, target tiles, rows, lines]`.

    Attributes:
        y: Each tile's own outputs.
        clipped: Which of them did, if reads are never repeated.
        repeats: Otherwise how often each row's was, without the last axis, if that is counted.
    """

    y: Array
    clipped: Array | None = None
    repeats: Array | None = None


def read_tiles(seed: Array, x: Array, w: Array, io: IO, wiring: Wiring) -> Reading:
    """Read rows, with `w` as `[groups, source tiles, target tiles, sources, lines]`."""
    rows, scale = _scaled(x, io)

    def attempt(rows: _Rows, halvings: Array | int, count: Array | int) -> tuple[Array, Array]:
        y, clipped = _read(Read(seed, count, io, wiring), w, rows, halvings)
        return y, clipped.any(-1)

    if not rereads(io):
        reading = Reading(*_read(Read(seed, 0, io, wiring), w, rows, 0))
    elif x.shape[3] <= _FEW or tracing_modes.differentiating.value:
        reading = _repeat_all(attempt, rows, rereads(io))
    else:
        reading = _repeat_some(attempt, rows, rereads(io))
    return reading._replace(y=reading.y * (scale if io.out_gain is None else scale * io.out_gain))


def still_clipped(seed: Array, x: Array, w: Array, io: IO, wiring: Wiring) -> Array:
    """Return which outputs clip, at either bound, in the last read that their row gets."""
    rows, either = _scaled(x, io)[0], overridden(io, {"reread_negative": True})

    def attempt(rows: _Rows, halvings: Array | int, count: Array | int) -> tuple[Array, Array]:
        found, due = (
            _read(Read(seed, count, one, wiring), w, rows, halvings)[1] for one in (either, io)
        )
        return found, due.any(-1)

    return _repeat_all(attempt, rows, rereads(io)).y


def _scaled(x: Array, io: IO) -> tuple[_Rows, Array | float]:
    peak, first = peaks(x, io), None
    scale = 1.0 if peak is None else peak / dac(io).bound
    if io.bound_management == "worst_case":
        first = worst_case(x, io) / jnp.where(scale == 0, jnp.inf, scale)
        first = jnp.where(first == 0, 1, first)
    return _Rows(x, peak, first), scale


def _read(read: Read, w: Array, rows: _Rows, halvings: Array | int) -> tuple[Array, Array]:
    factor = jnp.asarray(1 << halvings, rows.x.dtype)
    if rows.first is not None:
        factor = jnp.where(halvings > 0, factor * rows.first / 2, 1)
    y, clipped = read(to_dac(rows.x, rows.peak, read.io) / factor, w)
    if read.wiring.target.is_padded:
        clipped &= read.wiring.target.used[None, None, :, None]
    return y * factor, clipped


def _repeat_all(attempt: _Attempt, rows: _Rows, most: int) -> Reading:
    """Read until no row clips, and keep each row's first read that does not."""

    def read(state: tuple) -> tuple:
        y, due, count, repeats = state
        new, clipped = attempt(rows, count, count)
        repeats = None if repeats is None else jnp.where(due, count, repeats)
        return jnp.where(due[..., None], new, y), due & clipped & (count < most), count + 1, repeats

    y, due = jax.eval_shape(attempt, rows, 0, 0)
    repeats = jnp.zeros_like(due, jnp.int32) if tracing_modes.counting.value else None
    start = (jnp.zeros_like(y), jnp.ones_like(due), jnp.int32(0), repeats)
    trips = most + 1 if tracing_modes.differentiating.value else None
    y, _, _, repeats = loops.while_loop(lambda state: state[1].any(), read, start, trips)
    return Reading(y, repeats=repeats)


def _repeat_some(attempt: _Attempt, rows: _Rows, most: int) -> Reading:
    """Like `_repeat_all`, but gather the rows that clipped, a part at a time."""

    def reread(state: tuple) -> tuple:
        y, due, halvings, count = state
        part, _ = SetBits.of(pack_flags(due.any((0, 1, 2)))).take(0, max(32, y.shape[3] // 8))

        def take(a: Array) -> Array:
            return jnp.take(a, part, axis=3, mode="clip")

        def put(a: Array, new: Array) -> Array:
            return a.at[:, :, :, part].set(new, mode="drop")

        again, halved = take(due), take(halvings) + 1
        new, clipped = attempt(jax.tree.map(take, rows), halved[..., None], count)
        return (
            put(y, jnp.where(again[..., None], new, take(y))),
            put(due, again & clipped & (halved < most)),
            put(halvings, halved - ~again if tracing_modes.counting.value else halved),
            count + 1,
        )

    y, clipped = attempt(rows, 0, 0)
    start = (y, clipped, jnp.zeros_like(clipped, jnp.int32), jnp.int32(1))
    y, _, halvings, _ = loops.while_loop(lambda state: state[1].any(), reread, start)
    return Reading(y, repeats=halvings if tracing_modes.counting.value else None)

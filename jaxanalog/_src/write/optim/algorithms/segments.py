"""Interleaving a batch's rows with the transfers that fall due within it.

A batch is cut into segments in which no line is read twice. Lines are written independently, so
a segment needs no loop over its rows: each line gets the rows up to its own read, all lines are
read together, and then each gets the rest.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import Tree, when
from jaxanalog._src.base.jax import loops
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.read.converters.io_config import couples_lines
from jaxanalog._src.read.converters.line_reads import read_lines
from jaxanalog._src.read.line_selection import INPUTS, Selection, across, sizes_of, split_of, spread
from jaxanalog._src.write.pulses.drives import Batch, LineWrite

if TYPE_CHECKING:
    from jaxanalog._src.write.optim.algorithms.transfers import Transfers

FAST, SLOW = "fast", "slow"


def numbered(name: str, link: int) -> str:
    """Return the name of a link's own state, such as "buffer" and then "buffer_2"."""
    return f"{name}_{link + 1}" if link else name


class Visit(NamedTuple):
    """Some transfers along one link. Its arrays broadcast against the selected weights.

    Attributes:
        link: The number of the array that is read.
        lines: The lines that are read.
        rate: The transfer's rate.
        fast_rate: The rate of the row after which each line is read.
        size: The number of lines in each tile.
        sweep: How often each tile has been read through before.
    """

    link: int
    lines: Selection
    rate: Array
    fast_rate: Array
    size: Array
    sweep: Array


@dataclasses.dataclass(frozen=True)
class Run:
    """One batch on its way through a rule. `start` is the state before it."""

    rule: "Transfers"
    fixed: Tree
    layout: Layout
    rate: Array
    periods: list[int]
    start: Tree

    def made(self, state: Tree, link: int) -> Array:
        """Return the transfers along a link so far in this batch."""
        return state[numbered("transfers", link)] - self.start[numbered("transfers", link)]

    def phase(self, state: Tree, link: int) -> Array:
        """Return the ticks since a link's last transfer. A smaller batch can shorten a period."""
        return jnp.minimum(state[numbered("since_transfer", link)], self.periods[link] - 1)

    def by_rows(self, seed: Array, state: Tree, batch: Batch) -> Tree:
        """Cut a batch into segments, each within one sweep of every tile, and apply them."""
        rule, period = self.rule, self.periods[0] or 2**30
        sizes, count = sizes_of(self.layout, rule._axis), rule._lines_at_once
        most = min(max(int(sizes.min()) // count, 1), -(-batch.rows // period))
        if len(self.periods) > 1 or not rule._is_in_order or couples_lines(rule.transfer_io):
            most = 1
        if batch.rows == 1:
            return self.segment(seed, state, batch, batch.counted, 1)
        size = min(most * period, batch.rows)
        padded = batch.padded(size)

        def advance(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
            start, state = carry
            left = sizes - state["transfers"] % sizes * count % sizes
            transfers = [jnp.clip(left.min() // count, 1, most)] + [1] * (len(self.periods) - 1)
            room = [
                n * self.periods[j] - self.phase(state, j)
                for j, n in enumerate(transfers)
                if self.periods[j]
            ]
            part = padded.window(start, size)
            inside = jnp.cumsum(part.counted) <= jnp.array([*room, size]).min()
            part = part.times(inside)
            state = self.segment(prng.fork(seed, start), state, part, part.counted, most)
            return start + inside.sum(dtype=jnp.int32), state

        return loops.while_loop(lambda c: c[0] < batch.rows, advance, (jnp.int32(0), state))[1]

    def segment(self, seed: Array, state: Tree, batch: Batch, ticks: Array, most: int) -> Tree:
        """Apply rows, of which `ticks` advance the clocks, with at most `most` transfers a link.

        If that is one, no row may follow the tick that makes it due.
        """
        rule, axis, cell = self.rule, self.rule._axis, self.rule.stages[FAST].cell
        sizes, passed = sizes_of(self.layout, axis), jnp.cumsum(ticks, dtype=jnp.int32)
        done, ends = state["transfers"], {}
        for link, period in enumerate(self.periods):
            if period:
                ends[link] = (self.phase(state, link) + passed) // period
                phase = (self.phase(state, link) + passed[-1]) % period
                state = state | {numbered("since_transfer", link): phase}

        def send(seed: Array, state: Tree, part: Batch) -> Tree:
            new = cell._send(seed, self.fixed[FAST], state[FAST], rule.chopped(state, part))
            return state | {FAST: new}

        def transfer(state: Tree, is_time: Any = True) -> Tree:
            for link, due in ends.items():
                make = functools.partial(self.transfer, seed, batch, link, due, most)
                state = when(is_time & (due[-1] > 0), make, state)
            return state

        if most == 1:
            state = transfer(send(prng.fork(seed, "send"), state, batch))
        else:
            lines = jnp.arange(sizes.max())[None] - done % sizes * rule._lines_at_once
            turn = lines % sizes // rule._lines_at_once
            before_row = jnp.pad(ends[0], (1, 0))[:-1]
            is_late = before_row[None, :, None] > turn[:, None]
            is_late = jnp.expand_dims(is_late, (1, 2) if axis == INPUTS else (0, 1))
            whole = dataclasses.replace(batch, is_part=True)

            def half(number: Array, state: Tree) -> Tree:
                part = whole.lines_times(axis, is_late == (number == 1))
                return transfer(send(prng.fork(seed, "send", number), state, part), number == 0)

            state = loops.fori_loop(0, 1 + (batch.counted & (before_row > 0)).any(), half, state)
        is_swept = (state["transfers"] > done) & (state["transfers"] % sizes == 0)
        return rule.after_sweeps(prng.fork(seed, "swept"), state, spread(is_swept, axis))

    def transfer(
        self, seed: Array, batch: Batch, link: int, ends: Array, most: int, state: Tree
    ) -> Tree:
        """Make a link's transfers, of which `ends[r]` are due once row `r` has been written."""
        rule, axis, layout = self.rule, self.rule._axis, self.layout
        seed, sizes = prng.fork(seed, "link", link), sizes_of(layout, axis)
        (source, reader), (target, writer) = list(rule.stages.items())[link : link + 2]
        done, count = state[numbered("transfers", link)], min(rule._lines_at_once, int(sizes.max()))
        first = done % sizes * count % sizes
        if not rule._is_in_order:
            first = jnp.int32(sizes * prng.uniform_like(prng.fork(seed, "line"), sizes))
        lines = Selection.following(first, ends[-1] * count, most * count, layout, axis)

        rate = rule.transfer_rate
        rate = rate[link] if isinstance(rate, tuple) else rate
        row = (ends[:, None] <= jnp.arange(most * count)[None] // count).sum(0)
        fast_rate = jnp.take(batch.rate, row, axis=3, mode="clip")
        visit = Visit(
            link,
            lines,
            rate * (self.rate if rule.scale_transfer_rate else jnp.ones_like(self.rate)),
            jnp.moveaxis(fast_rate[..., None], 3, 1) if axis == INPUTS else fast_rate[:, None],
            spread(sizes, axis),
            spread(done // sizes, axis),
        )
        held = reader.cell._weights(state[source])
        own = jnp.full(2, state["periphery"]) if "periphery" in state else None
        reading = read_lines(prng.fork(seed, "read"), held, lines, rule.transfer_io, layout, own)
        is_used = spread(split_of(layout, across(axis)).used, across(axis)) & lines.due
        reading = jnp.where(is_used, reading, 0)
        state, values, write_rate = rule.convey(seed, self.fixed, state, visit, reading)

        values, trains = jnp.where(is_used, values, 0), prng.fork(seed, "trains")
        before = state[numbered("written", link)]
        turn, written = lines.order, ends[-1] * count
        if rule._skips_empty_writes and writer.cell._is_sequential:
            # A cell has one clock for all its tiles, which the first one drives.
            is_written = (values[:1, :, :1, :1] != 0).any(across(axis), keepdims=True)
            turn = jnp.cumsum(is_written, axis, jnp.int32) - is_written
            written = is_written.sum(dtype=jnp.int32)
        drive = LineWrite(trains, writer.pulses, axis, values, write_rate, before + turn)
        own, part = lines.take((self.fixed[target], state[target]))
        part = writer.cell._send(prng.fork(seed, "write"), own, part, drive)
        return state | {
            target: lines.put(state[target], part),
            numbered("transfers", link): done + ends[-1],
            numbered("written", link): before + written,
        }

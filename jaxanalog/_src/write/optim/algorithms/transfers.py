"""What the transfer algorithms share: a fast array, which is read line by line."""

import abc
import dataclasses
import math
from collections import Counter
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.base.layout import Layout, Split
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read import cost_events
from jaxanalog._src.read.converters.io_config import IO, check_io, is_varied
from jaxanalog._src.read.line_selection import AXES, across, split_of
from jaxanalog._src.traces.row_batches import Rows
from jaxanalog._src.write.cells.cell import Cell, as_cell, check_cell, counter
from jaxanalog._src.write.optim.algorithms.rule import Rule, Stage, advance, devices_of
from jaxanalog._src.write.optim.algorithms.segments import FAST, SLOW, Run, Visit, numbered
from jaxanalog._src.write.pulses.drives import Batch
from jaxanalog._src.write.pulses.pulse_config import Pulses, check_pulses

PerLink = float | tuple[float, ...]
Unit = Literal["batches", "rows"]
UNITS = ("batches", "rows")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Transfers(Rule):
    """The base of the rules with a fast and a slow array. `tiki_taka` lists the settings."""

    fast_device: Device | Cell | None = setting(None, check_cell)
    fast_rate: float = setting(1.0, checks.number, above=0)
    scale_fast_rate: bool = setting(True, checks.flag)
    fast_gain: PerLink = setting(0.0, checks.number_or_numbers)
    slow_gain: float = setting(1.0, checks.number, above=0)
    transfer_period: PerLink = setting(1.0, checks.number_or_numbers, at_least=0, at_most=2**24)
    transfer_unit: Unit = setting("batches", checks.choice, options=UNITS)
    transfer_lines: Literal["inputs", "outputs"] = setting(
        "inputs", checks.choice, options=tuple(AXES)
    )
    transfer_rate: PerLink = setting(1.0, checks.number_or_numbers, at_least=0)
    scale_transfer_rate: bool = setting(True, checks.flag)
    transfer_io: IO = setting(IO(), check_io)
    transfer_pulses: Pulses = setting(Pulses(), check_pulses)

    def __post_init__(self) -> None:
        super().__post_init__()
        links = len(self._middle) + 1
        for name in ("fast_gain", "transfer_period", "transfer_rate"):
            value = getattr(self, name)
            if isinstance(value, tuple) and len(value) != links:
                raise ValueError(
                    f"{name} is {value}, but {links} of the arrays are read; give one value for"
                    " each, or a single number"
                )
        periods = self.transfer_period
        periods = periods if isinstance(periods, tuple) else (periods,)
        if self.transfer_unit == "rows" and any(period % 1 for period in periods):
            raise ValueError(f"transfer_period is {self.transfer_period}; use whole rows")
        if self.stages[FAST].cell._rows_between_stops:
            name = "fast_device" if self.fast_device else "device"
            raise ValueError(
                f"{name}.refresh_unit is 'rows', which a fast array cannot follow; use 'batches'"
            )

    @property
    def _middle(self) -> tuple[Device | Cell, ...]:
        """The devices of the arrays between the fast and the slow one."""
        return ()

    @property
    def _lines_at_once(self) -> int:
        return 1

    @property
    def _is_in_order(self) -> bool:
        return True

    @property
    def _sweeps_per_cycle(self) -> int:
        """The sweeps after which the algorithm repeats itself."""
        return 1

    @property
    def _takes_turns(self) -> bool:
        return True

    @property
    def _has_varied_reads(self) -> bool:
        return is_varied(self.transfer_io)

    @property
    def _skips_empty_writes(self) -> bool:
        return False

    @property
    def _axis(self) -> int:
        return AXES[self.transfer_lines]

    @property
    def stages(self) -> dict[str, Stage]:
        devices = [self.fast_device or self.device, *self._middle, self.device]
        names = [FAST, *(numbered("middle", i) for i in range(len(self._middle))), SLOW]
        gains = self.fast_gain
        if not isinstance(gains, tuple):
            gains = tuple(gains**power for power in range(len(names) - 1, 0, -1))
        return {
            name: Stage(
                as_cell(device), gain, self.pulses if name == FAST else self.transfer_pulses
            )
            for name, device, gain in zip(names, devices, (*gains, self.slow_gain), strict=True)
        }

    def extras(self, like: Array) -> Tree:
        links = range(len(self.stages) - 1)
        return {
            numbered(k, j): counter(like) for k in ("since_transfer", "transfers") for j in links
        }

    @abc.abstractmethod
    def convey(
        self, seed: Array, fixed: Tree, state: Tree, visit: Visit, reading: Array
    ) -> tuple[Tree, Array, Array | float]:
        """Return the state after a reading, and the values and the rate to write onwards."""

    def rated(self, state: Tree, batch: Batch, rate: Array) -> tuple[Tree, Batch]:
        return state, batch.times(self.fast_rate * (rate if self.scale_fast_rate else 1))

    def chopped(self, state: Tree, batch: Batch) -> Batch:
        """Return the batch as the fast array gets it."""
        return batch

    def after_sweeps(self, seed: Array, state: Tree, is_swept: Array) -> Tree:
        """Return the state once some tiles' last lines have been read."""
        return state

    def _periods(self, layout: Layout, rows: int) -> tuple[list[int], bool]:
        """Return the ticks between each link's transfers, and whether a tick is a row."""
        size, width = (split_of(layout, a).shape[1] for a in (self._axis, across(self._axis)))
        periods = self.transfer_period
        if not isinstance(periods, tuple):
            slower = width / min(self._lines_at_once, size)
            periods = tuple(periods * slower**link for link in range(len(self.stages) - 1))
        by_rows = self.transfer_unit != "batches" or any(period % 1 for period in periods)

        if self.transfer_unit == "batches":
            ticks = [
                math.ceil(round(period * rows, 6) if by_rows else period) for period in periods
            ]
        else:
            ticks = [int(period + 0.5) for period in periods]
        return [min(count, 2**30) for count in ticks], by_rows

    def _wrap(self, layout: Layout) -> int:
        """Return the whole cycles of the largest tile that come off a count before it overflows."""
        cycle = split_of(layout, self._axis).shape[1] * self._sweeps_per_cycle
        return 2**29 // cycle * cycle

    def events(self, old: Tree, new: Tree, rows: Rows) -> cost_events.Events:
        layout, found = rows.layout.whole(), Counter(super().events(old, new, rows))
        tiles, size = split_of(layout, self._axis).shape
        sides = Split((1,) * tiles), split_of(layout, across(self._axis))
        for link, stage in enumerate(list(self.stages.values())[:-1]):
            name = numbered("transfers", link)
            lines = advance(old[name], new[name], rows, self._wrap(layout))
            lines *= min(self._lines_at_once, size)
            reads = cost_events.of_reads(
                self.transfer_io, layout.groups, *sides, devices_of(stage), lines
            )
            found.update(reads | {"transfers": lines * layout.tiles, "serial_trains": lines})
        return dict(found)

    def write(
        self, seed: Array, fixed: Tree, state: Tree, batch: Batch, rate: Array, layout: Layout
    ) -> Tree:
        if not batch.rows:
            return state
        periods, by_rows = self._periods(layout, batch.rows)
        counted = batch.counted
        state, batch = self.rated(state, batch, rate)
        state = state | {numbered("written", link): jnp.int32(0) for link in range(len(periods))}
        run = Run(self, fixed, layout, rate, periods, state)
        if by_rows:
            state = run.by_rows(seed, state, batch)
        else:
            ends_batch = counted & (batch.turn == counted.sum() - 1)
            state = run.segment(seed, state, batch, ends_batch, 1)

        rows = counted.sum(dtype=jnp.int32)
        writes = [(rows, jnp.sign(rows))]
        for link in range(len(periods)):
            writes.append((state.pop(numbered("written", link)), run.made(state, link)))
            name = numbered("transfers", link)
            state[name] -= jnp.where(state[name] > 2**30, self._wrap(layout), 0)
        return state | {
            name: cell._finish(prng.fork(seed, name), fixed[name], state[name], layout, *written)
            for (name, (cell, _, _)), written in zip(self.stages.items(), writes, strict=True)
        }

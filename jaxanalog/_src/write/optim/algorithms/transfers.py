"""What the transfer algorithms share: a fast array, which is read line by line."""

import abc
import dataclasses
import math
from collections import Counter
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.base.layout import Layout, Split
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read import cost_events
from jaxanalog._src.read.io_config import IO, check_io, is_varied
from jaxanalog._src.read.line_reads import AXES, across, split_of
from jaxanalog._src.traces.row_batches import Rows
from jaxanalog._src.write.cells.cell import Cell, as_cell, check_cell
from jaxanalog._src.write.device_state import AlgorithmState, Fixed, counter, numbered
from jaxanalog._src.write.optim.algorithms.rule import Rule, Stage, counted_between
from jaxanalog._src.write.optim.algorithms.segments import FAST, SLOW, Schedule, Transfer
from jaxanalog._src.write.pulses.drives import Batch
from jaxanalog._src.write.pulses.pulse_config import Pulses, check_pulses

PerLink = float | tuple[float, ...]
Unit = Literal["batches", "rows"]
UNITS = ("batches", "rows")
Processed = tuple[AlgorithmState, Array, Array | float]
"""The state after a reading, and the values and the rate with which the next array is written."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Transfers(Rule):
    """The base of the rules with a fast and a slow array. `ja.optim.tiki_taka` has the settings.

    A subclass says in `process_reading` what becomes of the lines that a transfer has read.
    """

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
        links = len(self.middle) + 1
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
        if self.stages[FAST].cell._rows_between_refreshes:
            name = "fast_device" if self.fast_device else "device"
            raise ValueError(
                f"{name}.refresh_unit is 'rows', which a fast array cannot follow; use 'batches'"
            )

    @property
    def middle(self) -> tuple[Device | Cell, ...]:
        """The devices of the arrays between the fast and the slow one."""
        return ()

    @property
    def lines_at_once(self) -> int:
        """The consecutive lines of each tile that one transfer reads."""
        return 1

    @property
    def is_in_order(self) -> bool:
        """Whether a transfer starts at the next line, and not at a random one."""
        return True

    @property
    def sweeps_per_cycle(self) -> int:
        """The sweeps after which the algorithm repeats itself."""
        return 1

    @property
    def takes_lines_in_turn(self) -> bool:
        return True

    @property
    def has_varied_reads(self) -> bool:
        return is_varied(self.transfer_io)

    @property
    def skips_empty_writes(self) -> bool:
        """Whether a line with nothing to write leaves the turn of a sequential cell where it is."""
        return False

    @property
    def axis(self) -> int:
        """The axis, in `Layout.to_tiles`, of the lines that transfers read."""
        return AXES[self.transfer_lines]

    @property
    def stages(self) -> dict[str, Stage]:
        devices = [self.fast_device or self.device, *self.middle, self.device]
        names = [FAST, *(numbered("middle", i) for i in range(len(self.middle))), SLOW]
        gains = self.fast_gain
        if not isinstance(gains, tuple):
            gains = tuple(gains**power for power in range(len(names) - 1, 0, -1))
        return {
            name: Stage(
                as_cell(device), gain, self.pulses if name == FAST else self.transfer_pulses
            )
            for name, device, gain in zip(names, devices, (*gains, self.slow_gain), strict=True)
        }

    def restarted(self, state: AlgorithmState, like: Array) -> AlgorithmState:
        links = range(len(self.stages) - 1)
        return dataclasses.replace(
            state,
            since_transfer={link: counter(like) for link in links},
            transfers={link: counter(like) for link in links},
        )

    @abc.abstractmethod
    def process_reading(
        self, seed: Array, fixed: Fixed, state: AlgorithmState, transfer: Transfer, reading: Array
    ) -> Processed:
        """Take in the `reading` of some lines, in device units, and say what to write onwards."""

    def with_rates(
        self, state: AlgorithmState, batch: Batch, rate: Array
    ) -> tuple[AlgorithmState, Batch]:
        return state, batch.times(self.fast_rate * (rate if self.scale_fast_rate else 1))

    def chopped(self, state: AlgorithmState, batch: Batch) -> Batch:
        """Return the batch as the fast array gets it, with the signs of any choppers."""
        return batch

    def after_sweeps(self, seed: Array, state: AlgorithmState, is_swept: Array) -> AlgorithmState:
        """Return the state once the tiles that `is_swept` flags have had their last line read."""
        return state

    def _periods(self, layout: Layout, rows: int) -> tuple[list[int], bool]:
        """Return the ticks between each link's transfers, and whether a tick is a row."""
        size, width = (split_of(layout, a).shape[1] for a in (self.axis, across(self.axis)))
        periods = self.transfer_period
        if not isinstance(periods, tuple):
            slower = width / min(self.lines_at_once, size)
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
        cycle = split_of(layout, self.axis).shape[1] * self.sweeps_per_cycle
        return 2**29 // cycle * cycle

    def events(self, old: AlgorithmState, new: AlgorithmState, rows: Rows) -> cost_events.Events:
        layout, found = rows.layout.whole(), Counter(super().events(old, new, rows))
        tiles, size = split_of(layout, self.axis).shape
        sides = Split((1,) * tiles), split_of(layout, across(self.axis))
        for link, stage in enumerate(list(self.stages.values())[:-1]):
            lines = counted_between(
                old.transfers[link], new.transfers[link], rows, self._wrap(layout)
            )
            lines *= min(self.lines_at_once, size)
            reads = cost_events.of_reads(
                self.transfer_io, layout.groups, *sides, stage.devices_per_weight, lines
            )
            found.update(reads | {"transfers": lines * layout.tiles, "serial_trains": lines})
        return dict(found)

    def write(
        self,
        seed: Array,
        fixed: Fixed,
        state: AlgorithmState,
        batch: Batch,
        rate: Array,
        layout: Layout,
    ) -> AlgorithmState:
        if not batch.rows:
            return state
        periods, by_rows = self._periods(layout, batch.rows)
        counted = batch.counted
        state, batch = self.with_rates(state, batch, rate)
        links, earlier = range(len(periods)), state.transfers
        state = dataclasses.replace(state, lines_written={link: jnp.int32(0) for link in links})
        schedule = Schedule(self, fixed, layout, rate, periods)
        if by_rows:
            state = schedule.by_rows(seed, state, batch)
        else:
            ends_batch = counted & (batch.turn == counted.sum() - 1)
            state = schedule.segment(seed, state, batch, ends_batch, 1)

        # To the cells of a later array, a line counts as a row and a transfer as a batch.
        rows = counted.sum(dtype=jnp.int32)
        writes, transfers = [(rows, jnp.sign(rows))], {}
        for link in links:
            total = state.transfers[link]
            writes.append((state.lines_written[link], total - earlier[link]))
            transfers[link] = total - jnp.where(total > 2**30, self._wrap(layout), 0)
        arrays = {
            name: stage.finish(prng.fork(seed, name), fixed[name], state[name], layout, *written)
            for (name, stage), written in zip(self.stages.items(), writes, strict=True)
        }
        return dataclasses.replace(state, arrays=arrays, transfers=transfers, lines_written={})


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Chain(Transfers):
    """The base of the rules that can have more than two arrays, each read into the next."""

    middle_devices: tuple[Device | Cell, ...] = setting(
        (), checks.several, each=check_cell, at_least_one=False
    )
    lines_per_transfer: int = setting(1, checks.integer, at_least=1, at_most=2**15)
    transfer_order: Literal["sequential", "random"] = setting(
        "sequential", checks.choice, options=("sequential", "random")
    )

    @property
    def middle(self) -> tuple[Device | Cell, ...]:
        return self.middle_devices

    @property
    def lines_at_once(self) -> int:
        return self.lines_per_transfer

    @property
    def is_in_order(self) -> bool:
        return self.transfer_order == "sequential"

"""Two devices that can each be pulsed in only one direction, as phase-change memory can."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree, choose, when
from jaxanalog._src.base.frozen_config import required, setting
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.hardware.devices.device import Device, Own, check_device
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.read.converters.io_config import IO, VARIATIONS, check_io
from jaxanalog._src.read.converters.line_reads import read_lines
from jaxanalog._src.read.line_selection import INPUTS, Selection
from jaxanalog._src.write.cells.cell import Cell, counter
from jaxanalog._src.write.pulses.drives import Drive, Gate, LineWrite
from jaxanalog._src.write.pulses.engine import send
from jaxanalog._src.write.pulses.pulse_config import Pulses, check_pulses


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class OneSidedPair(Cell):
    """The weight is `plus - minus`. Up pulses raise `plus`, and down pulses raise `minus`.

    Both fill up in time, so a refresh reads them, resets each pair that is nearly full, and writes
    the difference that it read back to one of the two, in one open-loop step. Source: Nandakumar
    et al., Front. Neurosci. 14, 406 (2020), in the form that aihwkit 1.2 gives it.

    Attributes:
        device: The kind of both devices.
        refresh_period: The time between refreshes, or None for none.
        refresh_unit: "batches" or "rows". For an array that transfers write, a batch is a transfer
            and a row is a line.
        refresh_high: A pair is refreshed if one device reads above this share of `w_max`...
        refresh_low: ...and the other above this share.
        refresh_io: The periphery that reads them.
        refresh_pulses: The trains that write them back. Each device's are planned apart.
        mirrored: "plus" or "minus", if that one is driven down from zero, and read with its sign
            changed.
    """

    device: Device = required(check_device)
    refresh_period: int | None = setting(None, checks.integer, at_least=1, at_most=2**30)
    refresh_unit: Literal["batches", "rows"] = setting(
        "batches", checks.choice, options=("batches", "rows")
    )
    refresh_high: float = setting(0.75, checks.number)
    refresh_low: float = setting(0.25, checks.number)
    refresh_io: IO = setting(IO(), check_io)
    refresh_pulses: Pulses = setting(Pulses(), check_pulses)
    mirrored: Literal["plus", "minus"] | None = setting(
        None, checks.choice, options=("plus", "minus")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.device, Ideal):
            raise ValueError("device is ideal, and so never fills up; use it alone, not in a pair")
        if self.device.w_max == 0 or (self.mirrored and self.device.w_min == 0):
            name = "w_max" if self.device.w_max == 0 else "w_min"
            raise ValueError(f"device.{name} is 0.0, so the pair cannot move that way; widen it")
        for name in VARIATIONS:
            if value := getattr(self.refresh_io, name):
                raise ValueError(
                    f"refresh_io.{name} is {value}, but a cell keeps no fixed variations of its"
                    " periphery; leave it out"
                )
        for name in ("unit", "high", "low", "io", "pulses"):
            self._refuse_idle(f"refresh_{name}", "refresh_period", self.refresh_period is not None)

    @property
    def members(self) -> dict[str, tuple[Device, float]]:
        return {
            "plus": (self.device, self._way("plus")),
            "minus": (self.device, -self._way("minus")),
        }

    def _way(self, name: str) -> int:
        """Return the direction in which one of the two is driven."""
        return -1 if self.mirrored == name else 1

    @property
    def _rows_between_stops(self) -> int | None:
        return self.refresh_period if self.refresh_unit == "rows" else None

    def _rows_to_stop(self, state: Tree) -> Array:
        return self.refresh_period - state["since_refresh"]

    def _initial(self, fixed: Tree, like: Array) -> Tree:
        clock = {"since_refresh": counter(like)} if self.refresh_period else {}
        return super()._initial(fixed, like) | clock

    def _targets(self, state: Tree, w: Array) -> Own:
        return {k: self._way(k) * jnp.maximum(part, 0) for k, part in (("plus", w), ("minus", -w))}

    def _shares(self, state: Tree, change: Array) -> Own:
        plus, minus = (self._way(name) * state[name]["w"] for name in self.members)
        before, after = (self._targets(state, plus - minus + c) for c in (0, change))
        return {name: after[name] - before[name] for name in before}

    def _gate(self, number: Array) -> Gate:
        is_plus = number == 0
        return Gate(is_plus, jnp.where(is_plus, self._way("plus"), self._way("minus")) > 0)

    def _send(self, seed: Array, fixed: Tree, state: Tree, drive: Drive) -> Tree:
        def write(seed: Array, device: Device, own: Own, state: Own, number: Array) -> Own:
            return send(seed, device, own, state, drive, self.nominal_step, self._gate(number))

        return self._each_numbered(write, seed, fixed, state)

    def _finish(
        self, seed: Array, fixed: Tree, state: Tree, layout: Layout, rows: Array, batches: Array
    ) -> Tree:
        if not self.refresh_period:
            return state
        elapsed = state["since_refresh"] + (rows if self.refresh_unit == "rows" else batches)
        return when(
            elapsed >= self.refresh_period,
            lambda state: self._refresh(seed, fixed, state, layout),
            state | {"since_refresh": elapsed % self.refresh_period},
        )

    def _refresh(self, seed: Array, fixed: Tree, state: Tree, layout: Layout) -> Tree:
        lines = Selection.all(layout, INPUTS)

        def level(name: str) -> Array:
            w = self._way(name) * physics.apparent(state[name])
            return read_lines(prng.fork(seed, "read", name), w, lines, self.refresh_io, layout)

        plus, minus = map(level, self.members)
        is_full = jnp.maximum(plus, minus) > self.refresh_high * self.device.w_max
        is_full &= jnp.minimum(plus, minus) > self.refresh_low * self.device.w_max
        is_full &= layout.to_tiles(jnp.ones(layout.shape, bool))

        def write(seed: Array, device: Device, own: Own, state: Own, number: Array) -> Own:
            empty = physics.reset(prng.fork(seed, "reset"), device, own, state)
            is_mine = is_full & ((plus > minus) == (number == 0))
            values = jnp.where(is_mine, plus - minus, 0)
            trains = prng.fork(seed, "trains")
            drive = LineWrite(trains, self.refresh_pulses, INPUTS, values, 1.0, lines.order)
            state = choose(is_full, empty, state)
            return send(seed, device, own, state, drive, self.nominal_step, self._gate(number))

        return when(
            is_full.any(), lambda state: self._each_numbered(write, seed, fixed, state), state
        )

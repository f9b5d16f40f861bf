"""Two devices that can each be pulsed in only one direction, as phase-change memory can."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import choose, when
from jaxanalog._src.base.frozen_config import required, setting
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.hardware.devices.device import Device, DeviceArrays, check_device
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.read.io_config import IO, VARIATIONS, check_io
from jaxanalog._src.read.line_reads import INPUTS, Selection, read_lines
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.device_state import CellParameters, CellState, counter
from jaxanalog._src.write.pulses.drives import Drive, Gate, LineWrite
from jaxanalog._src.write.pulses.engine import send
from jaxanalog._src.write.pulses.pulse_config import Pulses, check_pulses


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class OneSidedPair(Cell):
    """Two devices that only rise: up pulses raise `plus`, and down pulses raise `minus`.

        weight = plus - minus

    Both are in device units, and both fill up in time. So a refresh reads them, resets each pair
    that is nearly full, and writes the difference that it read back to one of the two, in one
    open-loop step. Source: Nandakumar et al., Front. Neurosci. 14, 406 (2020), in the form that
    aihwkit 1.2 gives it.

    Attributes:
        device: The kind of both devices.
        refresh_period: The time between refreshes, in `refresh_unit`, or None for none.
        refresh_unit: "batches" or "rows". For an array that transfers write, a batch is a transfer
            and a row is a line.
        refresh_high: A pair is refreshed only if its higher device reads above this share of
            `w_max`.
        refresh_low: A pair is refreshed only if its lower device reads above this share of `w_max`.
        refresh_io: The periphery through which a refresh reads the devices.
        refresh_pulses: The trains that write the difference back. Each device's are planned apart.
        mirrored: The device, "plus" or "minus", that is driven down from zero and read with its
            sign changed, or None.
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
            "plus": (self.device, self._direction("plus")),
            "minus": (self.device, -self._direction("minus")),
        }

    def _direction(self, name: str) -> int:
        """Return 1 if the device `name` is driven up, and -1 if it is driven down."""
        return -1 if self.mirrored == name else 1

    @property
    def _rows_between_refreshes(self) -> int | None:
        return self.refresh_period if self.refresh_unit == "rows" else None

    def _initial(self, fixed: CellParameters, like: Array) -> CellState:
        clock = counter(like) if self.refresh_period else None
        return dataclasses.replace(super()._initial(fixed, like), since_refresh=clock)

    def _targets(self, state: CellState, w: Array) -> dict[str, Array]:
        parts = {"plus": w, "minus": -w}
        return {name: self._direction(name) * jnp.maximum(part, 0) for name, part in parts.items()}

    def _shares(self, state: CellState, change: Array) -> dict[str, Array]:
        plus, minus = (self._direction(name) * state[name]["w"] for name in self.members)
        before, after = (self._targets(state, plus - minus + c) for c in (0, change))
        return {name: after[name] - before[name] for name in before}

    def _gate(self, number: Array | int) -> Gate:
        """Return the gate that lets up pulses reach device 0, `plus`, and down pulses device 1."""
        is_plus = jnp.equal(number, 0)
        return Gate(
            is_plus, jnp.where(is_plus, self._direction("plus"), self._direction("minus")) > 0
        )

    def _send(
        self, seed: Array, fixed: CellParameters, state: CellState, drive: Drive
    ) -> CellState:
        def write(
            seed: Array,
            device: Device,
            parameters: DeviceArrays,
            state: DeviceArrays,
            number: Array | int,
        ) -> DeviceArrays:
            return send(
                seed, device, parameters, state, drive, self.nominal_step, self._gate(number)
            )

        return self._each_numbered(write, seed, fixed, state)

    def _finish(
        self,
        seed: Array,
        fixed: CellParameters,
        state: CellState,
        layout: Layout,
        rows: Array,
        batches: Array,
    ) -> CellState:
        if not self.refresh_period or state.since_refresh is None:
            return state
        elapsed = state.since_refresh + (rows if self.refresh_unit == "rows" else batches)
        return when(
            elapsed >= self.refresh_period,
            lambda state: self._refresh(seed, fixed, state, layout),
            dataclasses.replace(state, since_refresh=elapsed % self.refresh_period),
        )

    def _refresh(
        self, seed: Array, fixed: CellParameters, state: CellState, layout: Layout
    ) -> CellState:
        """Reset the pairs that are nearly full, and write their differences back."""
        lines = Selection.all(layout, INPUTS)

        def reading(name: str) -> Array:
            w = self._direction(name) * physics.apparent(state[name])
            return read_lines(prng.fork(seed, "read", name), w, lines, self.refresh_io, layout)

        plus, minus = map(reading, self.members)
        is_full = jnp.maximum(plus, minus) > self.refresh_high * self.device.w_max
        is_full &= jnp.minimum(plus, minus) > self.refresh_low * self.device.w_max
        is_full &= layout.to_tiles(jnp.ones(layout.shape, bool))

        def write(
            seed: Array,
            device: Device,
            parameters: DeviceArrays,
            state: DeviceArrays,
            number: Array | int,
        ) -> DeviceArrays:
            empty = physics.reset(prng.fork(seed, "reset"), device, parameters, state)
            is_written = is_full & ((plus > minus) == (number == 0))
            values = jnp.where(is_written, plus - minus, 0)
            trains = prng.fork(seed, "trains")
            drive = LineWrite(trains, self.refresh_pulses, INPUTS, values, 1.0, lines.order)
            state = choose(is_full, empty, state)
            return send(
                seed, device, parameters, state, drive, self.nominal_step, self._gate(number)
            )

        return when(
            is_full.any(), lambda state: self._each_numbered(write, seed, fixed, state), state
        )

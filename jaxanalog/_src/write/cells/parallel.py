"""Several devices whose values add up to a weight."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.frozen_config import required, setting
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.hardware.devices.device import Device, Own, check_device
from jaxanalog._src.hardware.devices.physics import apparent
from jaxanalog._src.write.cells.cell import Cell, counter
from jaxanalog._src.write.pulses.drives import Drive
from jaxanalog._src.write.pulses.engine import send


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class _OneWritten(Cell):
    """A sum of devices, of which only the one named `_written` changes."""

    @property
    def _written(self) -> str:
        return next(iter(self.members))

    def _targets(self, state: Tree, w: Array) -> Own:
        others = {k: gain for k, (_, gain) in self.members.items() if k != self._written}
        rest = sum(gain * apparent(state[name]) for name, gain in others.items())
        return {self._written: (w - rest) / self.members[self._written][1]}

    def _shares(self, state: Tree, change: Array) -> Own:
        return {self._written: change / self.members[self._written][1]}

    def _send(self, seed: Array, fixed: Tree, state: Tree, drive: Drive) -> Tree:
        name, (device, _) = self._written, self.members[self._written]
        return state | {
            name: send(seed, device, fixed[name], state[name], drive, self.nominal_step)
        }


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ReferencePair(_OneWritten):
    """A device that is written, less a reference device that is not.

    The reference starts at zero, and can decay, drift and be reset like any device. Set it with
    `ja.probe.set_hidden`. Source: Kim et al., "Zero-shifting technique for deep neural network
    training on resistive cross-point arrays", arXiv:1907.10228 (2019).

    Attributes:
        device: The device that gets the pulses.
        reference: The other one. By default it is of the same kind.
    """

    device: Device = required(check_device)
    reference: Device | None = setting(None, check_device)

    @property
    def members(self) -> dict[str, tuple[Device, float]]:
        return {"device": (self.device, 1), "reference": (self.reference or self.device, -1)}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Parallel(_OneWritten):
    """Several devices, which add up to the weight with a gain each.

    Trains are planned for the mean of the devices' nominal steps. So with `n` devices at the
    default gains, writing only one at a time learns at `1 / n` of the rate. Source: Boybat et al.,
    Nat. Commun. 9, 2514 (2018), in the form that aihwkit 1.2 gives it.

    Attributes:
        devices: The devices, which may differ.
        gains: One for each. By default the weight is their mean.
        choice: Which get a row's pulses: "all", each in turn ("sequential"), one that each tile
            picks at "random", or a "fixed" one.
        first: The number of the fixed device, or of the first in turn.
    """

    devices: tuple[Device, ...] = required(checks.several, each=check_device)
    gains: tuple[float, ...] | None = setting(None, checks.several, each=checks.number)
    choice: Literal["all", "sequential", "random", "fixed"] = setting(
        "all", checks.choice, options=("all", "sequential", "random", "fixed")
    )
    first: int = setting(0, checks.integer, at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        count = len(self.devices)
        checks.integer("first", self.first, at_least=0, at_most=count - 1)
        has_first = self.choice in ("sequential", "fixed")
        self._refuse_idle("first", "choice='sequential' or 'fixed'", has_first)
        if self.gains is None:
            return
        if len(self.gains) != count:
            raise ValueError(f"gains is {self.gains}, for {count} devices; give one gain for each")
        moves = [
            g * device.nominal_step for g, device in zip(self.gains, self.devices, strict=True)
        ]
        if (moves[self.first] if self.choice == "fixed" else sum(moves)) <= 0:
            raise ValueError(
                f"gains is {self.gains}, so up pulses do not raise the weight; give the written"
                " devices a positive gain"
            )

    @property
    def _is_sequential(self) -> bool:
        return self.choice == "sequential"

    @property
    def members(self) -> dict[str, tuple[Device, float]]:
        gains = self.gains or (1 / len(self.devices),) * len(self.devices)
        return {f"device{i}": pair for i, pair in enumerate(zip(self.devices, gains, strict=True))}

    @property
    def _written(self) -> str:
        return f"device{self.first}"

    def _initial(self, fixed: Tree, like: Array) -> Tree:
        turn = {"turn": counter(like) + self.first} if self.choice == "sequential" else {}
        return super()._initial(fixed, like) | turn

    def _targets(self, state: Tree, w: Array) -> Own:
        return super()._targets(state, w) if self.choice == "fixed" else self._shares(state, w)

    def _shares(self, state: Tree, change: Array) -> Own:
        if self.choice == "fixed":
            return super()._shares(state, change)
        gains = {name: gain for name, (_, gain) in self.members.items()}
        total = sum(map(abs, gains.values()))
        return {name: change / (total if gain >= 0 else -total) for name, gain in gains.items()}

    def _send(self, seed: Array, fixed: Tree, state: Tree, drive: Drive) -> Tree:
        if self.choice == "fixed":
            return super()._send(seed, fixed, state, drive)
        (tile, turn), count = drive.turns, len(self.devices)
        if self.choice == "sequential":
            chosen = (state["turn"] + turn) % count
        else:
            chosen = jnp.int32(count * prng.uniform(prng.fork(drive.seed, "pick"), tile, turn))

        def write(seed: Array, device: Device, own: Own, state: Own, number: Array) -> Own:
            own_drive = drive if self.choice == "all" else drive.times(chosen == number)
            return send(seed, device, own, state, own_drive, self.nominal_step)

        return self._each_numbered(write, seed, fixed, state)

    def _finish(
        self, seed: Array, fixed: Tree, state: Tree, layout: Layout, rows: Array, batches: Array
    ) -> Tree:
        if self.choice != "sequential":
            return state
        return state | {"turn": (state["turn"] + rows) % len(self.devices)}

"""An array of cells, as the algorithms see it."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree, choose
from jaxanalog._src.base.frozen_config import Config
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.hardware.devices.device import Device, Own
from jaxanalog._src.hardware.devices.sampling import sample
from jaxanalog._src.write.pulses.drives import Drive
from jaxanalog._src.write.pulses.engine import send


def counter(like: Array) -> Array:
    """Return a counter at zero, for weights like these.

    Which axes run over stacked layers is not known until an update, so a counter is stored with
    all axes but the last. During an update it is a scalar.
    """
    return jnp.zeros(like.shape[:-1], jnp.int32)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Cell(Config, abc.ABC):
    """The base of the cells. Its fixed parameters and its state have one entry for each device."""

    @property
    @abc.abstractmethod
    def members(self) -> dict[str, tuple[Device, float]]:
        """Each device by name, and the gain with which it adds to the weight."""

    @property
    def nominal_step(self) -> float:
        """The mean of the devices' nominal steps, whatever their gains."""
        steps = [device.nominal_step for device, _ in self.members.values()]
        return steps[0] if len(set(steps)) == 1 else sum(steps) / len(steps)

    @abc.abstractmethod
    def _targets(self, state: Tree, w: Array) -> Own:
        """Return the value of each device that setting the weights writes."""

    @abc.abstractmethod
    def _shares(self, state: Tree, change: Array) -> Own:
        """Return how much each device moves when the weights change by a little."""

    @abc.abstractmethod
    def _send(self, seed: Array, fixed: Tree, state: Tree, drive: Drive) -> Tree:
        """Return the state after a drive."""

    def _finish(
        self, seed: Array, fixed: Tree, state: Tree, layout: Layout, rows: Array, batches: Array
    ) -> Tree:
        """Return the state once so many rows or lines, in so many batches, have been written."""
        return state

    @property
    def _is_sequential(self) -> bool:
        """Whether the devices take turns at being written."""
        return False

    @property
    def _rows_between_stops(self) -> int | None:
        """The period at which `_finish` must be called within a batch, if it must."""
        return None

    def _rows_to_stop(self, state: Tree) -> Array:
        """Return the rows that are left of that period."""
        raise NotImplementedError

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Tree:
        return {
            name: sample(device, jax.random.fold_in(key, i), shape)
            for i, (name, (device, _)) in enumerate(self.members.items())
        }

    def _initial(self, fixed: Tree, like: Array) -> Tree:
        """Return the state of new devices, each as near zero as it can be."""
        return {
            name: physics.assigned(
                None, device, fixed[name], physics.initial(device, like), jnp.zeros_like(like)
            )
            for name, (device, _) in self.members.items()
        }

    def _weights(self, state: Tree) -> Array:
        first, *rest = (
            gain * physics.apparent(state[name]) for name, (_, gain) in self.members.items()
        )
        return sum(rest, first)

    def _assign(self, seed: Array | None, fixed: Tree, state: Tree, w: Array) -> Tree:
        """Set the weights. Without a seed there is no write noise."""
        state = dict(state)
        for name, target in self._targets(state, w).items():
            own_seed = None if seed is None else prng.fork(seed, name)
            device, _ = self.members[name]
            state[name] = physics.assigned(own_seed, device, fixed[name], state[name], target)
        return state

    def _shift(self, fixed: Tree, state: Tree, change: Array) -> Tree:
        """Move the weights exactly, as far as the bounds allow, and leave all else alone."""
        return state | {
            name: state[name] | {"w": physics.confine(state[name]["w"] + share, fixed[name])}
            for name, share in self._shares(state, change).items()
        }

    def _adopt(self, fixed: Tree, state: Tree, w: Array) -> Tree:
        """Return the state that reads as `w`, which the user or rounding may have changed.

        A change of less than a step moves the devices. A larger one sets them anew.
        """
        change = w - self._weights(state)
        is_small = jnp.abs(change) < self.nominal_step
        return choose(
            is_small, self._shift(fixed, state, change), self._assign(None, fixed, state, w)
        )

    def _stored(self, state: Tree) -> Tree:
        """Return the state without what `_adopt` can take from the weights."""
        return state

    def _each(
        self, change: Callable[..., Own], seed: Array, fixed: Tree, state: Tree, *more: Any
    ) -> Tree:
        """Apply `change(seed, device, own, state, *more)` to each device."""
        return state | {
            name: change(prng.fork(seed, name), device, fixed[name], state[name], *more)
            for name, (device, _) in self.members.items()
        }

    def _each_numbered(
        self, change: Callable[..., Own], seed: Array, fixed: Tree, state: Tree
    ) -> Tree:
        """Like `_each` with the device's number last, compiled once if all devices are alike."""
        names, devices = list(self.members), [device for device, _ in self.members.values()]

        def one(device: Device, own: Own, state: Own, number: Any) -> Own:
            return change(prng.fork(seed, number), device, own, state, number)

        if len(set(devices)) > 1:
            return state | {
                name: one(devices[i], fixed[name], state[name], i) for i, name in enumerate(names)
            }
        parts = [(fixed[name], state[name], jnp.int32(i)) for i, name in enumerate(names)]
        stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *parts)
        new = lax.map(lambda part: one(devices[0], *part), stacked)
        return state | {name: {k: a[i] for k, a in new.items()} for i, name in enumerate(names)}


ONLY = "only"
"""The name of the device in a cell of one. Users' names for hidden state leave it out."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Single(Cell):
    """One device for each weight."""

    device: Device

    @property
    def members(self) -> dict[str, tuple[Device, float]]:
        return {ONLY: (self.device, 1)}

    def _targets(self, state: Tree, w: Array) -> Own:
        return {ONLY: w}

    def _shares(self, state: Tree, change: Array) -> Own:
        return {ONLY: change}

    def _send(self, seed: Array, fixed: Tree, state: Tree, drive: Drive) -> Tree:
        return {ONLY: send(seed, self.device, fixed[ONLY], state[ONLY], drive, self.nominal_step)}

    def _adopt(self, fixed: Tree, state: Tree, w: Array) -> Tree:
        if self.device.write_noise:
            return super()._adopt(fixed, state, w)
        return self._assign(None, fixed, state, w)

    def _stored(self, state: Tree) -> Tree:
        if self.device.write_noise:
            return state
        return {ONLY: {name: a for name, a in state[ONLY].items() if name != "w"}}


def as_cell(device: Device | Cell) -> Cell:
    """Return a cell as it is, and a device as a cell of one."""
    return device if isinstance(device, Cell) else Single(device=device)


def check_cell(name: str, value: Any) -> Device | Cell:
    """Return `value` if it is a device or a cell."""
    example = "a device or a cell, such as ja.presets.gokmen_vlasov or ja.devices.SoftBounds()"
    return checks.instance(name, value, kind=Device | Cell, example=example)  # type: ignore[arg-type]

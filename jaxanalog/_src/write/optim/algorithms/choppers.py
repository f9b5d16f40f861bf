"""Choppers: signs on the fast array's lines, which are undone when it is read."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.read.line_selection import across
from jaxanalog._src.write.optim.algorithms.segments import FAST, Visit
from jaxanalog._src.write.optim.algorithms.ttv2 import TTv2
from jaxanalog._src.write.pulses.drives import Batch

CHOPPERS = ("chopper", "cross_chopper")
"""The signs of the lines that transfers read, and of the lines that cross them."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Chopping(TTv2):
    """The base of the rules with choppers. Each device is stored with its line's sign."""

    chop_probability: float | None = setting(None, checks.number, at_least=0, at_most=1)
    chop_period: int | None = setting(None, checks.integer, at_least=2, at_most=2**16)

    @property
    def _sweeps_per_cycle(self) -> int:
        return self.chop_period or 1

    @property
    def _chance(self) -> float | None:
        """The probability of a flip after any read."""
        return self.chop_probability

    def extras(self, like: Array) -> Tree:
        return super().extras(like) | {"chopper": jnp.ones(like.shape, jnp.int8)}

    def sign(self, state: Tree, name: str) -> Array:
        return state["chopper"] * state.get("cross_chopper", 1)

    def _sides(self, state: Tree) -> list[tuple[str, int]]:
        sides = zip(CHOPPERS, (self._axis, across(self._axis)), strict=True)
        return [(name, axis) for name, axis in sides if name in state]

    def rated(self, state: Tree, batch: Batch, rate: Array) -> tuple[Tree, Batch]:
        # A line has one sign. If a user has set several, its first device's counts.
        signs = {
            name: jnp.broadcast_to(first_devices(state[name], axis), state[name].shape)
            for name, axis in self._sides(state)
        }
        return super().rated(state | signs, batch, rate)

    def chopped(self, state: Tree, batch: Batch) -> Batch:
        for name, axis in self._sides(state):
            signs = first_devices(state[name], axis).transpose(0, 2, 3, 1, 4)
            batch = batch.lines_times(axis, signs.reshape(*signs.shape[:3], 1, -1))
        return batch

    def signs(self, state: Tree, visit: Visit) -> Array:
        """Return the signs of the devices that a visit reads."""
        return self.sign(
            visit.lines.take({name: state[name] for name, _ in self._sides(state)}), FAST
        )

    def flipped(self, seed: Array, state: Tree, visit: Visit) -> tuple[Tree, Array]:
        """Return the state after the lines that were read have had their chance, and which flip."""
        signs = visit.lines.take(state["chopper"])
        flips = jnp.zeros_like(visit.lines.due)
        if self.chop_period:
            flips |= visit.sweep % self.chop_period == self.chop_period - 1
        if self._chance:
            draws = prng.uniform_like(prng.fork(seed, "chop"), first_devices(signs, self._axis))
            flips |= draws < self._chance
        new = visit.lines.put(state["chopper"], jnp.where(flips, -signs, signs))
        return state | {"chopper": new}, flips


def first_devices(a: Array, axis: int) -> Array:
    """Return the first device of each line of one kind."""
    return lax.slice_in_dim(a, 0, 1, axis=across(axis))

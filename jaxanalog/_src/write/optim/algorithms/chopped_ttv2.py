"""TTv2 with choppers."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read.line_selection import across
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.optim.algorithms.choppers import Chopping, first_devices
from jaxanalog._src.write.optim.algorithms.segments import Visit
from jaxanalog._src.write.optim.transformation import Transformation, in_memory, make_rule


def chopped_ttv2(
    learning_rate: optax.ScalarOrSchedule,
    device: Device | Cell,
    *,
    key: Array,
    device_key: Array | None = None,
    digital: optax.GradientTransformation | None = None,
    **settings: Any,
) -> Transformation:
    """TTv2 whose lines change sign now and then, so that an offset in the fast array cancels.

    A line's inputs are multiplied by its chopper on their way to the fast array, and so are its
    readings on their way to the buffer. The gradient keeps its sign, and an offset alternates.
    Source: Rasch et al., Nat. Commun. 15, 7133 (2024). `ttv2` has the other settings.

    Keyword Args:
        chop_probability: The chance that a line's sign flips after it has been read; 0.1, unless
            `chop_period` is given.
        chop_period: Flip each sign after every so many of its reads; None.
        cross_chop_probability: The chance that each line that crosses those flips after a sweep of
            its tile; None.
    """
    rule = make_rule(ChoppedTTv2, device, settings)
    return in_memory(rule, learning_rate, key, device_key, digital)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ChoppedTTv2(Chopping):
    """The rule of `chopped_ttv2`."""

    cross_chop_probability: float | None = setting(None, checks.number, at_least=0, at_most=1)

    @property
    def _chance(self) -> float | None:
        is_unset = self.chop_probability is None and self.chop_period is None
        return 0.1 if is_unset else self.chop_probability

    def extras(self, like: Array) -> Tree:
        cross = {"cross_chopper": jnp.ones(like.shape, jnp.int8)}
        return super().extras(like) | (cross if self.cross_chop_probability else {})

    def convey(
        self, seed: Array, fixed: Tree, state: Tree, visit: Visit, reading: Array
    ) -> tuple[Tree, Array, float]:
        reading *= self.signs(state, visit)
        return super().convey(seed, fixed, self.flipped(seed, state, visit)[0], visit, reading)

    def after_sweeps(self, seed: Array, state: Tree, is_swept: Array) -> Tree:
        if not self.cross_chop_probability:
            return state
        signs = state["cross_chopper"]
        draws = prng.uniform_like(seed, first_devices(signs, across(self._axis)))
        flips = is_swept & (draws < self.cross_chop_probability)
        return state | {"cross_chopper": jnp.where(flips, -signs, signs)}

"""AGAD: analog gradient accumulation with a dynamic reference."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.optim.algorithms.choppers import Chopping
from jaxanalog._src.write.optim.algorithms.segments import FAST, Visit
from jaxanalog._src.write.optim.transformation import Transformation, in_memory, make_rule


def agad(
    learning_rate: optax.ScalarOrSchedule,
    device: Device | Cell,
    *,
    key: Array,
    device_key: Array | None = None,
    digital: optax.GradientTransformation | None = None,
    **settings: Any,
) -> Transformation:
    """Chopped TTv2 that measures the fast array's offset itself, and so needs no reference.

    It keeps a running mean of each device's readings. When a line's chopper flips, that mean
    becomes the baseline, and only the change since then goes to the buffer:

        H[line] <- H[line] + worth chopper (A[line] - baseline[line])

    `worth` is the factor in `ttv2`, which has the other settings. Nothing is written until a sweep
    after the first flip. Source: Rasch et al., Nat. Commun. 15, 7133 (2024).

    Keyword Args:
        chop_period: Each sign flips after every so many of its reads; 10.
        chop_probability: The chance that it flips after any other read; None.
        mean_turnover: The newest reading has the weight `mean_turnover / chop_period` in the
            running mean, or at most 1; 5.
        buffer_cap: The most that a write leaves in the buffer, in trains' lengths; None.
        average_readings: Divide by the number of reads since the last regular flip, up to
            `1 / step`, since the fast array has been adding up the gradient as well; False.
    """
    return in_memory(make_rule(Agad, device, settings), learning_rate, key, device_key, digital)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Agad(Chopping):
    """The rule of `agad`."""

    chop_period: int = setting(10, checks.integer, at_least=2, at_most=2**16)
    mean_turnover: float = setting(5.0, checks.number, above=0)
    buffer_cap: float | None = setting(None, checks.number, above=0)
    average_readings: bool = setting(False, checks.flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_idle("buffer_cap", "buffer_mode='subtract'", self.buffer_mode == "subtract")

    def extras(self, like: Array) -> Tree:
        means = {name: jnp.zeros_like(like) for name in ("running_mean", "baseline")}
        return super().extras(like) | means

    def convey(
        self, seed: Array, fixed: Tree, state: Tree, visit: Visit, reading: Array
    ) -> tuple[Tree, Array, float]:
        means = {name: state[name] for name in ("running_mean", "baseline")}
        old, worth = visit.lines.take(means), self.worth(visit)
        if self.average_readings:
            reads = visit.sweep % self.chop_period + 1
            worth /= jnp.minimum(reads, 1 / self.stages[FAST].cell.nominal_step)
        amount = self.signs(state, visit) * (reading - old["baseline"]) * worth
        state, pulses, rate = self.fill(state, visit, amount, self.buffer_cap)

        weight = min(self.mean_turnover / self.chop_period, 1)
        mean = old["running_mean"] + weight * (reading - old["running_mean"])
        state, flips = self.flipped(seed, state, visit)
        new = {"running_mean": mean, "baseline": jnp.where(flips, mean, old["baseline"])}
        pulses = jnp.where(visit.sweep > self.chop_period, pulses, 0)
        return state | visit.lines.put(means, new), pulses, rate

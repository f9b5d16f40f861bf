"""A digital buffer, which adds up noisy readings until they are worth a pulse."""

import dataclasses
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.write.optim.algorithms.segments import Visit, numbered
from jaxanalog._src.write.optim.algorithms.transfers import Transfers
from jaxanalog._src.write.pulses.pulse_config import Pulses, check_pulses

ONE_PULSE = Pulses(max_length=1, update_management=False, length_management=False)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Buffering(Transfers):
    """The base of the rules with buffers. `buffered_transfer` lists the settings.

    A buffer's content is in units of its threshold.
    """

    transfer_pulses: Pulses = setting(ONE_PULSE, check_pulses)
    threshold: float = setting(1.0, checks.number, above=0)
    buffer_mode: Literal["forget", "subtract", "none"] = setting(
        "forget", checks.choice, options=("forget", "subtract", "none")
    )
    buffer_momentum: float = setting(0.0, checks.number, at_least=0, at_most=1)
    write_scale: float = setting(1.0, checks.number, above=0)

    plans_with_length: ClassVar[tuple[str, ...]] = ("transfer_pulses",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_idle("buffer_momentum", "another buffer_mode", self.buffer_mode != "none")

    @property
    def _skips_empty_writes(self) -> bool:
        return True

    def extras(self, like: Array) -> Tree:
        links = range(len(self.stages) - 1 if self.buffer_mode != "none" else 0)
        return super().extras(like) | {numbered("buffer", j): jnp.zeros_like(like) for j in links}

    def gained_rate(self, visit: Visit) -> Array:
        """Return the transfer's rate, which makes up for the two arrays' gains if both have one."""
        source, target = (stage.gain for stage in list(self.stages.values())[visit.link :][:2])
        return visit.rate * (source / target if min(source, target) > 0 else 1)

    def fill(
        self, state: Tree, visit: Visit, amount: Array, cap: float | None = None
    ) -> tuple[Tree, Array, float]:
        """Add to a buffer, and take whole pulses out. Return what `convey` does."""
        name, limit = numbered("buffer", visit.link), self.transfer_pulses.max_length
        content = amount + (visit.lines.take(state[name]) if name in state else 0)
        pulses = jnp.clip(jnp.trunc(content), -limit, limit)
        if name in state:
            taken = content if self.buffer_mode == "forget" else pulses
            rest = content - (1 - self.buffer_momentum) * taken
            rest = jnp.clip(rest, -cap * limit, cap * limit) if cap else rest
            content = jnp.where(pulses == 0, content, rest).astype(state[name].dtype)
            state = state | {name: visit.lines.put(state[name], content)}
        target = list(self.stages.values())[visit.link + 1]
        return state, pulses, self.write_scale * target.cell.nominal_step

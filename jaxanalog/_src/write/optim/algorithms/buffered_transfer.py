"""Tiki-Taka with a digital buffer between its arrays."""

import dataclasses
from typing import Any

import optax
from jax import Array

from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.optim.algorithms.array_chain import Chain
from jaxanalog._src.write.optim.algorithms.digital_buffer import Buffering
from jaxanalog._src.write.optim.algorithms.segments import Visit
from jaxanalog._src.write.optim.transformation import Transformation, in_memory, make_rule


def buffered_transfer(
    learning_rate: optax.ScalarOrSchedule,
    device: Device | Cell,
    *,
    key: Array,
    device_key: Array | None = None,
    digital: optax.GradientTransformation | None = None,
    **settings: Any,
) -> Transformation:
    """Tiki-Taka in which readings add up in a buffer `H`, and only whole steps are written.

        H[line] <- H[line] + transfer_rate learning_rate A[line] / (threshold step)

    Where `|H| >= 1`, the slow array gets `trunc(H)` pulses, up to the length of the transfer's
    trains. `step` is its nominal step. Source: Gokmen, Front. Artif. Intell. 4, 699148 (2021).
    `tiki_taka` has the other settings; there is no `reset_probability`.

    Keyword Args:
        threshold: The content that is worth a pulse, in steps; 1.
        buffer_mode: A write empties the buffer ("forget"), or takes off its pulses ("subtract").
            With "none" each reading stands alone.
        buffer_momentum: The share of that amount that stays in the buffer after all; 0.
        write_scale: The pulses sent, on average, for each one taken from the buffer; 1.
        transfer_pulses: By default one slot, without management.
    """
    rule = make_rule(BufferedTransfer, device, settings)
    return in_memory(rule, learning_rate, key, device_key, digital)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class BufferedTransfer(Buffering, Chain):
    """The rule of `buffered_transfer`."""

    def convey(
        self, seed: Array, fixed: Tree, state: Tree, visit: Visit, reading: Array
    ) -> tuple[Tree, Array, float]:
        step = list(self.stages.values())[visit.link + 1].cell.nominal_step
        return self.fill(
            state, visit, reading * (self.gained_rate(visit) / (self.threshold * step))
        )

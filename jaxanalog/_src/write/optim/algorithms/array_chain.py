"""The settings of the transfer algorithms that can have more than two arrays."""

import dataclasses
from typing import Literal

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.write.cells.cell import Cell, check_cell
from jaxanalog._src.write.optim.algorithms.transfers import Transfers


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Chain(Transfers):
    """Each array is read into the next. `tiki_taka` lists the settings."""

    middle_devices: tuple[Device | Cell, ...] = setting(
        (), checks.several, each=check_cell, at_least_one=False
    )
    lines_per_transfer: int = setting(1, checks.integer, at_least=1, at_most=2**15)
    transfer_order: Literal["sequential", "random"] = setting(
        "sequential", checks.choice, options=("sequential", "random")
    )

    @property
    def _middle(self) -> tuple[Device | Cell, ...]:
        return self.middle_devices

    @property
    def _lines_at_once(self) -> int:
        return self.lines_per_transfer

    @property
    def _is_in_order(self) -> bool:
        return self.transfer_order == "sequential"

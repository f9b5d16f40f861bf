"""The settings of the transfer algorithms that can have more than two arrays."""

import dataclasses
from typing import Literal

from jaxanalog import _checks
from jaxanalog._config import setting
from jaxanalog.cells._cell import Cell, check_cell
from jaxanalog.devices._device import Device
from jaxanalog.optim._transfers import Transfers


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Chain(Transfers):
    """Each array is read into the next. `tiki_taka` lists the settings."""

    middle_devices: tuple[Device | Cell, ...] = setting(
        (), _checks.several, each=check_cell, at_least_one=False
    )
    lines_per_transfer: int = setting(1, _checks.integer, at_least=1, at_most=2**15)
    transfer_order: Literal["sequential", "random"] = setting(
        "sequential", _checks.choice, options=("sequential", "random")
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

"""Conductances against their targets, and against time."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxanalog._src.base import checks

LEAST_TIMES = 3


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MemoryData:
    """Readings of programmed devices, as columns of one length. `read_memory` makes one from files.

    Attributes:
        conductances: In microsiemens.
        targets: What each was programmed to, or NaN if that is not known.
        seconds: The time of each reading, or NaN for one just after programming.
        devices: A label for each reading's device. With None each reading is of another.
        notes: How they were read.

    >>> MemoryData([4.9, 5.2, 10.3], targets=[5, 5, 10])
    MemoryData(3 readings of 3 devices; 3 with a target and 0 with a time)
    """

    conductances: Any
    targets: Any = None
    seconds: Any = None
    devices: Sequence[Hashable] | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        count = np.size(self.conductances)
        if self.targets is None and self.seconds is None:
            raise ValueError("targets and seconds are both None; give either, or both")
        if self.seconds is not None and self.devices is None:
            raise ValueError("seconds is given without devices; say whose each reading is")
        for name in ("conductances", "targets", "seconds"):
            value = getattr(self, name)
            try:
                array = np.full(count, np.nan) if value is None else np.array(value, float)
            except (TypeError, ValueError):
                array = np.empty((0, 0))
            is_fine = (
                np.isfinite(array) if name == "conductances" else ~(np.isinf(array) | (array < 0))
            )
            if array.shape != (count,) or not is_fine.all():
                wanted = "" if name == "conductances" else " >= 0"
                raise ValueError(
                    f"{name} is {checks.describe(value)}; give {count} finite numbers{wanted}"
                )
            object.__setattr__(self, name, array)
        devices = tuple(range(count) if self.devices is None else self.devices)
        if len(devices) != count:
            raise ValueError(
                f"devices has {len(devices)} labels; give one for each of the {count} readings"
            )
        object.__setattr__(self, "devices", devices)

    def _owners(self) -> np.ndarray:
        """Return the number of each reading's device."""
        numbers = {label: number for number, label in enumerate(dict.fromkeys(self.devices or ()))}
        return np.array([numbers[label] for label in self.devices or ()], int)

    def _firsts(self, among: np.ndarray) -> np.ndarray:
        """Return the position of each device's first reading, among those that a mask keeps."""
        order = np.lexsort((np.nan_to_num(self.seconds, nan=-1), owners := self._owners()))
        order = order[among[order]]
        return order[np.diff(owners[order], prepend=-1) != 0]

    def __repr__(self) -> str:
        targets, times = (np.isfinite(column).sum() for column in (self.targets, self.seconds))
        devices = len(set(self.devices or ()))
        return (
            f"MemoryData({len(self.conductances):,} readings of {devices:,}"
            f" device{'s' * (devices != 1)}; {targets:,} with a target and {times:,} with a time)"
        )

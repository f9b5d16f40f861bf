"""Energy, latency and area, as a cost table estimates them."""

import dataclasses
import math
from typing import Any, NamedTuple

from jaxanalog._src.base import checks
from jaxanalog._src.base.text_table import as_html, as_text, printable

_PREFIXES = dict(zip(range(-6, 1), ["a", "f", "p", "n", "µ", "m", ""], strict=True))


class Cost(NamedTuple):
    """Joules, seconds and square metres."""

    energy: Any
    latency: Any
    area: Any

    def texts(self) -> list[str]:
        """Return the three with their units."""
        if not all(isinstance(value, int | float) for value in self):
            return list(map(checks.describe, self))
        area = f"{self.area * 1e6:.3g} mm²" if self.area >= 1e-9 else f"{self.area * 1e12:.3g} µm²"
        return [_prefixed(self.energy, "J"), _prefixed(self.latency, "s"), area]


def _prefixed(value: float, unit: str) -> str:
    value = float(f"{value:.3g}")
    power = min(max(math.floor(math.log10(value) / 3), -6), 0) if 0 < value < math.inf else 0
    return f"{value / 1000.0**power:.3g} {_PREFIXES[power]}{unit}"


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """An estimate from counts, not a simulation of the circuits. It prints as a table.

    Attributes:
        layers: Each layer's `energy`, `latency` and `area`.
        source: That of the cost table.
    """

    layers: dict[str, Cost]
    source: str

    @property
    def energy(self) -> Any:
        """In joules."""
        return sum(cost.energy for cost in self.layers.values())

    @property
    def latency(self) -> Any:
        """In seconds, if layers and rows take turns."""
        return sum(cost.latency for cost in self.layers.values())

    @property
    def area(self) -> Any:
        """In square metres."""
        return sum(cost.area for cost in self.layers.values())

    @property
    def _total(self) -> Cost:
        return Cost(self.energy, self.latency, self.area)

    def _content(self) -> tuple[list[list[str]], tuple[str, ...]]:
        rows = (self.layers | {"total": self._total}).items()
        cells = [[path or "(model)", *cost.texts()] for path, cost in rows]
        return [["layer", *Cost._fields], *cells], (caveat(self.source),)

    def __repr__(self) -> str:
        cells, notes = self._content()
        return "\n".join([as_text(cells, left=(0,)), "", *notes])

    def _repr_html_(self) -> str:
        return as_html(*self._content())


def caveat(source: str) -> str:
    """Return the note that goes under any table of costs."""
    return f"Costs are an estimate from counts. Their table: {printable(source)}"

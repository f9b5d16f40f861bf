"""The result of `ja.summary`."""

import dataclasses
from typing import Any, NamedTuple

from jaxanalog._src.analysis.costs.cost_estimate import Cost, Estimate, caveat
from jaxanalog._src.base.text_table import as_html, as_text
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.tile import presets


class Row(NamedTuple):
    """An analog layer, or a digital weight matrix. Stacked layers are counted together.

    Attributes:
        shape: The kernel's.
        weights: Those on its tiles, with an analog bias, or the size of a digital matrix.
        tiles: Their number.
        area: The share of their cells that hold a weight. A tile without a size limit is as large
            as it needs to be.
        reads: The matrix-vector products of the whole layer for one input, if that is known.
        tile: Their config, or None if it is digital.
        memory: What it has been programmed into, if it has.
    """

    shape: tuple[int, ...]
    weights: int
    tiles: int = 0
    area: float | None = None
    reads: float | None = None
    tile: TileConfig | None = None
    memory: Memory | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A model's layers, and how much of it is analog. It prints as a table.

    Attributes:
        layers: A row for each, by path.
        parameters: The number of all the digital model's parameters.
        operations: The multiply-adds of all products and convolutions for one input, if known.
        analog_operations: Those on tiles.
        costs: The estimate for one input, if a cost table was given.
    """

    layers: dict[str, Row]
    parameters: int
    operations: float | None
    analog_operations: float | None
    costs: Estimate | None = None

    @property
    def tiles(self) -> int:
        """The number of tiles."""
        return sum(row.tiles for row in self.layers.values())

    @property
    def analog_weight_share(self) -> float:
        """The share of the parameters that lie on tiles."""
        analog = sum(row.weights for row in self.layers.values() if row.tiles)
        return analog / self.parameters if self.parameters else 0.0

    @property
    def analog_operation_share(self) -> float | None:
        """The share of the multiply-adds that tiles make, if that is known."""
        if self.operations is None or self.analog_operations is None:
            return None
        return self.analog_operations / self.operations if self.operations else 0.0

    def _content(self) -> tuple[list[list[str]], tuple[str, ...]]:
        known = {getattr(presets, name): name for name in presets.__all__} | {TileConfig(): "ideal"}
        legend: dict[Any, str] = {}

        def label(part: Any) -> str:
            noun = "tile" if isinstance(part, TileConfig) else "memory"
            return known.get(part) or legend.setdefault(part, f"{noun} {len(legend) + 1}")

        cells = [["layer", "shape", "tiles", "area used", "reads per input", "hardware"]]
        for name, row in self.layers.items():
            numbers = [
                f"{row.tiles:,}" if row.tiles else "",
                "" if row.area is None else f"{row.area:.1%}",
                "" if row.reads is None else f"{row.reads:,.10g}",
            ]
            hardware = ", ".join(label(part) for part in (row.tile, row.memory) if part)
            cells.append(
                [name or "(model)", "x".join(map(str, row.shape)), *numbers, hardware or "digital"]
            )
        share = self.analog_operation_share
        operations = (
            "Pass example inputs to count reads and operations."
            if share is None
            else f"Analog operations: {share:.1%} of {self.operations:,.0f} multiply-adds an input."
        )
        weights = (
            f"Analog weights: {self.analog_weight_share:.1%} of {self.parameters:,} parameters."
            f" Tiles: {self.tiles:,}."
        )
        notes = [weights, operations]
        if self.costs:
            cells[0] += Cost._fields
            for line, name in zip(cells[1:], self.layers, strict=True):
                line += self.costs.layers[name].texts() if name in self.costs.layers else [""] * 3
            energy, latency, area = self.costs._total.texts()
            notes += [
                f"For an input, with any digital products: {energy} and {latency}, on {area}.",
                caveat(self.costs.source),
            ]
        return cells, (*notes, *(f"{name}: {part!r}" for part, name in legend.items()))

    def __repr__(self) -> str:
        cells, notes = self._content()
        return "\n".join([as_text(cells, left=(0, 5)), "", *notes])

    def _repr_html_(self) -> str:
        return as_html(*self._content())

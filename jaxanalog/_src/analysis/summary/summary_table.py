"""The result of `ja.summary`."""

import dataclasses
from typing import NamedTuple

from jaxanalog._src.analysis.costs.cost_table import Cost, Estimate, caveat, total_of
from jaxanalog._src.base.text_table import as_html, as_text
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.read.tile_config import TileConfig
from jaxanalog._src.tile import presets


class Row(NamedTuple):
    """An analog layer, or a digital weight matrix. Stacked layers are counted together.

    Attributes:
        shape: The shape of the kernel.
        weights: The weights on the layer's tiles, with an analog bias, or in a digital matrix.
        tiles: The number of tiles.
        area: The share of the tiles' cells that hold a weight. A tile without a size limit is as
            large as it needs to be.
        reads: The matrix-vector products of the whole layer for one input, if that is known.
        tile: The config of the tiles, or None for a digital matrix.
        memory: The memory that the layer has been programmed into, if any.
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
    """The result of `ja.summary`: a model's layers, and its analog share. It prints as a table.

        analog_weight_share = weights on tiles / parameters
        analog_operation_share = analog_operations / operations

    Attributes:
        layers: A row for each layer, by path, with its `shape`, `weights`, `tiles`, `area`,
            `reads`, `tile` and `memory`.
        parameters: The number of all the digital model's parameters.
        operations: The multiply-adds of all products and convolutions for one input, if known.
        analog_operations: The multiply-adds that tiles make for one input, if known.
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
        """Return the table's cells and its notes, which spell out hardware that is no preset."""
        known = {getattr(presets, name): name for name in presets.__all__} | {TileConfig(): "ideal"}
        legend: dict[TileConfig | Memory, str] = {}

        def label(part: TileConfig | Memory) -> str:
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
            energy, latency, area = total_of(self.costs).texts()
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

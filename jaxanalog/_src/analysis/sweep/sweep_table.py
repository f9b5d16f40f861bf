"""The result of a sweep."""

import dataclasses
from typing import Any

import numpy as np
from scipy import special

from jaxanalog._src.base.column_table import Columns


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SweepTable(Columns):
    """A row for each point of a sweep, and for each metric if there are several.

    Its columns are the fields that were swept, "seconds" and "metric" where they apply, and then
    "mean", "low", "high", "std" and "chips". `table[name]` is one of them, as an array.

    Attributes:
        labels: The columns that say which point a row is.
        samples: Each chip's result, `[rows, chips]`.
        confidence: That of the interval for the mean, from "low" to "high", by Student's t. With
            one chip it is NaN.
        costs: The last columns, if a cost table was given: the means of "energy" in joules,
            "latency" in seconds and "area" in square metres.
    """

    labels: dict[str, list[Any]]
    samples: np.ndarray
    confidence: float
    costs: dict[str, list[float]] = dataclasses.field(default_factory=dict, kw_only=True)

    @property
    def columns(self) -> dict[str, list[Any]]:
        """All columns by name."""
        chips, mean = self.samples.shape[1], self.samples.mean(1)
        std = self.samples.std(1, ddof=1) if chips > 1 else np.full_like(mean, np.nan)
        half = special.stdtrit(chips - 1, (1 + self.confidence) / 2) * std / np.sqrt(chips)
        found = {"mean": mean, "low": mean - half, "high": mean + half, "std": std}
        numbers = {name: values.tolist() for name, values in found.items()}
        return self.labels | numbers | {"chips": [chips] * len(mean)} | self.costs

    @property
    def _notes(self) -> tuple[str, ...]:
        units = "Energy (J) and latency (s), for one row of any data, and area (m²)"
        return (f"{units} are an estimate from counts.",) if self.costs else ()

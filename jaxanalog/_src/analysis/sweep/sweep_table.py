"""The result of a sweep."""

import dataclasses

import numpy as np
from scipy import special

from jaxanalog._src.base.text_table import Columns


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SweepTable(Columns):
    """The result of `ja.sweep`: a row for each point, and for each metric if there are several.

    Its columns are the fields that were swept, "seconds" and "metric" where they apply, and then
    "mean", "low", "high", "std" and "chips", in the metric's units. `table[name]` returns a column
    as an array. The interval for the mean is Student's, and is NaN for a single chip:

        low, high = mean -+ t((1 + confidence) / 2, chips - 1) * std / sqrt(chips)

    Attributes:
        labels: The columns that say which point a row is.
        samples: Each chip's result, `[rows, chips]`.
        confidence: The confidence level of the interval from "low" to "high".
        costs: The last columns, if a cost table was given: the means of "energy" in joules,
            "latency" in seconds and "area" in square metres.

    >>> SweepTable({"seconds": [60]}, np.array([[0.8, 0.9, 1.0]]), 0.95)
    seconds  mean      low    high  std  chips
         60   0.9  0.65159  1.1484  0.1      3
    """

    labels: dict[str, list[object]]
    samples: np.ndarray
    confidence: float
    costs: dict[str, list[float]] = dataclasses.field(default_factory=dict, kw_only=True)

    @property
    def columns(self) -> dict[str, list[object]]:
        """All columns by name."""
        chips, mean = self.samples.shape[1], self.samples.mean(1)
        std = self.samples.std(1, ddof=1) if chips > 1 else np.full_like(mean, np.nan)
        reach = special.stdtrit(chips - 1, (1 + self.confidence) / 2) * std / np.sqrt(chips)
        statistics = {"mean": mean, "low": mean - reach, "high": mean + reach, "std": std}
        return {
            **self.labels,
            **{name: values.tolist() for name, values in statistics.items()},
            "chips": [chips] * len(mean),
            **{name: list(values) for name, values in self.costs.items()},
        }

    @property
    def _notes(self) -> tuple[str, ...]:
        units = "Energy (J) and latency (s), for one row of any data, and area (m²)"
        return (f"{units} are an estimate from counts.",) if self.costs else ()

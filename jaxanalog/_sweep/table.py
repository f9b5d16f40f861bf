"""The result of a sweep."""

import csv
import dataclasses
import os
from typing import Any

import numpy as np
from scipy import special

from jaxanalog import _checks
from jaxanalog._tables import as_html, as_text


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SweepTable:
    """A row for each point of a sweep, and for each metric if there are several.

    Its columns are the fields that were swept, "seconds" and "metric" where they apply, and then
    "mean", "low", "high", "std" and "chips". `table[name]` is one of them, as an array.

    Attributes:
        labels: The columns that say which point a row is.
        samples: Each chip's result, `[rows, chips]`.
        confidence: That of the interval for the mean, from "low" to "high", by Student's t. With
            one chip it is NaN.
    """

    labels: dict[str, list[Any]]
    samples: np.ndarray
    confidence: float

    @property
    def columns(self) -> dict[str, list[Any]]:
        """All columns by name."""
        chips, mean = self.samples.shape[1], self.samples.mean(1)
        std = self.samples.std(1, ddof=1) if chips > 1 else np.full_like(mean, np.nan)
        half = special.stdtrit(chips - 1, (1 + self.confidence) / 2) * std / np.sqrt(chips)
        found = {"mean": mean, "low": mean - half, "high": mean + half, "std": std}
        numbers = {name: values.tolist() for name, values in found.items()}
        return self.labels | numbers | {"chips": [chips] * len(self)}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, name: str) -> np.ndarray:
        values = self.columns[_checks.choice("name", name, options=list(self.columns))]
        if all(isinstance(value, int | float) for value in values):
            return np.array(values)
        return np.fromiter(values, object)

    def to_pandas(self) -> Any:
        """Return a `pandas.DataFrame`."""
        try:
            import pandas
        except ImportError:
            raise ImportError("to_pandas needs pandas; pip install pandas, or use to_csv") from None
        return pandas.DataFrame(self.columns)

    def to_csv(self, path: str | os.PathLike) -> None:
        """Write the table, with a header. A setting of None is written as "none"."""
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(self._cells(""))

    def _cells(self, digits: str = ".5g") -> list[list[str]]:
        def text(value: Any) -> str:
            if isinstance(value, float):
                return (
                    f"{value:.0f}"
                    if value.is_integer() and abs(value) < 1e15
                    else format(value, digits)
                )
            return "none" if value is None else str(value)

        rows = zip(*self.columns.values(), strict=True)
        return [list(self.columns), *([text(value) for value in row] for row in rows)]

    def __repr__(self) -> str:
        return as_text(self._cells())

    def _repr_html_(self) -> str:
        return as_html(self._cells())

"""Fitted values with their intervals."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special


class Estimate(NamedTuple):
    """A fitted value, its 95 % interval from `low` to `high`, and its unit."""

    value: float
    low: float
    high: float
    unit: str

    def times(self, factor: float, plus: float = 0) -> "Estimate":
        """Return it in another scale."""
        value, low, high = (float(plus + factor * number) for number in self[:3])
        return Estimate(value, low, high, self.unit)


def mean_of(values: np.ndarray, unit: str) -> Estimate:
    """Return the mean of independent values, with Student's interval."""
    mean, count = float(values.mean()), len(values)
    reach = float(student(count) * values.std(ddof=1) / count**0.5) if count > 1 else np.inf
    return Estimate(mean, mean - reach, mean + reach, unit)


def student(count: int) -> float:
    """Return the standard errors that a 95 % interval reaches, for a mean of so many values."""
    return special.stdtrit(count - 1, 0.975)


def deviation_of(squares: float, freedom: float, error: float, unit: str) -> Estimate:
    """Return a standard deviation from a sum of squares, less the variance that `error` adds."""
    if freedom < 1:
        return Estimate(0.0, 0.0, np.inf, unit)
    divisors = np.array([freedom, *special.chdtri(freedom, [0.025, 0.975])])
    value, low, high = np.sqrt(np.maximum(squares / divisors - error, 0)).tolist()
    return Estimate(value, low, high, unit)


def rounded(value: float) -> float:
    """Return a value as a file keeps it. More digits would depend on the machine."""
    return float(f"{value:.5g}") + 0.0


def cells(estimates: Mapping[str, Estimate]) -> list[list[str]]:
    """Return a table of estimates."""
    rows = [
        [name, f"{value:.4g}", f"{low:.4g} to {high:.4g}", unit]
        for name, (value, low, high, unit) in estimates.items()
    ]
    return [["quantity", "value", "95 % interval", "unit"], *rows]

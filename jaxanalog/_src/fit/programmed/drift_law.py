"""A power law of time through each device's readings."""

import dataclasses

import numpy as np
import scipy

from jaxanalog._src.fit import outliers
from jaxanalog._src.fit.intervals import deviation_of, mean_of
from jaxanalog._src.fit.programmed import level_bins
from jaxanalog._src.fit.programmed.level_bins import Tables

_SURE = 1e-4
"""The chance with which noise alone moves the onset from the first reading's time."""


@dataclasses.dataclass(frozen=True)
class Drift:
    """A straight line through each device's `log g` against `log(1 + (t - start) / onset)`.

    Attributes:
        start: The time of the earliest reading.
        onset: The time after which the power law takes hold.
        first: Each device's conductance at `start`.
        exponent: Each device's exponent.
        leverage: The sum of the squares of each device's abscissas, about their mean.
        owner: Each reading's device.
        residuals: Each reading's distance from its line.
        influence: The share of each reading's own error that its line takes up.
        others: The lines at both ends of the onset's 95 % interval, if that was fitted.
    """

    start: float
    onset: float
    first: np.ndarray
    exponent: np.ndarray
    leverage: np.ndarray
    owner: np.ndarray
    residuals: np.ndarray
    influence: np.ndarray
    others: tuple["Drift", ...] = ()

    @classmethod
    def of(cls, g: np.ndarray, seconds: np.ndarray, labels: np.ndarray) -> "Drift":
        """Return the lines through some readings, each of the device with that label."""
        owner, start = np.unique(labels, return_inverse=True)[1], float(seconds.min())
        counts, y = np.bincount(owner), np.log(g)

        def mean(values: np.ndarray) -> np.ndarray:
            return np.bincount(owner, values) / counts

        def lines(onset: float) -> "Drift":
            x = np.log1p((seconds - start) / onset)
            dx, dy = x - mean(x)[owner], y - mean(y)[owner]
            slope, leverage = mean(dx * dy) / mean(dx**2), np.bincount(owner, dx**2)
            first, left = np.exp(mean(y) - slope * mean(x)), dy - slope[owner] * dx
            influence = 1 / counts[owner] + dx**2 / leverage[owner]
            return cls(start, onset, first, -slope, leverage, owner, left, influence)

        def squares(log: float) -> float:
            return float((lines(np.exp(log)).residuals ** 2).sum()) + 1e-18 * len(g)

        logs = np.linspace(
            np.log((seconds[seconds > start].min() - start) / 1000), np.log(np.ptp(seconds)), 25
        )
        near = int(np.argmin(list(map(squares, logs))))
        bounds = logs[[max(near - 1, 0), min(near + 1, len(logs) - 1)]]
        best = scipy.optimize.minimize_scalar(squares, bounds=bounds, method="bounded")
        freedom = len(g) - 2 * len(counts) - 1

        def excess(log: float, chance: float) -> float:
            """Return over 0 for an onset that an F test rejects."""
            if freedom < 1:
                return -1.0
            return (squares(log) / best.fun - 1) * freedom - scipy.stats.f.isf(chance, 1, freedom)

        # Where the clock began with the last pulse, the power law usually did too.
        if 0 < 2 * start < seconds.max() and excess(np.log(start), _SURE) <= 0:
            return lines(start)
        ends = [
            scipy.optimize.brentq(excess, best.x, end, (0.05,), 1e-3)
            if excess(end, 0.05) > 0
            else end
            for end in logs[[0, -1]]
        ]
        return dataclasses.replace(lines(np.exp(best.x)), others=tuple(map(lines, np.exp(ends))))

    def kept(self, seconds: np.ndarray) -> np.ndarray:
        """Return the share of its first conductance that each reading's line has left."""
        return (1 + (seconds - self.start) / self.onset) ** -self.exponent[self.owner]

    def spikes(self) -> np.ndarray:
        """Return each device's worst reading, if it is far beyond the errors at its level."""
        sizes = np.abs(self.residuals) / np.sqrt(np.maximum(1 - self.influence, 1e-9))
        worst, found = np.zeros(len(self.first)), np.zeros(len(sizes), bool)
        np.maximum.at(worst, self.owner, sizes)
        for devices in level_bins.groups(self.first):
            own = np.isin(self.owner, devices)
            found[own] = sizes[own] > max(15 * np.quantile(sizes[own], 0.75), 0.05)
        found &= sizes == worst[self.owner]
        return found & (len(set(self.owner[found])) <= outliers.allowed(len(sizes)))

    def tables(self, targets: np.ndarray) -> tuple[np.ndarray, Tables]:
        """Return the levels, and the estimates at each. Devices go by their targets, if known."""
        groups = level_bins.groups(targets if np.isfinite(targets).all() else self.first)
        groups.sort(key=lambda own: self.first[own].mean())
        squares, freedom = np.bincount(self.owner, self.residuals**2), np.bincount(self.owner) - 2
        found: Tables = {}
        for own in groups:
            noise = deviation_of(squares[own].sum(), freedom[own].sum(), 0, "share, per read")
            error = noise.value**2 * np.mean(1 / self.leverage[own])
            exponent = mean_of(self.exponent[own], "")
            # A later onset goes with a larger exponent, so the onset's doubt is the exponent's too.
            shifts = [0, *(other.exponent[own].mean() - exponent.value for other in self.others)]
            entries = {
                "exponent": exponent._replace(
                    low=exponent.value
                    - float(np.hypot(exponent.value - exponent.low, min(shifts))),
                    high=exponent.value
                    + float(np.hypot(exponent.high - exponent.value, max(shifts))),
                ),
                "exponent_deviation": level_bins.spread(
                    self.first[own], self.exponent[own], error, "between devices"
                ),
                "read_noise": noise,
            }
            for name, entry in entries.items():
                found.setdefault(name, []).append(entry)
        return np.array([self.first[own].mean() for own in groups]), found

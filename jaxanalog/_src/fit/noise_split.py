"""Telling cycle noise from read noise.

A reading leaves its curve by the residual `r = e + read n`, where `e` remembers every pulse:
`e' = a e + cycle q z`. Here `a` is the share of an error that a pulse keeps, `q` is the step, and
`n` and `z` are standard normal. So `r' - a r` has a tridiagonal covariance, which gives the exact
likelihood. The curve's own parameters are integrated out, or they would absorb part of the cycle
noise: this is restricted maximum likelihood.
"""

import functools
from typing import Literal, NamedTuple

import numpy as np
import scipy
from scipy import linalg, special

from jaxanalog._src.fit import families
from jaxanalog._src.fit.curves import Curves
from jaxanalog._src.fit.families import DOWN, GRID, HIGH, LOW, SHAPE, UP
from jaxanalog._src.fit.fit_result import deviation_of

KINDS = ("proportional", "additive")
_RATIOS = np.linspace(-18, 14, 41)
"""The logarithms of the cycle variance over the read variance that are tried."""
_CHI_SQUARED = special.chdtri(1, 0.05)
_SLACK = 1.25
"""The factor by which thinner readings must lower the cycle noise, for thinning to start."""
_CLEAR = 15
"""The deviance that must be gained for read noise to be taken as a share of the conductance."""
_LEAST_SHARE = 0.05
"""The share of the highest conductance below which such read noise shrinks no further."""
_LEAST_READINGS = 25
"""The fewest readings for each device that thinning may leave."""


class Noise(NamedTuple):
    """The likelihood of cycle noise and read noise, on a grid of both.

    Attributes:
        kind: How cycle noise scales: one of `KINDS`.
        deviance: Twice the negative log-likelihood at each point of the grid.
        cycle: The cycle noise at each point: a share of the step, or if additive of the step at 0.
        read: The read noise at each point, in the unit of `Ramps`.
        spacing: One in this many readings was used.
    """

    kind: str
    deviance: np.ndarray
    cycle: np.ndarray
    read: np.ndarray
    spacing: int = 1

    def interval(self, name: Literal["cycle", "read"]) -> tuple[float, float, float]:
        """Return a noise's most likely size, and its 95 % interval by profile likelihood."""
        # The noise is smallest along one edge of the grid, where it counts as 0.
        values, edge = (self.cycle, 0) if name == "cycle" else (self.read, -1)
        is_inside = self.deviance <= self.deviance.min() + _CHI_SQUARED
        is_zero = self.deviance[edge].min() <= self.deviance.min() + 1e-3
        best = 0 if is_zero else values.flat[self.deviance.argmin()]
        return (
            best,
            0 if is_inside[edge].any() else values[is_inside].min(),
            values[is_inside].max(),
        )

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw `count` sizes of cycle and read noise from the posterior, for flat priors."""
        weights = (
            np.exp((self.deviance.min() - self.deviance) / 2) * self.cycle * self.read
        ).ravel()
        chosen = rng.choice(len(weights), count, p=weights / weights.sum())
        return self.cycle.flat[chosen], self.read.flat[chosen]


class Residuals:
    """The readings' distances from a family's best curves, and how each pulse carries them on.

    Attributes:
        curves: The family's problem.
        mean: The best curves, `[ramps, pulses]`.
        slopes: The curves' derivatives in each ramp's parameters, `[ramps, pulses, columns]`.
        states: The curves as states, from -1 to 1 between each device's bounds.
        is_stopped: Where a pulse meets a bound, or moves the device by under 5 % of the step at 0.
        profile: The read noise at each reading, over its root mean square.
    """

    def __init__(self, curves: Curves) -> None:
        self.curves, table, directions = (
            curves,
            curves.best[curves.columns],
            curves.ramps.directions,
        )
        self.mean, self.slopes = curves.linearised(curves.best)
        half = (table[:, HIGH, None] - table[:, LOW, None]) / 2
        self.states = (self.mean - table[:, LOW, None]) / half - 1
        shapes = families.response(curves.family, table[0, SHAPE:-1], GRID)
        shapes = shapes / shapes[:, len(GRID) // 2, None]
        before = np.roll(self.states, 1, 1)
        middle = directions * np.exp(
            np.where(directions > 0, table[:, UP, None], table[:, DOWN, None])
        )

        def step(tables: np.ndarray) -> np.ndarray:
            return np.asarray(
                middle * np.where(directions > 0, *(np.interp(before, GRID, t) for t in tables))
            )

        steps = step(shapes)
        is_free = directions * (before + steps) <= 1 + 1e-9
        self.is_stopped = ~is_free | (np.abs(steps) < 0.05 * np.abs(middle))
        self._is_free, self._kept = is_free, 1 + step(np.gradient(shapes, GRID, axis=1))
        self._sizes = dict(zip(KINDS, half * [steps, middle], strict=True))
        self.profile = np.ones(directions.shape)
        if curves.ramps.lowest == 0:
            self._choose_profile()

    def _choose_profile(self) -> None:
        """Make the read noise a share of the conductance, if that is clearly more likely.

        Taken as constant, its excess at high conductances would pass for cycle noise.
        """
        ramps, near_bound = self.curves.ramps, np.zeros(self.mean.shape, bool)
        g = ramps.centre + ramps.half * self.mean
        g = np.maximum(g, _LEAST_SHARE * g.max())
        profiles, deviances = [self.profile, g / np.mean(g[ramps.is_read] ** 2) ** 0.5], []
        for profile in profiles:
            self.profile = profile
            deviances.append(self._of_kind(KINDS[0], near_bound, ramps.is_read, 0).deviance.min())
        self.profile = profiles[int(deviances[1] + _CLEAR < deviances[0])]

    def noise(
        self, near_bound: np.ndarray, direction: int = 0, kinds: tuple[str, ...] = KINDS
    ) -> Noise:
        """Return the likelihood of both noises.

        Read noise that lingers, as 1/f noise does, looks like cycle noise over a few pulses, and
        not over many. So readings are thinned until thinner ones allow the same cycle noise.

        Args:
            near_bound: The pulses that may have met a bound. They are left out if enough remain.
            direction: With 1 or -1, only the pulses of that direction count.
            kinds: The kinds of cycle noise to try. The first wins unless another is clearly better.
        """
        ramps = self.curves.ramps
        number, enough = np.cumsum(ramps.is_read, 1) - 1, _LEAST_READINGS * ramps.devices
        thinned = {4**power: ramps.is_read & (number % 4**power == 0) for power in range(5)}
        is_counted = ((ramps.directions == direction) | (direction == 0))[:, 1:]
        thinned = {
            k: v for k, v in thinned.items() if k == 1 or v[:, 1:][is_counted].sum() >= enough
        }

        @functools.cache
        def likelihood(kind: str, spacing: int) -> Noise:
            return self._of_kind(kind, near_bound, thinned[spacing], direction)._replace(
                spacing=spacing
            )

        for spacing in thinned:
            first, second = likelihood(kinds[0], spacing), likelihood(kinds[-1], spacing)
            noise = second if second.deviance.min() + _CHI_SQUARED < first.deviance.min() else first
            most = (likelihood(noise.kind, k).interval("cycle")[2] for k in thinned if k > spacing)
            value, least, _ = noise.interval("cycle")
            # It takes clear evidence to start thinning, and less to go on.
            if (least / _SLACK if spacing == 1 else value) <= min(most, default=np.inf):
                break
        return noise

    def of_large_steps(self, noise: Noise, direction: int) -> tuple[float, float, float] | None:
        """Return the cycle noise of steps that stand out of the read noise, and its interval.

        The likelihood weighs all pulses alike, so many small steps can give a few large steps a
        noise that they do not show. Return None unless the large steps make most of the change.
        """
        ramps, read = self.curves.ramps, noise.interval("read")[0] * self.profile
        steps, left = np.diff(self.mean), ramps.readings - self.mean
        kept = (self._is_free * self._kept)[:, 1:]
        errors, is_counted = left[:, 1:] - kept * left[:, :-1], ramps.directions[:, 1:] == direction
        read = np.hypot(read[:, 1:], kept * read[:, :-1])
        is_large = is_counted & np.isfinite(errors) & (np.abs(steps) > 7 * read)
        if 2 * (steps[is_large] ** 2).sum() <= (steps[is_counted] ** 2).sum():
            return None
        sizes = self._sizes[noise.kind][:, 1:][is_large] ** 2
        freedom = sizes.sum() ** 2 / (sizes**2).sum()
        squares = (errors[is_large] ** 2).sum() / sizes.sum() * freedom
        reads = (read[is_large] ** 2).sum() / sizes.sum()
        cycle = deviation_of(squares, max(freedom, 1), reads, "")
        return cycle.value, cycle.low, cycle.high

    def _of_kind(
        self, kind: str, near_bound: np.ndarray, used: np.ndarray, direction: int
    ) -> Noise:
        """Return the likelihood for one kind of cycle noise, from the readings that are `used`."""
        ramps = self.curves.ramps
        # A bound takes a pulse's noise, and the memory of all earlier ones.
        is_free = self._is_free | near_bound
        is_read, kept, sizes = (
            a.ravel() for a in (used, is_free * self._kept, is_free * self._sizes[kind])
        )
        follows = np.roll(is_read, 1)
        # Pulses without a reading join the next that has one.
        gain = _recurrence(kept * ~follows, kept * follows)[is_read]
        variance = _recurrence(kept**2 * ~follows, sizes**2)[is_read]
        ramp, pulse = np.nonzero(used)
        is_sure = _recurrence(1.0 * ~follows, 1.0 * near_bound.ravel())[is_read] == 0
        is_counted = (pulse > 0) & ((ramps.directions[ramp, pulse] == direction) | (direction == 0))
        is_sure |= (is_sure & is_counted).sum() < 2 * self.slopes.shape[-1] * ramps.devices
        rows = np.flatnonzero(is_sure & is_counted)

        values = np.c_[self.slopes[ramp, pulse, :-1], (ramps.readings - self.mean)[ramp, pulse]]
        values, gain = values[rows] - gain[rows, None] * values[rows - 1], gain[rows]
        parts = np.split(values, np.flatnonzero(np.diff(ramps.owner[ramp[rows]])) + 1)
        parts = [np.c_[_basis(part[:, :-1]), part[:, -1]] for part in parts]
        values, ends = np.concatenate(parts), np.cumsum(list(map(len, parts)))[:-1]
        is_padding = np.array([~part[:, :-1].any(0) for part in parts])
        unit = variance[rows].mean() or 1.0
        reads = self.profile[ramp, pulse] ** 2
        beside = np.r_[np.where(np.diff(rows) == 1, -gain[1:] * reads[rows[:-1]], 0), 0]
        of_reads = reads[rows] + gain**2 * reads[rows - 1]

        def terms(ratio: float) -> tuple[float, float]:
            """Return the log-determinant and the log-sum of squares at one of `_RATIOS`."""
            diagonal = of_reads + np.exp(ratio) * variance[rows] / unit
            root = linalg.cholesky_banded([diagonal, beside], lower=True)
            whitened = np.split(linalg.cho_solve_banded((root, True), values), ends)
            grams = np.array([part.T @ other for part, other in zip(parts, whitened, strict=True)])
            grams += np.c_[is_padding, 1e-15 + 1e-10 * grams[:, -1, -1]][..., None] * np.eye(
                len(grams[0])
            )
            pivots = np.linalg.cholesky(grams).diagonal(0, 1, 2)
            volume = 2 * (np.log(root[0]).sum() + np.log(pivots[:, :-1]).sum())
            return volume, np.log((pivots[:, -1] ** 2).sum())

        return _on_grid(kind, list(map(terms, _RATIOS)), len(rows) - (~is_padding).sum(), unit)


def _on_grid(kind: str, terms: list[tuple[float, float]], freedom: int, unit: float) -> Noise:
    """Spread log-determinants and log-sums of squares over a fine grid of both noises."""
    ratios = np.linspace(_RATIOS[0], _RATIOS[-1], 4001)[:, None]
    volume, squares = np.moveaxis(scipy.interpolate.CubicSpline(_RATIOS, terms)(ratios), -1, 0)
    excess = np.linspace(-6, 6, 61) * (2 / freedom) ** 0.5
    read = squares - np.log(freedom) + excess
    deviance = volume + freedom * (read + np.exp(-excess))
    return Noise(kind, deviance, np.exp((read + ratios) / 2) / unit**0.5, np.exp(read / 2))


def _recurrence(factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return `y`, with `y[t] = factors[t] y[t - 1] + terms[t]`."""
    bands = [np.ones(len(terms)), -np.roll(factors, -1)]
    return np.asarray(linalg.solve_banded((1, 0), bands, terms))


def _basis(columns: np.ndarray) -> np.ndarray:
    """Return orthonormal columns with the span of `columns`, up to half the rows, then zeros."""
    vectors, sizes, _ = linalg.svd(columns, full_matrices=False)
    rank = min(int((sizes > 1e-5 * sizes[0]).sum()), len(columns) // 2)
    return np.pad(vectors[:, :rank], [(0, 0), (0, columns.shape[1] - rank)])

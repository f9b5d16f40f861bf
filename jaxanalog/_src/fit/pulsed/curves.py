"""A family's mean response, fitted to ramps by least squares.

Each device has its own steps and bounds, each ramp its own start, and all share the shape. A weak
prior holds what the readings leave open, such as a bound that no ramp reaches.
"""

import functools
import itertools
from typing import Any

import numpy as np
import scipy  # Its slow parts load when first used, and not whenever the command starts.
from scipy import sparse

from jaxanalog._src.fit.files import pulse_directions
from jaxanalog._src.fit.pulsed import families
from jaxanalog._src.fit.pulsed.families import DOWN, HIGH, LOW, SHAPE, UP, Family
from jaxanalog._src.fit.pulsed.ramps import Ramps

_NUDGE = 1e-6
_DENSE = 300
"""Up to so many unknowns, the optimiser's steps are exact."""


class Curves:
    """The problem of one family. Its unknowns are one vector, `x`.

    Attributes:
        columns: The unknown behind each parameter of each ramp. Where one direction has no pulses,
            it mirrors the other.
        limits: The lowest and the highest of each unknown.
        prior: Where the prior is centred.
        scatter: The readings' noise, roughly.
    """

    def __init__(self, family: Family, ramps: Ramps) -> None:
        self.family, self.ramps, size = family, ramps, len(family.limits)
        own = SHAPE * ramps.owner[:, None] + np.arange(SHAPE)
        shared = np.broadcast_to(own.max() + 1 + np.arange(2 * size), (len(own), 2 * size)).copy()
        if len(ramps.directions) == 1:
            own[:, DOWN], shared[:, size:] = own[:, UP], shared[:, :size]
        numbers = np.c_[own, shared, own.max() + 3 + 2 * size + np.arange(len(own))]
        self.columns = np.unique(numbers, return_inverse=True)[1].reshape(numbers.shape)
        self.size = self.columns.max() + 1

        traces = [row[~np.isnan(row)] for row in ramps.readings]
        runs = map(pulse_directions.longest_run, ramps.readings, ramps.ways)
        means = [pulse_directions.smoothed(*pair)[0] for pair in zip(traces, runs, strict=True)]
        firsts = ramps.first_of_device
        low = np.minimum.reduceat([mean.min() for mean in means], firsts)[ramps.owner]
        high = np.maximum.reduceat([mean.max() for mean in means], firsts)[ramps.owner]
        middle, half = (high + low) / 2, np.maximum(high - low, 1e-4) / 2
        start = np.clip(([mean[0] for mean in means] - middle) / half, -0.98, 0.98)
        bottom, top = np.reshape(family.limits * 2, (-1, 2)).T
        self.prior = self._vector(0, middle - half, middle + half, family.starts[0] * 2, start)
        # A hard bound that no ramp meets is put where the readings end.
        reach = half * (40 if family.has_soft_bounds else 0.002)
        low = np.minimum.reduceat(list(map(np.min, traces)), firsts)[ramps.owner] - reach
        high = np.maximum.reduceat(list(map(np.max, traces)), firsts)[ramps.owner] + reach
        far = family.furthest_start
        self.limits = (
            self._vector(
                -25, np.minimum(low, middle - 1.001 * half), middle + half / 20, bottom, -far
            ),
            self._vector(1, middle - half / 20, np.maximum(high, middle + 1.001 * half), top, far),
        )
        self._set_steps(self.prior)
        self.scatter = max(float(np.median(list(map(pulse_directions.scatter, traces)))), 1e-4)
        self._widths = self._vector(10, half, half, (top - bottom) / 2, 5)

    @property
    def weights(self) -> np.ndarray:
        """How strongly the prior holds each unknown: at its width, as one reading does."""
        return self.scatter / self._widths

    def _vector(
        self, step: float, low: object, high: object, shape: object, start: object
    ) -> np.ndarray:
        table, x = np.empty(self.columns.shape), np.empty(self.size)
        table[:, :LOW], table[:, LOW], table[:, HIGH] = step, low, high
        table[:, SHAPE:-1], table[:, -1] = shape, start
        x[self.columns] = table
        return x

    def _trials(self, tables: np.ndarray) -> np.ndarray:
        return families.readings(tables, families.walk(self.family, tables, self.ramps.ways))

    def _set_steps(self, x: np.ndarray) -> None:
        """Give each device's steps the best of many sizes."""
        batch, ramps = self.columns.shape[1] + 1, self.ramps
        top = 0.8 * self.family.full_step  # Beyond the full one, the cost has no slope.
        sizes = np.log(np.geomspace(0.1 / ramps.ways.shape[1], top, batch * -(-16 // batch)))
        costs = []
        for some in sizes.reshape(-1, batch):
            tables = np.repeat(x[self.columns][None], batch, 0)
            tables[..., :LOW] = some[:, None, None]
            costs.extend(np.nansum((self._trials(tables) - ramps.readings) ** 2, -1))
        totals = np.zeros((self.size, len(sizes)))
        for column, way in [(UP, 1), (DOWN, -1)]:
            share = 1e-6 + (ramps.ways == way).any(1, keepdims=True)
            np.add.at(totals, self.columns[:, column], share * np.transpose(costs))
        x[self.columns[:, :LOW]] = sizes[totals.argmin(1)][self.columns[:, :LOW]]

    def linearised(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the curves `[ramps, pulses]`, and their slopes in each ramp's parameters."""
        table, count = x[self.columns], self.columns.shape[1]
        nudges = np.full(table.shape, _NUDGE)
        nudges[:, -1] *= np.where(table[:, -1] > 0, -1, 1)
        curves = self._trials(table + np.eye(count + 1, count, -1)[:, None] * nudges)
        return curves[0], np.moveaxis(curves[1:] - curves[0], 0, -1) / nudges[:, None]

    def matrix(self, blocks: np.ndarray) -> sparse.csr_array:
        """Return all residuals' slopes, the prior's last, from `[ramps, rows, parameters]`."""
        rows = np.arange(blocks[..., 0].size).repeat(blocks.shape[-1])
        columns = np.broadcast_to(self.columns[:, None], blocks.shape).ravel()
        data = sparse.coo_array((blocks.ravel(), (rows, columns)), (rows[-1] + 1, self.size))
        return sparse.vstack([data, sparse.diags_array(self.weights)], "csr")

    def solved(
        self,
        start: np.ndarray,
        used: np.ndarray,
        rounds: int = 100,
        readings: np.ndarray | None = None,
    ) -> tuple[float, np.ndarray]:
        """Return the cost and the unknowns that best fit some readings, by default the ramps'."""
        readings = self.ramps.readings if readings is None else readings

        @functools.lru_cache(1)
        def reduced(raw: bytes) -> np.ndarray:
            """Rotate each ramp's residuals and slopes into a triangle, which has the same cost."""
            curves, slopes = self.linearised(np.frombuffer(raw))
            both = np.concatenate([(curves - readings)[..., None], slopes], -1)
            triangles: Any = np.linalg.qr(np.where(used[..., None], both, 0), "r")
            return triangles * np.where(triangles[:, :1, :1] < 0, -1, 1)

        def residuals(x: np.ndarray) -> np.ndarray:
            return np.r_[reduced(x.tobytes())[..., 0].ravel(), self.weights * (x - self.prior)]

        def slopes(x: np.ndarray) -> np.ndarray | sparse.csr_array:
            matrix = self.matrix(reduced(x.tobytes())[..., 1:])
            return matrix.toarray() if self.size <= _DENSE else matrix

        found = scipy.optimize.least_squares(
            residuals, start, slopes, self.limits, x_scale="jac", ftol=1e-6, max_nfev=rounds
        )
        return found.cost, found.x

    @functools.cached_property
    def best(self) -> np.ndarray:
        """The unknowns that fit all the readings best, with no bound below `ramps.lowest`."""
        tried, starts = [], self.family.starts
        for up, down in itertools.product(starts, starts):
            if up == down or len(self.ramps.directions) == 2:
                x = self.prior.copy()
                x[self.columns[:, SHAPE:-1]] = up + down
                tried.append(self.solved(x, self.ramps.is_read, 15))
        x = min(tried, key=lambda pair: pair[0])[1]
        # On coarse steps the readings' bends overstate their noise, and the prior would pull.
        error = max(np.nanmean((self.ramps.readings - self.linearised(x)[0]) ** 2) ** 0.5, 1e-4)
        self.scatter = min(self.scatter, error)
        x, ramps, lows = self.solved(x, self.ramps.is_read)[1], self.ramps, self.columns[:, LOW]
        floor = (ramps.lowest - ramps.centre) / ramps.half
        is_below = (x[lows] < floor).any()
        self.limits[0][lows] = np.maximum(self.limits[0][lows], floor)
        self.limits[1][lows] = np.maximum(self.limits[1][lows], floor + _NUDGE)
        return self.solved(np.clip(x, *self.limits), ramps.is_read)[1] if is_below else x

    def achievable(self) -> np.ndarray:
        """Return the best curves, but started within the bounds, as the device would be."""
        x, starts = self.best.copy(), self.columns[:, -1]
        x[starts] = np.clip(x[starts], -1, 1)
        return self.linearised(x)[0]

    def held_out(self, count: int = 3) -> tuple[float, float]:
        """Return the mean squared error on readings left out of the fit, and its standard error."""
        folds, ramps = self.ramps.folds(count), self.ramps
        squares = np.zeros(folds.shape)
        for fold in range(count):
            x = self.solved(self.best, ramps.is_read & (folds != fold), 20)[1]
            squares = np.where(
                folds == fold, (self.linearised(x)[0] - ramps.readings) ** 2, squares
            )
        # Readings within a stretch are not independent, so the stretches are what is counted.
        stretch = np.cumsum(np.diff(folds[folds >= 0], prepend=-1) != 0)
        stretch += np.nonzero(folds >= 0)[0]
        errors = squares[folds >= 0]
        spread = np.bincount(stretch, errors - errors.mean())
        return float(errors.mean()), float(np.linalg.norm(spread) / len(errors))

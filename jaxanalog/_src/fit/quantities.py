"""From a fit's unknowns to a device's quantities, with intervals from a parametric bootstrap.

The bootstrap repeats the measurement on the fitted curves, to see how far the fit would move.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
from scipy import sparse

from jaxanalog._src.fit import families
from jaxanalog._src.fit.curves import Curves
from jaxanalog._src.fit.families import GRID, HIGH, LOW, SHAPE
from jaxanalog._src.fit.fit_result import Estimate, deviation_of, rounded, student
from jaxanalog._src.fit.noise_split import KINDS, Noise, Residuals
from jaxanalog._src.hardware.devices.device import Device

_BATCH, _BATCHES = 25, 16
"""The repeats that are simulated at once, and the number of such batches."""
_FIXED = 1e9
"""A penalty large enough to keep an unknown where it is."""
_WORSE = 1.3
"""The factor by which a correction of the bias may raise the squared error."""
_MOST_PAIRS, _RAMPS = 8, 128
"""The bias is found from enough pairs of repeats to have `_RAMPS` ramps, up to `_MOST_PAIRS`."""
_STEP = "weights a pulse, at 0"
_ALL = slice(None)
_VARIED = ("step", "asymmetry", "w_min", "w_max")
_FAR = 0.15
"""A bound is far if it lies beyond the readings by this share of their range."""
_SMALL = 1e-3
"""Errors are scaled by this factor and back, so that they act along the tangent."""


class Repeats(NamedTuple):
    """What simulated repeats of the measurement show.

    Attributes:
        noise: The likelihood of the noises, from which each repeat draws its own.
        errors: Each repeat's error in the unknowns, `[repeats, unknowns]`.
        near_bound: The pulses that meet a bound in some repeats and not in others.
    """

    noise: Noise
    errors: np.ndarray
    near_bound: np.ndarray


def _walks(
    residuals: Residuals, noise: Noise, rng: np.random.Generator, batches: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of simulated states and their readings, as `[repeats, ramps, pulses]`."""
    curves = residuals.curves
    tables = np.repeat(curves.best[curves.columns][None], _BATCH, 0)
    shape = (_BATCH, *curves.ramps.directions.shape)
    drawn = np.reshape(noise.draw(rng, batches * _BATCH), (2, batches, -1, 1, 1))
    for cycle, read in drawn.swapaxes(0, 1):
        cycle_noise = np.zeros((*shape, len(KINDS)), np.float32)
        cycle_noise[..., KINDS.index(noise.kind)] = cycle * rng.standard_normal(shape, np.float32)
        states = families.walk(curves.family, tables, curves.ramps.directions, cycle_noise)
        scatter = read * rng.standard_normal(shape, np.float32)
        scatter = scatter[..., np.arange(shape[-1]) // noise.spacing]  # Read noise lingers.
        yield states, families.as_readings(tables, states) + scatter * residuals.profile


def _is_at_bound(states: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(np.abs(states) - 1) < 1e-9)


def bootstrap(residuals: Residuals, unreached: list[str]) -> Repeats:
    """Estimate the noise, and run a parametric bootstrap in which each refit is one linear step.

    Hard bounds that are `unreached`, "low" or "high", stay where the readings end.
    """
    curves, rng = residuals.curves, np.random.default_rng(0)
    near_bound = np.zeros(residuals.mean.shape, bool)
    # The likelihood does not hold where it is up to chance whether a pulse meets a bound.
    for states, _ in _walks(residuals, residuals.noise(near_bound), rng, 2):
        near_bound |= (_is_at_bound(states) != _is_at_bound(residuals.states)).any(0)
    noise = residuals.noise(near_bound := scipy.ndimage.maximum_filter1d(near_bound, 5))

    slopes = curves.matrix(np.where(curves.ramps.is_read[..., None], residuals.slopes, 0))
    penalties = np.zeros(curves.size)
    if not curves.family.has_soft_bounds:
        penalties[curves.columns[:, [{"low": LOW, "high": HIGH}[name] for name in unreached]]] = (
            _FIXED
        )
    solve = sparse.linalg.splu((slopes.T @ slopes + sparse.diags_array(penalties)).tocsc()).solve
    is_shape = np.isin(np.arange(curves.size), curves.columns[0, SHAPE:-1])
    errors: list[np.ndarray] = []
    for _, readings in _walks(residuals, noise, rng, _BATCHES):
        # Where the prior holds the shape, the prior's own doubt is the error.
        priors = is_shape * curves.scatter * rng.standard_normal((_BATCH, curves.size))
        misses = np.c_[(readings - residuals.mean).reshape(_BATCH, -1), priors]
        errors.extend(solve(slopes.T @ misses.T).T)
    return Repeats(noise, np.array(errors), near_bound)


def unbiased(curves: Curves, repeats: Repeats) -> np.ndarray:
    """Return the best unknowns, less the mean error that cycle noise gives a full refit.

    A ramp's start is fitted, so it moves with the ramp's cycle noise. Where the response bends, a
    start that is too early and one that is too late do not cancel, and the steps near the start
    come out too small. Pairs of repeats with opposite noise leave just that part of the error.
    """
    best, ramps, noise = curves.best, curves.ramps, repeats.noise
    cycle, least, _ = noise.interval("cycle")
    if not least:
        return best
    pairs, starts = min(_MOST_PAIRS, -(-_RAMPS // len(ramps.directions))), curves.columns[:, -1]
    normals = np.random.default_rng(2).standard_normal((pairs, *ramps.directions.shape))
    cycle_noise = np.zeros((_BATCH, *ramps.directions.shape, len(KINDS)), np.float32)
    cycle_noise[1 : 2 * pairs + 1, ..., KINDS.index(noise.kind)] = cycle * np.r_[normals, -normals]
    x = best.copy()
    x[starts] = np.clip(x[starts], -1, 1)
    tables = np.repeat(x[curves.columns][None], _BATCH, 0)
    readings = families.as_readings(
        tables, families.walk(curves.family, tables, ramps.directions, cycle_noise)
    )
    noiseless, *noisy = (
        curves.solved(x, ramps.is_read, 8, trial)[1] for trial in readings[: 2 * pairs + 1]
    )
    corrected = np.clip(best - (np.mean(noisy, 0) - noiseless), *curves.limits)
    # Where the readings leave unknowns open, the refits scatter along a curve, and their mean is
    # off it. That shows as a worse fit.
    before, after = (
        np.nanmean((curves.linearised(x)[0] - ramps.readings) ** 2) for x in (best, corrected)
    )
    return corrected if after < _WORSE * before else best


class Quantities:
    """The quantities of one family's fit, with their intervals, and the device that has them.

    The mean bounds become the weights -1 and 1. Where a bound lies far beyond the readings, the end
    of the readings takes its place, or training would use a range that was never measured.

    Attributes:
        estimates: The quantities by name.
        far: Which of the bounds "low" and "high" lie far beyond the readings.
        half: The change of reading that is a weight of 1, in the data's unit.
        frame: The reading at a weight of 0 and the change for a weight of 1, both in the unit of
            `Ramps`.
    """

    def __init__(self, curves: Curves, repeats: Repeats, unit: str) -> None:
        self._curves, self._repeats, self._unit = curves, repeats, unit
        firsts = curves.ramps.first_of_device
        # The positions in `x` of each device's steps and bounds, and of the shape that all share.
        self._by_device, self._shared = curves.columns[firsts, :SHAPE], curves.columns[0, SHAPE:-1]
        self._shapes = families.response(curves.family, curves.best[self._shared], GRID)
        self._middle = self._shapes[:, len(GRID) // 2]
        unknowns, self._seen = (
            curves.best[self._by_device],
            curves.prior[self._by_device][:, LOW:].mean(0),
        )
        beyond = (unknowns[:, LOW:].mean(0) - self._seen) * [-1, 1]
        self._is_far = beyond > _FAR * np.ptp(self._seen)
        self.far = [
            name for name, is_far in zip(("low", "high"), self._is_far, strict=True) if is_far
        ]
        self.frame = self._frame(unknowns)
        self.half = curves.ramps.half * self.frame[1]
        means = self._means()
        self.estimates = (
            means | self._noises(means["step_up"], means["step_down"]) | self.variations()
        )

    def _frame(self, unknowns: np.ndarray) -> tuple[float, float]:
        """Return the reading at a weight of 0, and the change of reading for a weight of 1."""
        low, high = np.where(self._is_far, self._seen, unknowns[:, LOW:].mean(0))
        return (high + low) / 2, (high - low) / 2

    def _at_zero(self, bounds: np.ndarray) -> np.ndarray:
        """Return both steps at a weight of 0, over those midway between each pair of bounds."""
        zero = -bounds.sum(-1) / np.ptp(bounds, axis=-1)
        return np.asarray(
            np.transpose([np.interp(zero, GRID, shape) for shape in self._shapes]) / self._middle
        )

    def _parameters(self, unknowns: np.ndarray) -> np.ndarray:
        """Return each device's `step_up`, `step_down`, `w_min` and `w_max`."""
        centre, half = self._frame(unknowns)
        bounds = (unknowns[:, LOW:] - centre) / half
        steps = np.exp(unknowns[:, :LOW]) * np.ptp(bounds, axis=1, keepdims=True) / 2 / self._middle
        return np.asarray(
            np.c_[
                steps * self._at_zero(bounds) if self._curves.family.is_from_zero else steps, bounds
            ]
        )

    def _named(
        self, x: np.ndarray, devices: slice | np.ndarray = _ALL
    ) -> Iterator[tuple[str, float, str]]:
        """Yield the name, value and unit of each mean quantity, for `x` and some devices."""
        ramps, family, unknowns = (
            self._curves.ramps,
            self._curves.family,
            x[self._by_device[devices]],
        )
        steps, bounds = np.split(self._parameters(unknowns).mean(0), 2)
        up, down = steps * self._middle * (1 if family.is_from_zero else self._at_zero(bounds))
        yield "step_up", up, _STEP
        yield "step_down", down, _STEP
        for name, column in [("low", LOW), ("high", HIGH)]:
            yield name, ramps.centre + ramps.half * unknowns[:, column].mean(), self._unit
        shape = np.clip(x[self._shared], *np.reshape(family.limits * 2, (-1, 2)).T)
        for name, value in family.quantities(shape).items():
            for index, entry in np.ndenumerate(np.asarray(value)):
                if not isinstance(value, tuple) or index != (len(value) // 2,):
                    yield name + "".join(f"[{i}]" for i in index), float(entry), ""

    def _values(self, x: np.ndarray, devices: slice | np.ndarray = _ALL) -> np.ndarray:
        return np.array([value for _, value, _ in self._named(x, devices)])

    def _means(self) -> dict[str, Estimate]:
        """Return the mean steps, bounds and shape, with intervals from the bootstrap."""
        best, count = self._curves.best, len(self._by_device)
        values, reach = self._values(best), np.zeros(())
        # Steps and bounds move along their tangent, as the repeats' refits did.
        shares = np.where(np.isin(np.arange(len(best)), self._shared), 1, _SMALL)
        draws = np.array([self._values(best - shares * error) for error in self._repeats.errors])
        draws[:, :SHAPE] = values[:SHAPE] + (draws - values)[:, :SHAPE] / _SMALL
        low, high = np.quantile(draws, [0.025, 0.975], axis=0)
        if count > 1:  # The devices are a sample too. A jackknife gives that error.
            others = [self._values(best, np.arange(count) != i) for i in range(count)]
            reach = student(count) * np.std(others, 0) * (count - 1) ** 0.5
        low, high = np.minimum(low, values - reach), np.maximum(high, values + reach)
        seen = self._curves.ramps.centre + self._curves.ramps.half * self._seen
        low[:LOW] = np.maximum(low[:LOW], 0)
        if "low" in self.far and high[LOW] > seen[0]:
            low[LOW], high[LOW] = -np.inf, seen[0]
        if "high" in self.far and low[HIGH] < seen[1]:
            low[HIGH], high[HIGH] = seen[1], np.inf
        # No conductance is negative, not even by the rounding of a bound that is kept at 0.
        low[LOW], values[LOW] = np.maximum([low[LOW], values[LOW]], self._curves.ramps.lowest)
        names = [(name, unit) for name, _, unit in self._named(best)]
        return {
            name: Estimate(float(value), float(least), float(most), unit)
            for (name, unit), value, least, most in zip(names, values, low, high, strict=True)
        }

    def _noises(self, *steps: Estimate) -> dict[str, Estimate]:
        """Return the cycle noise and the read noise, given the estimates of both steps."""
        noise, share = self._repeats.noise, 1.0
        if is_additive := noise.kind == "additive":  # The share is of the steps at mid-range.
            unknowns = self._curves.best[self._by_device]
            table = self._parameters(unknowns)
            middle = np.exp(unknowns[:, :LOW]) * np.ptp(table[:, LOW:], axis=1, keepdims=True) / 2
            share = middle.sum() / table[:, :LOW].sum()
        cycle = Estimate(*noise.interval("cycle"), f"of {'step' if is_additive else 'each step'}")
        if cycle.value:  # Cycle noise is a share of the steps, so their doubt adds to its own.
            doubt = np.mean([(step.high - step.low) / (2 * step.value) for step in steps]) / 2**0.5
            below, above = np.hypot(
                [1 - cycle.low / cycle.value, cycle.high / cycle.value - 1], doubt
            )
            cycle = cycle._replace(
                low=cycle.value * max(1 - below, 0), high=cycle.value * (1 + above)
            )
        read = Estimate(*noise.interval("read"), self._unit)
        return {
            "cycle_noise": cycle.times(share),
            "read_noise": read.times(self._curves.ramps.half),
        }

    def variations(self, of_table: bool = False) -> dict[str, Estimate]:
        """Return the spreads of the steps and the bounds between devices.

        The spreads of a family's steps are shares of the larger step. A table's rows hold the
        asymmetry, so with `of_table` each step varies by a share of itself.
        """
        best, count = self._curves.best, len(self._by_device)
        if count == 1:
            return {}

        def deviations(x: np.ndarray) -> np.ndarray:
            table = self._parameters(x[self._by_device])
            up, down = (table[:, :LOW] / table[:, :LOW].mean(0).max()).T
            if of_table:
                steps = (
                    np.exp(x[self._by_device][:, :LOW]) * np.ptp(table[:, LOW:], axis=1)[:, None]
                )
                up, down = (steps / steps.mean(0)).T
            table = np.c_[(up + down) / 2, (up - down) / 2, table[:, LOW:] / table[:, LOW:].mean(0)]
            return np.asarray(table - table.mean(0))

        squares = (deviations(best) ** 2).sum(0)
        draws = [deviations(best - _SMALL * error) / _SMALL for error in self._repeats.errors]
        errors = np.var(draws, 0).sum(0) / (count - 1)
        return {
            f"{name}_variation": deviation_of(square, count - 1, error, "share, between devices")
            for name, square, error in zip(_VARIED, squares, errors, strict=True)
        }

    def device(self, write_noise: bool) -> Device:
        """Return the fitted device. With `write_noise`, the read noise becomes its write noise."""
        family, ramps, best = self._curves.family, self._curves.ramps, self._curves.best
        values = {name: estimate.value for name, estimate in self.estimates.items()}
        up, down, low, high = self._parameters(best[self._by_device]).mean(0)
        settings = family.settings(best[self._shared]) | {"w_min": low, "w_max": high}
        settings |= {"step": (step := max(up, down)), "asymmetry": (up - down) / step}
        settings |= {k: v or None for k, v in values.items() if k.endswith("_variation")}
        if values["cycle_noise"]:
            settings["cycle_noise"] = values["cycle_noise"]
            if family.kind.shortcut != "constant":
                settings["cycle_noise_kind"] = self._repeats.noise.kind
        if write_noise and values["read_noise"]:
            settings["write_noise"] = values["read_noise"] / self.half / step
        if ramps.flat:
            settings["stuck_fraction"] = ramps.flat / (ramps.flat + ramps.moving)
        # The class checks its settings.
        return family.kind(**{k: _rounded(v) for k, v in settings.items()})  # type: ignore[arg-type]


def _rounded(value: object) -> object:
    """Return a setting with its floats rounded as a file keeps them."""
    if isinstance(value, tuple):
        return tuple(map(rounded, value))
    return rounded(value) if isinstance(value, float) else value

"""From a fit's unknowns to the quantities of a device, and to the device itself."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxanalog._src.fit.intervals import Estimate, deviation_of, rounded, student
from jaxanalog._src.fit.pulsed import families
from jaxanalog._src.fit.pulsed.curves import Curves
from jaxanalog._src.fit.pulsed.families import GRID, HIGH, LOW, SHAPE
from jaxanalog._src.fit.pulsed.repeats import Repeats
from jaxanalog._src.hardware.devices.device import Device

_STEP = "weights a pulse, at 0"
_VARIED = ("step", "asymmetry", "w_min", "w_max")
_FAR = 0.15
_SMALL = 1e-3


class Quantities:
    """The quantities of one family's fit.

    The mean bounds become the weights -1 and 1. Where one lies far beyond the readings, their end
    does, or training would use a range that was never measured.

    Attributes:
        estimates: The quantities by name.
        far: Those of "low" and "high" that lie so far.
        half: The change of the readings that is a weight of 1.
        frame: The reading that is a weight of 0, and that change, in the unit of `Ramps`.
    """

    def __init__(self, curves: Curves, repeats: Repeats, unit: str) -> None:
        self._curves, self._repeats, self._unit = curves, repeats, unit
        firsts = curves.ramps.first_of_device
        self._own, self._shared = curves.columns[firsts, :SHAPE], curves.columns[0, SHAPE:-1]
        self._shapes = families.response(curves.family, curves.best[self._shared], GRID)
        self._middle = self._shapes[:, len(GRID) // 2]
        own, self._seen = curves.best[self._own], curves.prior[self._own][:, LOW:].mean(0)
        beyond = (own[:, LOW:].mean(0) - self._seen) * [-1, 1]
        self._is_far = beyond > _FAR * np.ptp(self._seen)
        self.far = [
            name for name, is_far in zip(("low", "high"), self._is_far, strict=True) if is_far
        ]
        self.frame = self._frame(own)
        self.half = curves.ramps.half * self.frame[1]
        means = self._means()
        self.estimates = (
            means | self._noises(means["step_up"], means["step_down"]) | self.variations()
        )

    def _frame(self, own: np.ndarray) -> tuple[float, float]:
        """Return the reading that is a weight of 0, and the change that is one of 1."""
        low, high = np.where(self._is_far, self._seen, own[:, LOW:].mean(0))
        return (high + low) / 2, (high - low) / 2

    def _at_zero(self, bounds: np.ndarray) -> np.ndarray:
        """Return both steps at a weight of 0 over those in the middle, for some pairs of bounds."""
        zero = -bounds.sum(-1) / np.ptp(bounds, axis=-1)
        return np.transpose([np.interp(zero, GRID, shape) for shape in self._shapes]) / self._middle

    def _by_device(self, own: np.ndarray) -> np.ndarray:
        """Return each device's `step_up`, `step_down`, `w_min` and `w_max`."""
        centre, half = self._frame(own)
        bounds = (own[:, LOW:] - centre) / half
        steps = np.exp(own[:, :LOW]) * np.ptp(bounds, axis=1, keepdims=True) / 2 / self._middle
        return np.c_[
            steps * self._at_zero(bounds) if self._curves.family.is_from_zero else steps, bounds
        ]

    def _named(self, x: np.ndarray, devices: Any = slice(None)) -> Iterator[tuple[str, float, str]]:
        ramps, family, own = self._curves.ramps, self._curves.family, x[self._own[devices]]
        steps, bounds = np.split(self._by_device(own).mean(0), 2)
        up, down = steps * self._middle * (1 if family.is_from_zero else self._at_zero(bounds))
        yield "step_up", up, _STEP
        yield "step_down", down, _STEP
        for name, column in [("low", LOW), ("high", HIGH)]:
            yield name, ramps.centre + ramps.half * own[:, column].mean(), self._unit
        shape = np.clip(x[self._shared], *np.reshape(family.limits * 2, (-1, 2)).T)
        for name, value in family.quantities(shape).items():
            for index, entry in np.ndenumerate(value):
                if not isinstance(value, tuple) or index != (len(value) // 2,):
                    yield name + "".join(f"[{i}]" for i in index), float(entry), ""

    def _values(self, x: np.ndarray, devices: Any = slice(None)) -> np.ndarray:
        return np.array([value for _, value, _ in self._named(x, devices)])

    def _means(self) -> dict[str, Estimate]:
        best, count = self._curves.best, len(self._own)
        values, reach = self._values(best), 0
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
        # The second also takes the last bits of a bound that is held at 0.
        low[LOW], values[LOW] = np.maximum([low[LOW], values[LOW]], self._curves.ramps.lowest)
        names = [(name, unit) for name, _, unit in self._named(best)]
        return {
            name: Estimate(float(value), float(least), float(most), unit)
            for (name, unit), value, least, most in zip(names, values, low, high, strict=True)
        }

    def _noises(self, *steps: Estimate) -> dict[str, Estimate]:
        noise, share = self._repeats.noise, 1.0
        if is_additive := noise.kind == "additive":  # It was found for the steps in the middle.
            own = self._curves.best[self._own]
            table = self._by_device(own)
            middle = np.exp(own[:, :LOW]) * np.ptp(table[:, LOW:], axis=1, keepdims=True) / 2
            share = middle.sum() / table[:, :LOW].sum()
        cycle = Estimate(*noise.interval("cycle"), f"of {'step' if is_additive else 'each step'}")
        if cycle.value:  # It is a share of steps that are in doubt too.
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
        """Return the spreads between devices.

        Those of a family's steps are shares of the larger step. A table's rows hold the asymmetry,
        so there each step varies by a share of itself.
        """
        best, count = self._curves.best, len(self._own)
        if count == 1:
            return {}

        def deviations(x: np.ndarray) -> np.ndarray:
            table = self._by_device(x[self._own])
            up, down = (table[:, :LOW] / table[:, :LOW].mean(0).max()).T
            if of_table:
                steps = np.exp(x[self._own][:, :LOW]) * np.ptp(table[:, LOW:], axis=1)[:, None]
                up, down = (steps / steps.mean(0)).T
            table = np.c_[(up + down) / 2, (up - down) / 2, table[:, LOW:] / table[:, LOW:].mean(0)]
            return table - table.mean(0)

        squares = (deviations(best) ** 2).sum(0)
        draws = [deviations(best - _SMALL * error) / _SMALL for error in self._repeats.errors]
        errors = np.var(draws, 0).sum(0) / (count - 1)
        return {
            f"{name}_variation": deviation_of(square, count - 1, error, "share, between devices")
            for name, square, error in zip(_VARIED, squares, errors, strict=True)
        }

    def device(self, write_noise: bool) -> Device:
        """Return the device. With `write_noise`, the read noise becomes that."""
        family, ramps, best = self._curves.family, self._curves.ramps, self._curves.best
        values = {name: estimate.value for name, estimate in self.estimates.items()}
        up, down, low, high = self._by_device(best[self._own]).mean(0)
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
        return family.kind(**{name: _rounded(value) for name, value in settings.items()})


def _rounded(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(rounded, value))
    return rounded(value) if isinstance(value, float) else value

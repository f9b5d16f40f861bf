"""Fitted `StepTable` devices: measured steps, or a family's with a noise for each direction."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from jaxanalog._src.fit import families
from jaxanalog._src.fit.curves import Curves
from jaxanalog._src.fit.families import DOWN, HIGH, LOW, SHAPE, UP
from jaxanalog._src.fit.fit_result import Estimate, rounded
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.devices.step_table import StepTable

_MOST_NODES, _LEAST_STEPS, _QUANTILES = 17, 30, 16
"""A table's most nodes, the fewest measured steps at a node, and the steps that a node keeps."""
_ROUNDS = 100
"""The rounds of expectation maximisation."""


def measured(curves: Curves, fitted: Device, read_noise: float) -> StepTable:
    """Return the table of the measured steps, less the spread that `read_noise` adds.

    The table has the bounds of `fitted`. Each device's steps are scaled to the mean device's.
    """
    ramps, table = curves.ramps, curves.best[curves.columns]
    half = (table[:, HIGH, None] - table[:, LOW, None]) / 2
    states, noise = (ramps.readings - table[:, LOW, None]) / half - 1, read_noise / half
    # A step is placed by the reading before its own two, whose noise it does not share.
    places = states[:, :-2] + np.diff(curves.linearised(curves.best)[0])[:, :-1] / half
    found = {}
    for name, direction, column in [("up", 1, UP), ("down", -1, DOWN)]:
        gain = np.exp(table[:, column, None])
        gain = gain.mean() / gain
        steps = direction * gain * np.diff(states)[:, 1:]
        is_used = (ramps.directions[:, 2:] == direction) & np.isfinite(steps + places)
        if name in ramps.direction_names:
            variance = 2 * np.mean((gain * noise) ** 2)
            found[name] = _nodes(name, places[is_used], steps[is_used], variance)
    for name, other in [("up", "down"), ("down", "up")]:
        if name not in found:  # A direction without pulses mirrors the other.
            found[name] = found[other][::-1]
    scale = (fitted.w_max - fitted.w_min) / 2
    return _device({name: scale * rows for name, rows in found.items()}, fitted)


def of_family(curves: Curves, fitted: Device, kind: str, noises: Mapping[str, float]) -> StepTable:
    """Return the table of a fit's mean steps, with normal cycle noise for each direction."""
    table, nodes = curves.best[curves.columns], np.linspace(-1, 1, 2 * _MOST_NODES - 1)
    shapes = families.response(curves.family, table[0, SHAPE:-1], nodes)
    sizes = np.exp(table[:, :LOW]).mean(0) * (fitted.w_max - fitted.w_min) / 2
    both = sizes[:, None] * shapes / shapes[:, len(nodes) // 2, None]
    normals, found = special.ndtri((np.arange(_QUANTILES) + 0.5) / _QUANTILES), {}
    for name, mean in zip(("up", "down"), both, strict=True):
        size = mean if kind == "proportional" else np.full(len(mean), mean[len(mean) // 2])
        noise = noises.get(name, max(noises.values()))
        found[name] = mean[:, None] + noise * size[:, None] * normals / normals.std()
    return _device(found, fitted)


def varied(device: StepTable, variations: Mapping[str, Estimate]) -> StepTable:
    """Return a table device with some variations between devices."""
    return device.replace({k: rounded(spread.value) or None for k, spread in variations.items()})


def _device(steps: Mapping[str, np.ndarray], fitted: Device) -> StepTable:
    """Return a table of "up" and "down" steps in weights, with the other settings of `fitted`."""
    step = rounded(np.mean([rows[len(rows) // 2].mean() for rows in steps.values()]))
    settings: dict[str, object] = {
        f"steps_{name}": [[float(f"{size / step:.4g}") + 0.0 for size in row] for row in rows]
        for name, rows in steps.items()
    }
    settings |= {name: getattr(fitted, name) for name in ("w_min", "w_max", "stuck_fraction")}
    if fitted.write_noise:
        settings["write_noise"] = rounded(fitted.write_noise * fitted.step / step)
    return StepTable(step=step, **settings)  # type: ignore[arg-type]  # The class checks them.


def _nodes(name: str, places: np.ndarray, steps: np.ndarray, read_variance: float) -> np.ndarray:
    """Return equally likely steps at as many nodes as have enough steps, and a clear mean."""
    for count in range(_MOST_NODES, 2, -2):
        node = np.round((np.clip(places, -1, 1) + 1) / 2 * (count - 1))
        groups = {i: group for i in range(count) if len(group := steps[node == i]) >= _LEAST_STEPS}
        means = np.array([group.mean() for group in groups.values()])
        errors = [group.std() / len(group) ** 0.5 for group in groups.values()]
        if len(groups) >= max(3, 0.7 * count) and np.median(errors) <= 0.25 * np.median(means):
            rows = np.array([_equally_likely(group, read_variance) for group in groups.values()])
            return np.transpose(
                [np.interp(range(count), list(groups), quantile) for quantile in rows.T]
            )
    raise ValueError(
        f"table needs more {name} pulses than these {len(steps):,}, or less noise, to tell their"
        " mean along the range; measure more ramps, or leave it out"
    )


def _equally_likely(steps: np.ndarray, read_variance: float) -> np.ndarray:
    """Return equally likely steps which, with the noise of two reads, are spread like `steps`.

    The result starts as the means of equal parts of the sorted steps. Each round of expectation
    maximisation then deconvolves more of the normal read noise.
    """
    parts = np.sort(steps).repeat(_QUANTILES).reshape(_QUANTILES, -1).mean(1)
    some = np.quantile(steps, (np.arange(256) + 0.5) / 256)[:, None]
    # Reads that are narrower than the parts leave their shape as it is.
    for _ in range(_ROUNDS * bool(read_variance > steps.var() / _QUANTILES**2)):
        shares = special.softmax(-((some - parts) ** 2) / (2 * read_variance), 1) + 1e-12
        for axis in (0, 1) * 3:  # Each part keeps an equal share of the steps.
            shares /= shares.sum(axis, keepdims=True)
        parts = (shares * some).sum(0) / shares.sum(0)
    parts = np.sort(parts) - parts.mean()
    spread = max(steps.var() - read_variance, 0) ** 0.5
    return np.asarray(steps.mean() + parts * spread / (parts.std() or 1))

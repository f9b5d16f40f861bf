"""A fit, drawn over its data."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from jaxanalog._src.analysis.plot import plot_style
from jaxanalog._src.base import checks
from jaxanalog._src.fit.device_fit import DeviceFit
from jaxanalog._src.fit.files.memory_files import first_readings
from jaxanalog._src.fit.fit_result import error_in_words
from jaxanalog._src.fit.memory_fit import MemoryFit

_MOST_TRACES, _MOST_POINTS = 12, 50_000


def fit(found: DeviceFit | MemoryFit, *, part: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the result of `ja.fit.device` or `ja.fit.memory` over its readings, or a sample of them.

    Args:
        found: The result.
        part: Of a memory, its "programming" or its "drift"; by default the first that was measured.
        ax: Where to draw.

    >>> import jaxanalog as ja
    >>> from matplotlib.figure import Figure
    >>> data = ja.fit.MemoryData(np.linspace(9, 11, 20), targets=np.full(20, 10))
    >>> fit(ja.fit.memory(data), ax=Figure().add_subplot()).get_xlabel()
    'Target (µS)'
    """
    example = "the result of ja.fit.device or ja.fit.memory"
    checks.instance("found", found, kind=DeviceFit | MemoryFit, example=example)  # type: ignore[arg-type]
    known = parts(found)
    part = checks.choice("part", known[0] if part is None else part, options=known)
    ax = plot_style.axes(ax)
    if isinstance(found, DeviceFit):
        ax = _pulses(found, ax)
    else:
        ax = _programming(found, ax) if part == "programming" else _drift(found, ax)
    legend = ax.legend(
        fontsize="small",
        markerscale=2,
        frameon=False,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.16),
        ncols=4,
    )
    for handle in filter(None, legend.legend_handles):
        handle.set_alpha(1)
    return ax


def parts(found: DeviceFit | MemoryFit) -> list[str]:
    """Return the parts of a fit that were measured."""
    if isinstance(found, DeviceFit):
        return ["pulses"]
    columns = {"programming": found.data.targets, "drift": found.data.seconds}
    return [name for name, values in columns.items() if np.isfinite(values).any()]


def _dots(
    ax: Axes, x: np.ndarray, y: np.ndarray, label: str, color: str, marker: str = "o"
) -> None:
    """Draw readings as translucent dots, rasterized so that a vector file stays small."""
    ax.plot(
        x,
        y,
        marker,
        color=color,
        label=label,
        markersize=4,
        alpha=0.5,
        markeredgewidth=0,
        rasterized=True,
    )


def _some(count: int, most: int) -> slice:
    """Return a slice that takes at most `most` evenly spaced items of `count`."""
    return slice(None, None, -(-count // most) or 1)


def _fitted(found: DeviceFit) -> Iterator[np.ndarray]:
    """Yield traces as rows of pulse numbers, readings, directions and fitted values."""
    for columns in zip(found.data.readings, found.data.directions, found.curves, strict=True):
        if (is_fitted := np.isfinite(columns[2])).any():
            yield np.array([np.arange(len(is_fitted)), *columns])[:, is_fitted]


def _pulses(found: DeviceFit, ax: Axes) -> Axes:
    traces = list(_fitted(found))
    step = _some(len(traces), _MOST_TRACES).step | 1  # An odd step samples up and down ramps.
    pulse, reading, direction, curve = np.hstack(
        [np.c_[t, np.full(4, np.nan)] for t in traces[::step]]
    )
    for name, rows, color, marker in [
        ("Up pulses", direction > 0, plot_style.SKY, "^"),
        ("Down pulses", direction < 0, plot_style.ORANGE, "v"),
        ("No pulse", direction == 0, "gray", "o"),
    ]:
        if rows.sum() > len(traces[::step]):
            some = _some(rows.sum(), _MOST_POINTS)
            _dots(ax, pulse[rows][some], reading[rows][some], name, color, marker)
    width = 1.5 if len(traces) < 5 else 0.6
    ax.plot(
        pulse,
        curve,
        color="black",
        linewidth=width,
        label=f"{type(found.device).__name__}, mean response",
    )
    unit = found.data.unit
    y = "Conductance (µS)" if unit == "µS" else f"Reading ({unit or 'as in the file'})"
    shown = f"; {len(traces[::step])} of {len(traces):,} traces" * (step > 1)
    title = error_in_words(found.error, unit) + shown
    return plot_style.finished(ax, "Pulse number", y, title)


def _table(nodes: tuple[float, ...], values: tuple[float, ...], g: np.ndarray) -> np.ndarray:
    """Return a `Measured` memory's table at the conductances `g`."""
    return np.asarray(np.interp(g, nodes, np.broadcast_to(values, len(nodes))))


def _programming(found: MemoryFit, ax: Axes) -> Axes:
    data, memory = found.data, found.memory
    rows = first_readings(data, np.isfinite(found.curves))
    rows = rows[np.isfinite(data.targets[rows])][_some(len(rows), _MOST_POINTS)]
    targets = data.targets[rows]
    _dots(ax, targets, data.conductances[rows] - targets, "Devices", plot_style.SKY)
    g = np.linspace(targets.min(), targets.max(), 200)
    mean = _table(memory.targets, memory.programming_offset, g)
    reach = 2 * _table(memory.targets, memory.programming_noise, g)
    ax.plot(g, mean, color="black", label="Mean")
    ax.plot(g, mean + reach, "--", color=plot_style.RED, label="Two standard deviations")
    ax.plot(g, mean - reach, "--", color=plot_style.RED)
    title = f"Programming\n{error_in_words(found.error, 'µS')}"
    return plot_style.finished(ax, "Target (µS)", "Programmed less target (µS)", title)


def _drift(found: MemoryFit, ax: Axes) -> Axes:
    data, memory = found.data, found.memory
    rows = np.flatnonzero(np.isfinite(data.seconds + found.curves))
    rows = rows[_some(len(rows), _MOST_POINTS)]
    _dots(ax, data.seconds[rows], data.conductances[rows], "Readings", plot_style.SKY)
    times, levels = np.unique(data.seconds[rows]), np.array(memory.levels)
    exponents = _table(memory.levels, memory.exponent, levels)
    curves = levels * (1 + (times[:, None] - found.start) / memory.onset) ** -exponents
    ax.plot(times, curves, color="black")[0].set_label("Mean drift of each level")
    if found.start:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=times[1])
    title = f"Drift\n{error_in_words(found.error, 'µS')}"
    return plot_style.finished(ax, "Time (s)", "Conductance (µS)", title)

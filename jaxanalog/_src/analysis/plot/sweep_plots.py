"""Figures of a sweep."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxanalog._src.analysis.plot import plot_style
from jaxanalog._src.analysis.sweep.sweep_table import SweepTable
from jaxanalog._src.base import checks

_NAMES = {
    "seconds": "Time since programming (s)",
    "energy": "Estimated energy (J)",
    "latency": "Estimated latency (s)",
    "area": "Estimated area (m²)",
}


def _chosen(
    table: SweepTable, metric: str | None, x: str | None = None
) -> tuple[dict[str, list[Any]], np.ndarray]:
    """Return the columns that vary, and the mean with its interval, in the rows of one metric."""
    checks.instance("table", table, kind=SweepTable, example="the result of ja.sweep")
    labels = dict(table.labels)
    names = labels.pop("metric", [None] * len(table))
    if "metric" in table.labels and (metric is not None or len(set(names)) > 1):
        checks.choice("metric", metric, options=list(dict.fromkeys(names)))
    elif metric is not None:
        raise ValueError(f"metric is {metric!r}, but the table's has no name; leave it out")
    rows = _rows(table, metric)
    columns = {name: [values[i] for i in rows] for name, values in labels.items()}
    varying = {name: values for name, values in columns.items() if len(set(values)) > 1}
    if not columns:
        raise ValueError("table has one point; sweep over a field, or over seconds")
    return varying | {name: columns[name] for name in [x] if name in columns} or columns, np.array(
        [table[name][rows] for name in ("mean", "low", "high")]
    )


def _rows(table: SweepTable, metric: str | None) -> list[int]:
    names = table.labels.get("metric", [None] * len(table))
    return [i for i, name in enumerate(names) if metric in (None, name)]


def _text(value: Any) -> str:
    return plot_style.plain(
        "none" if value is None else f"{value:.4g}" if isinstance(value, float) else value
    )


def _is_numeric(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def _title(table: SweepTable) -> str:
    if (chips := table.samples.shape[1]) == 1:
        return "One chip"
    return f"Mean of {chips} chips, with its {100 * table.confidence:g} % interval"


def _metric(table: SweepTable, metric: str | None, label: str | None) -> str:
    return label or metric or table.labels.get("metric", ["Metric"])[0]


def sweep(
    table: SweepTable,
    x: str | None = None,
    *,
    metric: str | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean and its interval against one column, with a line for each value of the others.

    Args:
        table: The result of `ja.sweep` or `ja.sensitivity`.
        x: The column; by default the last that varies. A cost, such as "energy", takes the place of
            that one, whose values then mark the points.
        metric: Which, if the table has several.
        label: The metric's name and unit, for its axis.
        ax: Where to draw.
    """
    columns, (mean, _, high) = _chosen(table, metric, x)
    x = checks.choice("x", list(columns)[-1] if x is None else x, options=[*columns, *table.costs])
    ax, last = plot_style.axes(ax), list(columns)[-1]
    values, title = columns.pop(x if x in columns else last), _title(table)
    if x in table.costs:
        marks, values = values, [table.costs[x][i] for i in _rows(table, metric)]
        title += f"; points by {last}"
        if np.isinf(values).any():
            title += "; a perfect converter lies at infinity"
        for mark, place in zip(marks, zip(values, mean, strict=True), strict=True):
            ax.annotate(_text(mark), place, (4, -11), textcoords="offset points", fontsize="small")
    levels, is_numeric = list(dict.fromkeys(values)), _is_numeric(values)
    places = np.array(values if is_numeric else list(map(levels.index, values)))
    lines = [
        ", ".join(f"{_text(k)} = {_text(v[i])}" for k, v in columns.items())
        for i in range(len(mean))
    ]
    for number, name in enumerate(dict.fromkeys(lines)):
        rows = sorted((i for i, line in enumerate(lines) if line == name), key=places.__getitem__)
        style: Any = plot_style.series(number, marked=True) | (
            {} if is_numeric else {"linestyle": "none"}
        )
        ax.errorbar(places[rows], mean[rows], (high - mean)[rows], capsize=3, label=name, **style)
    largest = places[np.isfinite(places)].max(initial=0)
    if not is_numeric:
        ax.set_xticks(range(len(levels)), list(map(_text, levels)), rotation=90 * (len(levels) > 6))
    elif places.min() >= 0 and largest > 50 * places[places > 0].min(initial=np.inf):
        ax.set_xscale("log") if places.min() else ax.set_xscale(
            "symlog", linthresh=places[places > 0].min()
        )
    elif places.dtype.kind == "i":
        ax.locator_params("x", integer=True)
    return plot_style.finished(ax, _NAMES.get(x, x), _metric(table, metric, label), title)


def heat_map(
    table: SweepTable,
    x: str | None = None,
    y: str | None = None,
    *,
    metric: str | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean over two columns, and write it into each cell with the reach of its interval.

    The arguments are those of `sweep`. No third column may vary.
    """
    columns, (mean, _, high) = _chosen(table, metric)
    if len(columns) != 2:
        raise ValueError(
            f"table varies in {', '.join(columns)}; sweep over two, or use ja.plot.sweep"
        )
    x = checks.choice("x", x or [name for name in columns if name != y][-1], options=list(columns))
    others = [name for name in columns if name != x]
    y = checks.choice("y", y or others[0], options=others)
    across, up = (list(dict.fromkeys(columns[name])) for name in (x, y))
    cells = [(up.index(b), across.index(a)) for a, b in zip(columns[x], columns[y], strict=True)]
    ax, grid = plot_style.axes(ax), np.full((len(up), len(across)), np.nan)
    grid[tuple(np.transpose(cells))] = mean
    image = ax.imshow(grid, "viridis", origin="lower", aspect="auto")
    for (row, column), value, reach in zip(cells, mean, high - mean, strict=True):
        text = f"{value:.3g}" + f"\n±{reach:.2g}" * bool(np.isfinite(reach))
        color = "white" if np.isfinite(value) and value < np.mean(image.get_clim()) else "black"
        ax.text(column, row, text, color=color, ha="center", va="center", fontsize="small")
    ax.set_xticks(range(len(across)), list(map(_text, across)))
    ax.set_yticks(range(len(up)), list(map(_text, up)))
    ax.figure.colorbar(image, ax=ax, label=plot_style.plain(_metric(table, metric, label)))
    plot_style.finished(ax, _NAMES.get(x, x), _NAMES.get(y, y), _title(table)).grid(False)
    return ax

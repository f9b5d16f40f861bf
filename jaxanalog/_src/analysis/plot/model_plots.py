"""Figures of a tile or a model."""

import itertools
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Patch, Rectangle

from jaxanalog._src.analysis.plot import plot_style
from jaxanalog._src.base.text_table import naturally
from jaxanalog._src.frontends import inference, layer_views
from jaxanalog._src.frontends.layer_views import Tile
from jaxanalog._src.tile import bare_tile
from jaxanalog._src.tile.tile_state import TileState

_MOST_POINTS, _MOST_LAYERS = 20_000, 6


def product_error(
    state: TileState, x: ArrayLike, *, key: Array | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the error of each output of `ja.tile.forward(key, state, x)` against its exact value."""
    y = np.ravel(bare_tile.forward(key, state, x))
    (layer,) = layer_views.layers(state).values()
    exact = np.ravel(np.asarray(x, float) @ np.asarray(layer.kernel, float))
    ax, some = plot_style.axes(ax), slice(None, None, 1 + len(y) // _MOST_POINTS)
    ax.plot(
        exact[some],
        (y - exact)[some],
        ".",
        color=plot_style.BLUE,
        markersize=2,
        alpha=0.4,
        rasterized=True,
    )
    ax.axhline(0, color="black", linewidth=0.8)
    share = np.linalg.norm(y - exact) / (np.linalg.norm(exact) or np.nan)
    unit = "(input x weight)"
    return plot_style.finished(
        ax, f"Exact output {unit}", f"Error {unit}", f"Relative error {share:.1%}"
    )


def _histograms(ax: Axes | None, parts: list[tuple[str, Any]], x: str, noun: str) -> Axes:
    """Draw each layer's values, or all as one if there are many layers."""
    found: dict[str, list[np.ndarray]] = {}
    is_pooled = len({name for name, _ in parts}) > _MOST_LAYERS
    for name, values in sorted(parts, key=lambda part: naturally(part[0])):
        found.setdefault("All layers" if is_pooled else name, []).append(np.ravel(values))
    layers = {name: np.concatenate(own, dtype=np.float32) for name, own in found.items()}
    for name, values in layers.items():
        if not np.isfinite(values).all():
            raise ValueError(f"{name or 'model'} has {noun} that are not finite; lower the rate")
    edges = np.histogram_bin_edges([f(v) for v in layers.values() for f in (np.min, np.max)], 60)
    ax = plot_style.axes(ax)
    for number, (name, values) in enumerate(layers.items()):
        shares = 100 * np.histogram(values, edges)[0] / len(values)
        ax.stairs(
            shares, edges, label=plot_style.plain(name), linewidth=1.5, **plot_style.series(number)
        )
    return plot_style.finished(ax, x, f"Share of the {noun} (% a bin)")


def weights(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a histogram of what each analog layer's devices are meant to hold."""
    parts = [(one.layer, one.device_weights) for one in layer_views.tiles(model).values()]
    return _histograms(ax, parts, "Weight (device units)", "weights")


def conductances(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a histogram of each programmed layer's conductances, on a logarithmic axis."""
    arrays = inference.conductances(model).items()
    parts = [(name.rpartition("tile_")[0].removesuffix("/"), g) for name, g in arrays]
    ax = _histograms(ax, parts, "Conductance (µS)", "devices")
    ax.set_yscale("log")  # Half of a pair's devices lie near zero.
    return ax


def layout(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw each analog layer's tiles to scale, with the cells that hold a weight filled in."""
    tiles, ax = layer_views.tiles(model).values(), plot_style.axes(ax)
    layers = {name: list(own) for name, own in itertools.groupby(tiles, lambda one: one.layer)}
    frames, filled, ticks, left = [], [], {}, 0.0
    sizes = {name: _size(own) for name, own in layers.items()}
    gap = 0.06 * max(map(max, sizes.values()))
    for name in sorted(layers, key=naturally):
        own, (height, width) = layers[name], sizes[name]
        rows, columns = (
            sorted({getattr(t, side).start for t in own}) for side in ("rows", "columns")
        )
        for one in own:
            corner = (
                left + width * columns.index(one.columns.start),
                height * rows.index(one.rows.start),
            )
            frames.append(Rectangle(corner, width, height))
            filled.append(Rectangle(corner, *one.weights.shape[:-3:-1]))
        stack = int(np.prod(own[0].weights.shape[:-2]))
        shape = f"{own[-1].rows.stop}x{own[-1].columns.stop}" + f", {stack} times" * (stack > 1)
        if sliced := own[0].config.slicing:
            shape += f", in {len(sliced.levels)} slices" * (len(sliced.levels) > 1)
        ticks[left + width * len(columns) / 2] = f"{plot_style.plain(name)}\n{shape}".lstrip("\n")
        left += width * len(columns) + 3 * gap
    ax.add_collection(PatchCollection(filled, facecolor=plot_style.SKY, edgecolor="none"))
    ax.add_collection(PatchCollection(frames, facecolor="none", edgecolor="black", linewidth=0.8))
    bottom = max(frame.get_y() + frame.get_height() for frame in frames)
    ax.set(xlim=(-gap, left - 2 * gap), ylim=(bottom + gap, -gap), aspect="equal")
    ax.set_xticks(list(ticks), ticks.values(), fontsize="small", rotation=90 * (len(ticks) > 5))
    plot_style.finished(ax, "Layer, and its inputs x outputs", "Input lines").grid(False)
    keys = [
        Patch(facecolor="none", edgecolor="black", label="Tile"),
        Patch(color=plot_style.SKY, label="Cells in use"),
    ]
    ax.legend(
        handles=keys,
        fontsize="small",
        ncols=2,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        frameon=False,
    )
    return ax


def _size(tiles: list[Tile]) -> tuple[int, int]:
    """Return the lines of a layer's tiles. One without a limit is as large as it needs to be."""
    config, (rows, columns) = tiles[0].config, tiles[0].weights.shape[-2:]
    return config.max_inputs or rows, config.max_outputs or columns

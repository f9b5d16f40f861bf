"""Figures of a tile or a model."""

import itertools
from collections.abc import Sequence

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Patch, Rectangle

from jaxanalog._src.analysis.plot import plot_style
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.text_table import naturally
from jaxanalog._src.frontends import inference, layer_views
from jaxanalog._src.frontends.layer_views import Tile
from jaxanalog._src.tile import bare_tile
from jaxanalog._src.tile.tile_state import TileState

_MOST_POINTS, _MOST_LAYERS = 20_000, 6


def product_error(
    state: TileState, x: ArrayLike, *, key: Array | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the error of each output of `ja.tile.forward(key, state, x)` against its exact value.

    Both are in the units of an input times a weight. The title has the relative error,
    `norm(y - x @ w) / norm(x @ w)`.
    """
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


def _histograms(ax: Axes | None, parts: Sequence[tuple[str, ArrayLike]], x: str, noun: str) -> Axes:
    """Draw a histogram for each layer, from its tiles' values, or one for all if there are many."""
    by_layer: dict[str, list[np.ndarray]] = {}
    is_pooled = len({name for name, _ in parts}) > _MOST_LAYERS
    for name, tile in sorted(parts, key=lambda part: naturally(part[0])):
        by_layer.setdefault("All layers" if is_pooled else name, []).append(np.ravel(tile))
    layers = {name: np.concatenate(tiles, dtype=np.float32) for name, tiles in by_layer.items()}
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


def weights(model: PyTree, *, ax: Axes | None = None) -> Axes:
    """Draw a histogram of the weights that each analog layer's devices are meant to hold.

    They are in device units: `kernel / weight_scale`, on a tile with weight scaling.
    """
    parts = [(tile.layer, tile.device_weights) for tile in layer_views.tiles(model).values()]
    return _histograms(ax, parts, "Weight (device units)", "weights")


def conductances(model: PyTree, *, ax: Axes | None = None) -> Axes:
    """Draw a histogram of each programmed layer's conductances in µS, on a logarithmic axis.

    >>> import jax, jaxanalog as ja
    >>> from matplotlib.figure import Figure
    >>> state = ja.tile.init(None, np.eye(2))
    >>> state = ja.tile.program(jax.random.key(0), state, ja.memories.Measured())
    >>> conductances(state, ax=Figure().subplots()).get_xlabel()
    'Conductance (µS)'
    """
    arrays = inference.conductances(model).items()
    parts = [(name.rpartition("tile_")[0].removesuffix("/"), g) for name, g in arrays]
    ax = _histograms(ax, parts, "Conductance (µS)", "devices")
    ax.set_yscale("log")  # Half of a pair's devices lie near zero.
    return ax


def layout(model: PyTree, *, ax: Axes | None = None) -> Axes:
    """Draw each analog layer's tiles to scale, in lines, with the cells in use filled in.

    >>> import jaxanalog as ja
    >>> from matplotlib.figure import Figure
    >>> state = ja.tile.init(None, np.ones((6, 3)), ja.TileConfig(max_inputs=4))
    >>> layout(state, ax=Figure().subplots()).get_xticklabels()[0].get_text()
    '6x3'
    """
    all_tiles, ax = layer_views.tiles(model).values(), plot_style.axes(ax)
    by_layer = itertools.groupby(all_tiles, lambda tile: tile.layer)
    layers = {name: list(tiles) for name, tiles in by_layer}
    sizes = {name: _tile_size(tiles[0]) for name, tiles in layers.items()}
    gap = 0.06 * max(max(size) for size in sizes.values())
    frames, filled, ticks, left = [], [], {}, 0.0
    for name in sorted(layers, key=naturally):
        tiles, (height, width) = layers[name], sizes[name]
        rows = sorted({tile.rows.start for tile in tiles})
        columns = sorted({tile.columns.start for tile in tiles})
        for tile in tiles:
            row, column = rows.index(tile.rows.start), columns.index(tile.columns.start)
            corner = (left + width * column, height * row)
            inputs, outputs = tile.weights.shape[-2:]
            frames.append(Rectangle(corner, width, height))
            filled.append(Rectangle(corner, outputs, inputs))
        ticks[left + width * len(columns) / 2] = _layer_label(name, tiles)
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


def _tile_size(tile: Tile) -> tuple[int, int]:
    """Return a tile's input and output lines. One without a limit is as large as it needs to be."""
    inputs, outputs = tile.weights.shape[-2:]
    return tile.config.max_inputs or inputs, tile.config.max_outputs or outputs


def _layer_label(name: str, tiles: list[Tile]) -> str:
    """Return a layer's name over its matrix's shape, with any stack and slices."""
    stack = int(np.prod(tiles[0].weights.shape[:-2]))
    shape = f"{tiles[-1].rows.stop}x{tiles[-1].columns.stop}" + f", {stack} times" * (stack > 1)
    if slicing := tiles[0].config.slicing:
        shape += f", in {len(slicing.levels)} slices" * (len(slicing.levels) > 1)
    return f"{plot_style.plain(name)}\n{shape}".lstrip("\n")

"""Programmed conductances, out of crossbars and into them, tile by tile."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import EllipsisType

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.layout import Split
from jaxanalog._src.model.programming import Crossbars, check_programmed
from jaxanalog._src.read import programmed_layer
from jaxanalog._src.read.crossbar import Crossbar
from jaxanalog._src.read.programmed_layer import programming_of


def _slices(split: Split, groups: int = 1) -> list[slice]:
    ends = np.cumsum([0, *split.sizes * groups]).tolist()
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def places(
    path: str, crossbar: Crossbar, *, by_slice: bool = True
) -> Iterator[tuple[str, tuple[EllipsisType, slice, slice]]]:
    """Yield each tile's name, and its index into the conductances.

    Without `by_slice`, a sliced tile counts as one, and the index is into the weight matrix.
    """
    placement = crossbar.placement
    layout = placement.wide_layout if by_slice else placement.layout
    rows, columns = _slices(layout.inputs), _slices(layout.outputs, layout.groups)
    sliced, each = by_slice and placement.tile.slicing, len(placement.layout.outputs.sizes)
    numbers = np.ndindex(layout.groups, len(layout.outputs.sizes) // each, each)
    endings = [f"{group * each + j}" + f"/slice_{k}" * bool(sliced) for group, k, j in numbers]
    for i, down in enumerate(rows):
        for ending, along in zip(endings, columns, strict=True):
            yield f"{path}/tile_{i}_{ending}".removeprefix("/"), (..., down, along)


def exported(crossbars: Crossbars) -> dict[str, np.ndarray]:
    """Return each tile's conductances, as they are now."""
    check_programmed(crossbars, "call program first")
    return {
        name: whole[place].copy()
        for path, crossbar in crossbars.items()
        for whole in [np.asarray(programming_of(crossbar).conductances)]
        for name, place in places(path, crossbar)
    }


def imported(crossbars: Crossbars, given: Mapping[str, ArrayLike]) -> Crossbars:
    """Return the crossbars that own any of the `given` tiles, with those conductances."""
    example = "a dict by tile, as ja.inference.conductances returns"
    checks.instance("conductances", given, kind=Mapping, example=example)
    check_programmed(crossbars, "call program first, which sets the scales that conductances have")
    known = {name: (p, place) for p, c in crossbars.items() for name, place in places(p, c)}
    if not len(given):
        raise ValueError(f"conductances is empty; use {example}")
    wholes: dict[str, np.ndarray] = {}
    for name in given:
        path, place = known[checks.choice("a tile's name", name, options=list(known))]
        if path not in wholes:
            wholes[path] = np.array(programming_of(crossbars[path]).conductances)
        old = wholes[path][place]
        wholes[path][place] = _vetted(name, given[name], old, crossbars[path].memory.g_max)
    return {
        path: replace(
            crossbars[path],
            programming=programmed_layer.measured(crossbars[path], jnp.asarray(whole)),
        )
        for path, whole in wholes.items()
    }


def _vetted(name: str, value: ArrayLike, old: np.ndarray, g_max: float) -> np.ndarray:
    """Return one tile's measured conductances, if their shape and their range are plausible."""
    try:
        g = np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {checks.describe(value)}; use an array of numbers") from None
    if g.shape != old.shape:
        raise ValueError(f"{name} has shape {g.shape}; use [devices, inputs, outputs], {old.shape}")
    if not np.isfinite(g).all():
        raise ValueError(f"{name} is not finite everywhere; fill in the devices that were not read")
    most = max(2 * g_max, old.max())  # Noise takes some devices past g_max.
    if g.min() < min(old.min(), 0) or g.max() > most or 0 < g.max() < 1e-3 * min(g_max, old.max()):
        raise ValueError(
            f"{name} runs from {g.min():.3g} to {g.max():.3g}, out of range for a g_max of {g_max};"
            f" give microsiemens from 0 to {most:.3g}"
        )
    return g

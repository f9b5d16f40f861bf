"""Finding the layers in the argument of a counted function, and what each of them takes."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxanalog._src.frontends.adapters import adapter_of, is_nnx
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.read import cost_events
from jaxanalog._src.read.crossbar import programmed_layer
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.tile import tile_crossbars as tiles
from jaxanalog._src.tile.tile_state import TileState
from jaxanalog._src.traces.analog_weight import AnalogWeight
from jaxanalog._src.traces.paths import parameters


def _is_tile(node: Any) -> bool:
    return isinstance(node, TileState)


def crossbars(model: Any) -> Crossbars:
    """Return the crossbars by the paths under which they report."""
    if is_nnx(model):
        return {p: layer._crossbar() for p, layer in adapter_of(model).found_layers(model).items()}
    if any(map(_is_tile, jax.tree.leaves(model, is_leaf=_is_tile))):
        found = tiles.crossbars(model)
        return found if len(found) > 1 else {"": next(iter(found.values()))}
    params = model.get("params", model) if isinstance(model, Mapping) else model
    return {
        path.rpartition("/")[0]: Crossbar(box[...], None, box._placement).with_variables(
            box._held or {}
        )
        for path, box in parameters(getattr(params, "params", params)).items()
        if isinstance(box, AnalogWeight) and box._placement and path.rpartition("/")[2] == "kernel"
    }


@contextlib.contextmanager
def labelled(model: Any) -> Iterator[Any]:
    """Yield the model with layers that know their paths, as Linen's always do."""
    if is_nnx(model):
        with adapter_of(model).labelled(model):
            yield model
    elif any(map(_is_tile, jax.tree.leaves(model, is_leaf=_is_tile))):
        found, labels = tiles.crossbars(model), map(cost_events.Label, crossbars(model))
        changed = {
            path: dataclasses.replace(crossbar, label=next(labels))
            for path, crossbar in found.items()
        }
        yield tiles.with_crossbars(model, changed)
    else:
        yield model


def unlabelled(tree: Any) -> Any:
    """Return a result without the labels of any bare tiles in it."""

    def one(node: Any) -> Any:
        if not _is_tile(node):
            return node
        return dataclasses.replace(node, _own={k: v for k, v in node._own.items() if k != "label"})

    return jax.tree.map(one, tree, is_leaf=_is_tile)


def sizes(crossbar: Crossbar, arrays: tuple[int, ...]) -> dict[str, int]:
    """Return what a layer takes. `arrays` is that of an optimizer's report, or empty."""
    tile, layout = crossbar.placement.tile, crossbar.placement.wide_layout
    if tile.bypass:
        return {}
    layers, arrays = math.prod(crossbar.stack), arrays or (programmed_layer.devices_of(crossbar),)
    dacs, adcs = cost_events.converters(tile.forward)
    return {
        "tiles": layers * len(arrays) * layout.tiles,
        "cells": layers * sum(arrays) * layout.n_in * layout.n_out,
        "dacs" + dacs: layers * layout.n_in * layout.groups * len(layout.outputs.sizes),
        "adcs" + adcs: layers * layout.n_out * len(layout.inputs.sizes),
    }

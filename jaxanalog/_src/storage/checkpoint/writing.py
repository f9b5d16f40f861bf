"""Writing a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxanalog._src.base import checks
from jaxanalog._src.storage.checkpoint import (
    array_store,
    folders,
    hardware_record,
    leaf_names,
    matrix_kinds,
    state_parts,
)


def save(
    folder: folders.Folder,
    model: Any,
    optimizer: Any = None,
    *,
    step: int | None = None,
    extra: Any = None,
    metadata: Mapping[str, Any] | None = None,
    keep: int | None = None,
) -> Path:
    """Add a checkpoint to a folder, and return its path. It appears whole or not at all.

    With several processes, all must make the call, and see the same folder.

    Args:
        folder: It is made if it does not exist.
        model: An NNX module; Linen's variables, parameters or `TrainState`; or a `TileState`.
            It may be digital, or programmed. Under pmap, pass one replica.
        optimizer: An `nnx.Optimizer`, or optax's state. In memory, it holds the devices.
        step: The checkpoint's number, after all that the folder has. By default the next.
        extra: Any other pytree of arrays, such as the key of Linen's noise.
        metadata: Anything that JSON can hold, such as the place in the data.
        keep: Then delete all but the latest so many. By default all stay.
    """
    path = folders.as_path(folder)
    step = checks.optional(checks.integer)("step", step, at_least=0)
    keep = checks.optional(checks.integer)("keep", keep, at_least=1)
    if state_parts.is_transformation(optimizer):
        raise TypeError("optimizer is an optax transformation; pass its state")
    leaves: dict[str, Any] = {}
    entries: dict[str, array_store.Entry] = {}
    layers: dict[str, hardware_record.Layer] = {}
    holders: dict[str, Any] = {}
    matrices: dict[str, bool] = {}
    for part, tree in state_parts.split(model, optimizer, extra).items():
        leaves |= (own := leaf_names.flatten(part, tree)[0])
        entries |= {name: array_store.entry(name, leaf) for name, leaf in own.items()}
        layers |= {} if part == state_parts.OPTIMIZER else hardware_record.layers(part, tree, own)
        holders |= leaf_names.nodes(part, tree, hardware_record.HOLDERS)
        matrices |= matrix_kinds.types(part, tree)
    hardware = hardware_record.described(layers, holders, leaves) | {matrix_kinds.KEY: matrices}
    record = {"metadata": _plain(metadata), "arrays": entries}
    return folders.write(
        path, step, keep, hardware, record, lambda path: array_store.write(path, leaves, entries)
    )


def _plain(metadata: Mapping[str, Any] | None) -> Any:
    def listed(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds {checks.describe(value)}")
        return value.tolist()

    checks.optional(checks.instance)("metadata", metadata, kind=Mapping, example="a dict")
    try:
        return json.loads(json.dumps(dict(metadata or {}), default=listed))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"metadata is not JSON ({error}); use dicts, lists, numbers and text"
        ) from None

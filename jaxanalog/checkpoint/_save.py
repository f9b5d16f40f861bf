"""Writing a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxanalog import _checks
from jaxanalog.checkpoint import _arrays, _folders, _hardware, _matrices, _parts, _trees


def save(
    folder: _folders.Folder,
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
    path = _folders.as_path(folder)
    step = _checks.optional(_checks.integer)("step", step, at_least=0)
    keep = _checks.optional(_checks.integer)("keep", keep, at_least=1)
    if _parts.is_transformation(optimizer):
        raise TypeError("optimizer is an optax transformation; pass its state")
    leaves: dict[str, Any] = {}
    entries: dict[str, _arrays.Entry] = {}
    layers: dict[str, _hardware.Layer] = {}
    holders: dict[str, Any] = {}
    matrices: dict[str, bool] = {}
    for part, tree in _parts.split(model, optimizer, extra).items():
        leaves |= (own := _trees.flatten(part, tree)[0])
        entries |= {name: _arrays.entry(name, leaf) for name, leaf in own.items()}
        layers |= {} if part == _parts.OPTIMIZER else _hardware.layers(part, tree, own)
        holders |= _trees.nodes(part, tree, _hardware.HOLDERS)
        matrices |= _matrices.types(part, tree)
    hardware = _hardware.described(layers, holders, leaves) | {_matrices.KEY: matrices}
    record = {"metadata": _plain(metadata), "arrays": entries}
    return _folders.write(
        path, step, keep, hardware, record, lambda path: _arrays.write(path, leaves, entries)
    )


def _plain(metadata: Mapping[str, Any] | None) -> Any:
    def listed(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds {_checks.describe(value)}")
        return value.tolist()

    _checks.optional(_checks.instance)("metadata", metadata, kind=Mapping, example="a dict")
    try:
        return json.loads(json.dumps(dict(metadata or {}), default=listed))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"metadata is not JSON ({error}); use dicts, lists, numbers and text"
        ) from None

"""`save` and `load`: a model, its optimizer and its hardware, to and from a checkpoint."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from etils import epath  # type: ignore[import-untyped]

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import processes
from jaxanalog._src.storage.checkpoint import (
    array_store,
    changed_hardware,
    folders,
    hardware_record,
    leaf_names,
    state_parts,
)
from jaxanalog._src.storage.checkpoint.changed_hardware import ChangedLayers
from jaxanalog._src.storage.checkpoint.filling import Filler
from jaxanalog._src.storage.checkpoint.state_parts import MODEL, OPTIMIZER
from jaxanalog._src.storage.config_tables import Table


def save(
    folder: folders.Folder,
    model: PyTree,
    optimizer: PyTree = None,
    *,
    step: int | None = None,
    extra: PyTree = None,
    metadata: Mapping[str, object] | None = None,
    keep: int | None = None,
) -> Path | epath.Path:
    """Add a checkpoint to a folder, and return its path. It appears whole or not at all.

    With several processes, all must make the call, and see the same folder.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(folder, {"gain": 2.0}, step=100, metadata={"epoch": 3}).name
    'step-100'

    Args:
        folder: A local or mounted folder, or "gs://bucket/name". It is made if it does not exist.
        model: An NNX module; Linen's variables, parameters or `TrainState`; or a `TileState`.
            It may be digital, or programmed. Under pmap, pass one replica.
        optimizer: An `nnx.Optimizer`, or optax's state. For training in memory, this holds the
            device state.
        step: The checkpoint's number, above all that the folder has. By default the next.
        extra: Any other pytree of arrays, such as the key of Linen's noise.
        metadata: Anything that JSON can hold, such as the place in the data.
        keep: How many of the latest checkpoints stay, once this one is whole. By default all.
    """
    path = folders.as_destination(folder)
    step = checks.optional(checks.integer)("step", step, at_least=0)
    keep = checks.optional(checks.integer)("keep", keep, at_least=1)
    if state_parts.is_transformation(optimizer):
        raise TypeError("optimizer is an optax transformation; pass its state")
    leaves: dict[str, PyTree] = {}
    entries: dict[str, folders.Entry] = {}
    parts = state_parts.split(model, optimizer, extra)
    for part, tree in parts.items():
        part_leaves, _ = leaf_names.flatten(part, tree)
        leaves |= part_leaves
        entries |= {name: array_store.entry_of(name, leaf) for name, leaf in part_leaves.items()}
    hardware, plain_metadata = hardware_record.described(parts, leaves), _as_json(metadata)

    from jaxanalog._src.storage.checkpoint import step_manager  # Importing Orbax takes a second.

    number = processes.on_first(lambda: step_manager.next_step(path, step))
    index = folders.Index(step=number, metadata=plain_metadata, arrays=entries)
    arrays = array_store.to_store(leaves, entries)
    written = step_manager.add_step(path, arrays, hardware, index, keep)
    return written if folders.is_remote(written) else Path(written)


def _as_json(metadata: Mapping[str, object] | None) -> Table:
    """Return the user's metadata as JSON gives it back, with arrays as lists."""

    def listed(value: object) -> object:
        if not hasattr(value, "tolist"):
            raise TypeError(f"it holds {checks.describe(value)}")
        return value.tolist()

    checks.optional(checks.instance)("metadata", metadata, kind=Mapping, example="a dict")
    try:
        return dict(json.loads(json.dumps(dict(metadata or {}), default=listed)))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"metadata is not JSON ({error}); use dicts, lists, numbers and text"
        ) from None


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Loaded:
    """What `load` returns.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     load(save(folder, {"old": 1.0}), {"new": 0.0}, strict=False)
    Loaded(step=0, missing=['model/new'], unexpected=['model/old'])

    Attributes:
        model: A new model, in the form that was passed to `load`.
        optimizer: A new optimizer in the form that was passed, or None if none was. For an optax
            transformation, its state, or with an NNX model an `nnx.Optimizer`.
        extra: A new pytree like the one that was passed as `extra`, or None if none was.
        step: The checkpoint's number.
        metadata: The metadata that was given to `save`, as JSON holds it.
        missing: The names of the arrays that the checkpoint lacks. They kept their values.
        unexpected: The names of the checkpoint's arrays for which there was no place.
    """

    model: PyTree
    optimizer: PyTree
    extra: PyTree
    step: int
    metadata: dict[str, PyTree]
    missing: list[str]
    unexpected: list[str]

    def __repr__(self) -> str:
        return f"Loaded(step={self.step}, missing={self.missing}, unexpected={self.unexpected})"


def load(
    folder: folders.Folder,
    model: PyTree,
    optimizer: PyTree = None,
    *,
    step: int | None = None,
    extra: PyTree = None,
    hardware: str | None = None,
    strict: bool = True,
    custom: Mapping[str, object] | None = None,
) -> Loaded:
    """Return new objects like `model`, `optimizer` and `extra`, with a checkpoint's arrays.

    The arguments are left alone, and may be abstract. Each array is sharded as the one whose place
    it takes, however it was saved. A part that is None is not loaded.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = save(folder, {"gain": 2.0})
    ...     load(folder, {"gain": 0.0}).model
    {'gain': 2.0}

    Args:
        folder: The folder that was given to `save`, or one checkpoint in it.
        model: An NNX module; Linen's variables, parameters or `TrainState`; or a `TileState`. A
            digital checkpoint loads into an analog model, and the reverse.
        optimizer: An `nnx.Optimizer` or optax's state; or an optax transformation, whose state is
            then made here.
        step: The checkpoint's number. By default the latest.
        extra: A pytree like the one that was saved as `extra`.
        hardware: Needed where the tiles, memory, devices or algorithm are not the saved ones. With
            "saved" the results take the checkpoint's hardware. With "own" they keep that of the
            arguments, and get the weights and whatever else applies to it.
        strict: Whether arrays that only one side has are an error, or are listed in the result.
        custom: Your own devices and functions that the saved hardware has and the arguments lack,
            by their names in the checkpoint, "module:name". Each must give the values that the
            saved one gave.
    """
    choice = checks.optional(checks.choice)("hardware", hardware, options=("saved", "own"))
    step = checks.optional(checks.integer)("step", step, at_least=0)
    checks.optional(checks.instance)(
        "custom", custom, kind=Mapping, example="{'module:Class': Class}"
    )
    parts, strict = state_parts.split(model, optimizer, extra), checks.flag("strict", strict)
    saved = folders.opened(folders.as_path(folder), step)
    saved_hardware = hardware_record.SavedHardware(saved.hardware, custom or {})
    filler = Filler(saved, strict)

    took_other_tiles = False
    for part, tree in parts.items():
        is_complex = hardware_record.complex_matrices(part, tree)
        hardware_record.check_matrices(saved.hardware.get("is_complex", {}), is_complex)
        if part != OPTIMIZER:
            layers = ChangedLayers(part, tree, saved_hardware, filler)
            hardware_record.choose(choice, layers.differences)
            tree = layers.on_chosen(choice)
            took_other_tiles = choice == "saved" and layers.has_other_tiles
        elif took_other_tiles or state_parts.is_transformation(tree):
            tree = state_parts.initial_optimizer(model, parts[MODEL], tree)
        tree = changed_hardware.on_chosen(part, tree, saved_hardware, choice, filler.exceptions)
        parts[part] = filler.filled(part, tree)
        if "is_complex" not in saved.hardware and part != OPTIMIZER:
            real = hardware_record.matrices_saved_as_real(part, parts[part])
            hardware_record.check_matrices(dict.fromkeys(real, False), is_complex)
    return Loaded(
        *state_parts.joined(model, parts),
        step=saved.index_file["step"],
        metadata=saved.index_file["metadata"],
        missing=filler.missing,
        unexpected=filler.unexpected,
    )

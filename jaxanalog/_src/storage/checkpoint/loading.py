"""Reading a checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxanalog._src.base import checks
from jaxanalog._src.storage.checkpoint import (
    changed_devices,
    folders,
    hardware_record,
    matrix_kinds,
    state_parts,
)
from jaxanalog._src.storage.checkpoint.changed_layers import Layers
from jaxanalog._src.storage.checkpoint.filling import Filler


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Loaded:
    """What `load` returns.

    Attributes:
        model: A new model, in the form that was passed.
        optimizer: Likewise, or None. For an optax transformation, its state or `nnx.Optimizer`.
        extra: Likewise.
        step: The checkpoint's number.
        metadata: What was saved as that.
        missing: The names of the arrays that the checkpoint lacks. They kept their values.
        unexpected: The names of its arrays for which there was no place.
    """

    model: Any
    optimizer: Any
    extra: Any
    step: int
    metadata: dict[str, Any]
    missing: list[str]
    unexpected: list[str]

    def __repr__(self) -> str:
        return f"Loaded(step={self.step}, missing={self.missing}, unexpected={self.unexpected})"


def load(
    folder: folders.Folder,
    model: Any,
    optimizer: Any = None,
    *,
    step: int | None = None,
    extra: Any = None,
    hardware: str | None = None,
    strict: bool = True,
    custom: Mapping[str, Any] | None = None,
) -> Loaded:
    """Return new objects like `model`, `optimizer` and `extra`, with a checkpoint's arrays.

    The arguments are left alone, and may be abstract. Each array is sharded as the one whose place
    it takes, however it was saved. A part that is None is not loaded.

    Args:
        folder: The one that was given to `save`, or one checkpoint in it.
        model: As in `save`. A digital checkpoint loads into an analog model, and the reverse.
        optimizer: As in `save`, or an optax transformation, whose state is then made here.
        step: By default the latest.
        extra: As in `save`.
        hardware: Needed where the tiles, memory, devices or algorithm are not the saved ones. With
            "saved" the results take the checkpoint's. With "own" they keep theirs, and get the
            weights and whatever else applies to it.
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
    described, filler = (
        hardware_record.SavedHardware(saved.hardware, custom or {}),
        Filler(saved, strict),
    )

    is_moved = False
    for part, tree in parts.items():
        matrices = matrix_kinds.types(part, tree)
        matrix_kinds.check_types(saved.hardware.get(matrix_kinds.KEY, {}), matrices)
        if part != state_parts.OPTIMIZER:
            layers = Layers(part, tree, described, filler)
            hardware_record.choose(choice, layers.differences)
            tree, is_moved = layers.moved(choice), choice == "saved" and layers.has_other_tiles
        elif is_moved or state_parts.is_transformation(tree):
            tree = state_parts.started(model, parts[state_parts.MODEL], tree)
        tree = changed_devices.on_chosen(part, tree, described, choice, filler.exceptions)
        parts[part] = filler.filled(part, tree)
        if matrix_kinds.KEY not in saved.hardware and part != state_parts.OPTIMIZER:
            matrix_kinds.check_types(matrix_kinds.known_to_be_real(part, parts[part]), matrices)
    facts = {name: saved.record[name] for name in ("step", "metadata")}
    return Loaded(
        *state_parts.joined(model, parts),
        missing=filler.missing,
        unexpected=filler.unexpected,
        **facts,
    )

"""Reading aihwkit's own objects, by their class names and attributes."""

import dataclasses
import enum
from typing import Any

from jaxanalog._src.base import checks
from jaxanalog._src.storage.aihwkit.defaults import DEFAULTS
from jaxanalog._src.storage.aihwkit.setup import Setup
from jaxanalog._src.storage.aihwkit.translate import from_dict

_STANDARD_TILES = ("AnalogTile", "FloatingPointTile", "InferenceTile", "TileModuleArray")
_DERIVED = {  # Attributes that these classes work out for themselves.
    "ReRamWan2022NoiseModel": ("prog_coeff_g_max_reference",),
    "ReRamCMONoiseModel": ("g_converter", "coeff_g_max_reference"),
}


def from_config(config: Any) -> Setup:
    """Translate a live aihwkit config, such as `TikiTakaEcRamPreset()`, as `from_dict` would.

    Its `runtime` field concerns memory use and number formats, and is left out.
    """
    if isinstance(config, type):
        raise TypeError(f"config is the class {config.__name__}; call it: {config.__name__}()")
    if _kind(config) is None:
        raise TypeError(
            f"config is {checks.describe(config)}; use an aihwkit config, such as"
            " SingleRPUConfig(), or ja.aihwkit.from_dict for a dict"
        )
    fields = _as_data(config)
    fields.pop("runtime", None)
    if fields["class"] == "InferenceRPUConfig":  # These two are fixed there.
        for name, field, value in [
            ("device", "class", "IdealDevice"),
            ("update", "pulse_type", "NONE"),
        ]:
            if (found := fields.pop(name, {field: value})[field]) != value:
                raise ValueError(
                    f"{name}.{field} is {found}, which cannot be honoured; use {value}"
                )
    for name in ("tile_class", "tile_array_class"):
        tile = fields.pop(name, None)
        tile = getattr(tile, "__name__", tile)
        if tile not in (None, *_STANDARD_TILES):
            raise ValueError(f"{name} is {tile}, which cannot be honoured; leave it at its default")
    return from_dict(fields)


def _kind(value: Any) -> str | None:
    """Return the name of the nearest base class that aihwkit's simulator knows."""
    names = (kind.__name__ for kind in type(value).__mro__)
    return next((name for name in names if name in DEFAULTS), None)


def _as_data(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(_as_data, value))
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if _kind(value) is None and not is_dataclass:
        return value
    if not is_dataclass and _kind(value) != type(value).__name__:
        raise ValueError(
            f"{type(value).__name__} has code of its own, which cannot be translated; write it with"
            " ja.memories.CustomMemory or CustomMapping, or as a compensation function"
        )
    # Attributes that are not fields count too: they are misspelt ones.
    names = [field.name for field in dataclasses.fields(value)] if is_dataclass else []
    ignored = ("scale_ratio", *_DERIVED.get(type(value).__name__, ()))
    names += vars(value).keys() - {*getattr(value, "bindings_ignore", ()), *ignored}
    fields = {name: _as_data(getattr(value, name)) for name in names if not name.startswith("_")}
    return {"class": _kind(value) or type(value).__name__} | fields

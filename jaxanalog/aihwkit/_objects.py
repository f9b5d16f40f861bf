"""Reading aihwkit's own objects, by their class names and attributes."""

import dataclasses
import enum
from typing import Any

from jaxanalog import _checks
from jaxanalog.aihwkit._defaults import DEFAULTS
from jaxanalog.aihwkit._setup import Setup
from jaxanalog.aihwkit._translate import from_dict

_OTHER_TILES = ("InferenceRPUConfig", "CustomRPUConfig")
_STANDARD_TILES = ("AnalogTile", "FloatingPointTile", "TileModuleArray")


def from_config(config: Any) -> Setup:
    """Translate a live aihwkit config, such as `TikiTakaEcRamPreset()`, as `from_dict` would.

    Its `runtime` field concerns memory use and number formats, and is left out.
    """
    if isinstance(config, type):
        raise TypeError(f"config is the class {config.__name__}; call it: {config.__name__}()")
    if _kind(config) is None:
        raise TypeError(
            f"config is {_checks.describe(config)}; use an aihwkit config, such as"
            " SingleRPUConfig(), or ja.aihwkit.from_dict for a dict"
        )
    fields = _as_data(config)
    fields.pop("runtime", None)
    for name in ("tile_class", "tile_array_class"):
        tile = fields.pop(name, None)
        tile = getattr(tile, "__name__", tile)
        if tile not in (None, *_STANDARD_TILES) and fields["class"] not in _OTHER_TILES:
            raise ValueError(f"{name} is {tile}, which cannot be honoured; leave it at its default")
    return from_dict(fields)


def _kind(value: Any) -> str | None:
    """Return the name of the nearest base class that aihwkit's simulator knows."""
    names = (kind.__name__ for kind in type(value).__mro__)
    return next((name for name in names if name in DEFAULTS or name in _OTHER_TILES), None)


def _as_data(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(_as_data, value))
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if _kind(value) is None and not is_dataclass:
        return value
    # Attributes that are not fields count too: they are misspelt ones.
    names = [field.name for field in dataclasses.fields(value)] if is_dataclass else []
    names += [name for name in vars(value) if name not in getattr(value, "bindings_ignore", ())]
    fields = {name: _as_data(getattr(value, name)) for name in names if not name.startswith("_")}
    return {"class": _kind(value) or type(value).__name__} | fields

"""Configs from and to nested tables of plain values."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from jaxanalog import (
    InputRange,
    TileConfig,
    WeightNoise,
    WeightScaling,
    _checks,
    cells,
    devices,
    memories,
    presets,
)
from jaxanalog._config import Config
from jaxanalog._runner import imports
from jaxanalog.memories import _mappings
from jaxanalog.optim._algorithms import RULES, name_of
from jaxanalog.optim._rule import Rule

NONE = "none"

_HOLDERS = (devices.Device, cells.Cell)
_ONE_DEVICE, _DEVICE_LISTS = ("device", "fast_device", "reference"), ("devices", "middle_devices")
_PARTS = {
    "drift": devices.Drift,
    "drift_table": memories.DriftTable,
    "input_range": InputRange,
    "remap": WeightScaling,
    "weight_noise": WeightNoise,
    "weight_scaling": WeightScaling,
}
"""Fields that can hold a config, though they need not."""


def _presets(kind: Any) -> dict[str, Any]:
    named = {name: getattr(presets, name) for name in presets.__all__}
    return {name: value for name, value in named.items() if isinstance(value, kind)}


class _Family(NamedTuple):
    """Classes among which a table's "kind" chooses."""

    noun: str
    bases: tuple[type, ...]
    modules: tuple[Any, ...]

    @property
    def kinds(self) -> dict[str, type]:
        named = {name: getattr(module, name) for module in self.modules for name in module.__all__}
        return {k: v for k, v in named.items() if issubclass(v, self.bases) and v not in self.bases}


_TILES = {"ideal": TileConfig(), **_presets(TileConfig)}
_FAMILIES = {
    "device": _Family("device", _HOLDERS, (devices, cells)),
    "memory": _Family("memory", (memories.Memory,), (memories,)),
    "mapping": _Family("mapping", (_mappings.Mapping,), (memories,)),
}


def _family(value: Any) -> _Family | None:
    if isinstance(value, _Family):
        return value
    return next((f for f in _FAMILIES.values() if isinstance(value, f.bases)), None)


def flat(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested tables' values by dotted name."""

    def walk(tables: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in tables.items():
            if isinstance(value, dict) and value:
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return dict(walk(tables, ""))


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `flat`. Where a name is both a value and a table, the later one counts."""
    tables: dict[str, Any] = {}
    for name, value in settings.items():
        table, (*outer, last) = tables, name.split(".")
        for step in outer:
            if not isinstance(table.get(step), dict):
                table[step] = {}
            table = table[step]
        table[last] = value
    return tables


def dump(value: Any) -> Any:
    """Return a table that gives every field of a config."""
    if isinstance(value, tuple):
        return list(map(dump, value))
    if not isinstance(value, Config):
        return _import_name(value) if callable(value) else NONE if value is None else value
    start, kind = {}, type(value)
    if isinstance(value, TileConfig):
        start = {"preset": "ideal"}
    elif isinstance(value, Rule):
        start = {"name": name_of(value)}
    elif family := _family(value):
        start = {"kind": kind.__name__ if kind in family.kinds.values() else _import_name(kind)}
    return start | {name: dump(field) for name, field in _fields(value).items()}


def _import_name(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}"


def _fields(config: Config) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def build(path: str, start: Any, table: Any, **given: Any) -> Any:
    """Return `start` as a table changes it. `path` is the table's name, with a dot after it.

    `start` is a config, a class whose defaults count, or a family from which the table chooses.
    """
    if not isinstance(table, dict):
        known = flat(dump(start)) if isinstance(start, Config) else {}
        example = next(iter(known or getattr(start, "__dataclass_fields__", ["preset"])))
        example = "preset" if example == "kind" and path != "memory.mapping." else example
        raise ValueError(
            f"{path[:-1]} is a table, but got {table!r}; set a field, such as {path}{example}"
        )
    table = dict(table)
    kind, values = _start(path, start, table)
    values |= given
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    for name in sorted(table, key=lambda name: name != "device"):
        if name not in defaults or name in given:
            _refuse(path, name, table[name], {k: values.get(k, v) for k, v in defaults.items()})
        old = values.get(name, defaults[name])
        values[name] = _value(path + name, name, old, table[name], values, defaults[name])
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{path}{error}") from None


def _start(path: str, start: Any, table: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Take the key that chooses a start out of a table. Return the class, and the first values."""

    def chosen(key: str, options: Mapping[str, Any]) -> Any:
        return options[_checks.choice(path + key, table.pop(key), options=list(options))]

    if isinstance(start, Rule) and "name" in table:
        return chosen("name", RULES), {}
    if isinstance(start, TileConfig) and "preset" in table:
        start = chosen("preset", _TILES)
    if family := _family(start):
        if "preset" in table and "kind" in table:
            raise ValueError(f"{path}preset and {path}kind are both given; keep one")
        if "kind" in table:
            is_foreign = family.noun == "device" and _is_import(table["kind"])
            return _device(path, table.pop("kind")) if is_foreign else chosen(
                "kind", family.kinds
            ), {}
        if "preset" in table and _presets(family.bases):
            start = chosen("preset", _presets(family.bases))
        if start is family:
            raise ValueError(f"{path[:-1]} names no {family.noun}; set {path}preset or {path}kind")
    return (start, {}) if isinstance(start, type) else (type(start), _fields(start))


def _is_import(value: Any) -> bool:
    return isinstance(value, str) and ":" in value


def _device(path: str, name: str) -> type:
    kind = imports.resolve(f"{path}kind", name)
    if not isinstance(kind, type) or not issubclass(kind, devices.Device):
        raise ValueError(f"{path}kind is {name!r}; name a subclass of ja.devices.Device")
    return kind


def _value(path: str, name: str, old: Any, new: Any, others: dict[str, Any], default: Any) -> Any:
    # Some choices, and a folder, can be called "none".
    is_text = (isinstance(default, str) and name != "compensation") or name == "folder"
    is_optional = default is None or not isinstance(old, Config)
    if isinstance(new, str) and new.lower() == NONE and is_optional and not is_text:
        return None
    if name in _DEVICE_LISTS and isinstance(new, list):
        tables = [{"preset": item} if isinstance(item, str) else item for item in new]
        return tuple(
            build(f"{path}[{i}].", _FAMILIES["device"], table) for i, table in enumerate(tables)
        )
    if name in _ONE_DEVICE:
        starts = [start for start in (old, others.get("device")) if isinstance(start, _HOLDERS)]
        return build(f"{path}.", starts[0] if starts else _FAMILIES["device"], new)
    if _is_import(new) and name not in ("folder", "factory"):
        return imports.resolve(path, new)
    if isinstance(old, Config) and not (name == "remap" and isinstance(new, bool)):
        return build(f"{path}.", old, new)
    if name in _FAMILIES or (name in _PARTS and not (name == "remap" and isinstance(new, bool))):
        return build(f"{path}.", (_FAMILIES | _PARTS)[name], new)
    return tuple(new) if isinstance(new, list) else new


def _refuse(path: str, name: str, value: Any, fields: dict[str, Any]) -> NoReturn:
    """Raise for a name that is not among a table's fields, with the nearest one that is."""
    wrong, *_ = flat({path + name: value})
    known = flat({path + field: dump(old) for field, old in fields.items()})
    # The algorithm's device and pulses are set in tables of their own.
    names = [re.sub(r"^algorithm\.(?=device\.|pulses\.)", "", field) for field in known]
    names += {"algorithm.": ["algorithm.name"], "": ["aihwkit"]}.get(path, [])
    misplaced = [field for field in names if field.endswith("." + wrong.rpartition(".")[2])]
    raise ValueError(f"{wrong} is not a setting; {_checks.suggest(wrong, misplaced or names)}")

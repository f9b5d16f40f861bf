"""Configs from and to nested tables of plain values."""

import dataclasses
import pkgutil
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from jaxanalog import TileConfig, _checks, cells, devices, presets
from jaxanalog._config import Config
from jaxanalog.optim._algorithms import RULES, name_of
from jaxanalog.optim._rule import Rule

NONE = "none"

_HOLDERS = (devices.Device, cells.Cell)
_ONE_DEVICE, _DEVICE_LISTS = ("device", "fast_device", "reference"), ("devices", "middle_devices")


def _presets(kind: Any) -> dict[str, Any]:
    named = {name: getattr(presets, name) for name in presets.__all__}
    return {name: value for name, value in named.items() if isinstance(value, kind)}


_TILES = {"ideal": TileConfig(), **_presets(TileConfig)}
_KINDS = {
    name: kind
    for module in (devices, cells)
    for name in module.__all__
    if issubclass(kind := getattr(module, name), _HOLDERS) and kind not in _HOLDERS
}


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
        return NONE if value is None else value
    start, kind = {}, type(value)
    if isinstance(value, TileConfig):
        start = {"preset": "ideal"}
    elif isinstance(value, Rule):
        start = {"name": name_of(value)}
    elif isinstance(value, _HOLDERS):
        is_ours = kind in _KINDS.values()
        start = {"kind": kind.__name__ if is_ours else f"{kind.__module__}:{kind.__qualname__}"}
    return start | {name: dump(field) for name, field in _fields(value).items()}


def _fields(config: Config) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def build(path: str, start: Any, table: Any, **given: Any) -> Any:
    """Return `start` as a table changes it. `path` is the table's name, with a dot after it."""
    if not isinstance(table, dict):
        known = flat(dump(start)) if start is not None else {"preset": None}
        example = "preset" if "kind" in known else next(iter(known))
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
    if start is None or isinstance(start, _HOLDERS):
        if "preset" in table and "kind" in table:
            raise ValueError(f"{path}preset and {path}kind are both given; keep one")
        if "kind" in table:
            is_foreign = isinstance(table["kind"], str) and ":" in table["kind"]
            return _import(path, table.pop("kind")) if is_foreign else chosen("kind", _KINDS), {}
        if "preset" in table:
            start = chosen("preset", _presets(_HOLDERS))
        if start is None:
            raise ValueError(f"{path[:-1]} names no device; set {path}preset or {path}kind")
    return type(start), _fields(start)


def _import(path: str, name: str) -> type:
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{path}kind is {name!r}, which cannot be imported ({error}); write module:Class, with"
            " the module installed or on PYTHONPATH"
        ) from None
    if not isinstance(kind, type) or not issubclass(kind, devices.Device):
        raise ValueError(f"{path}kind is {name!r}; name a subclass of ja.devices.Device")
    return kind


def _value(path: str, name: str, old: Any, new: Any, others: dict[str, Any], default: Any) -> Any:
    # Some choices, and a folder, can be called "none".
    is_text = isinstance(default, str) or name == "folder"
    is_optional = default is None or not isinstance(old, Config)
    if isinstance(new, str) and new.lower() == NONE and is_optional and not is_text:
        return None
    if name in _DEVICE_LISTS and isinstance(new, list):
        tables = [{"preset": item} if isinstance(item, str) else item for item in new]
        return tuple(build(f"{path}[{i}].", None, table) for i, table in enumerate(tables))
    if name in _ONE_DEVICE:
        starts = [start for start in (old, others.get("device")) if isinstance(start, _HOLDERS)]
        return build(f"{path}.", starts[0] if starts else None, new)
    if name == "drift" or isinstance(old, Config):
        return build(f"{path}.", old or devices.Drift(), new)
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

"""Finding a checkpoint's functions and classes among the objects at hand. Nothing is imported."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxanalog._src.base.code_names import name_of
from jaxanalog._src.base.frozen_config import Config
from jaxanalog._src.storage import config_tables
from jaxanalog._src.storage.checkpoint import function_probes, unprobed

Probes = Mapping[str, function_probes.Values | None]
"""Saved values by dotted path. They are None for code that gave none, or new ones at each call."""


class Code(NamedTuple):
    """A user's code in a config.

    Attributes:
        item: The function or the class.
        probed: What gives its values: the function, or the object of the class. It is None for a
            function in a field of the user's own, which shows in its object's values.
    """

    item: Any
    probed: Any


def code_in(configs: Mapping[str, Any]) -> dict[str, Code]:
    """Return the user's code in some configs, by dotted path. A class is under "kind"."""

    def walk(path: str, value: Any, has_probe: bool) -> Iterator[tuple[str, Code]]:
        if isinstance(value, tuple):
            for number, item in enumerate(value):
                yield from walk(f"{path}[{number}]", item, False)
        elif isinstance(value, Config):
            if config_tables.is_users_kind(value):
                yield f"{path}.kind", Code(type(value), value)
            base = next(k for k in type(value).__mro__ if k.__module__.startswith("jaxanalog."))
            for name in (field.name for field in dataclasses.fields(value)):
                yield from walk(f"{path}.{name}", getattr(value, name), hasattr(base, name))
        elif callable(value):
            yield path, Code(value, value if has_probe else None)

    return dict(pair for name, config in configs.items() for pair in walk(name, config, False))


def probes_of(configs: Mapping[str, Any]) -> Probes:
    """Return the values of the user's code in some configs."""

    def repeatable(path: str, probed: Any) -> function_probes.Values | None:
        first, second = (function_probes.values(probed, _field(path)) for _ in range(2))
        return first if function_probes.agree(first, second) else None

    found = code_in(configs).items()
    return {path: repeatable(path, code.probed) for path, code in found if code.probed is not None}


def _field(path: str) -> str:
    return path.rpartition(".")[2]


def _entry_at(tables: Any, path: str) -> Any:
    """Return what nested tables have at a path such as "device.devices[1].kind"."""
    for step in path.replace("[", ".").replace("]", "").split("."):
        tables = tables[int(step) if isinstance(tables, list) else step]
    return tables


class UnknownCodeError(ValueError):
    """Saved hardware uses a class or a function of the user's that is not at hand.

    Attributes:
        difference: The field, and how the code at hand differs from the saved code.
    """

    def __init__(self, path: str, name: str, fault: str) -> None:
        short = unprobed.without_checksum(name).rpartition(":")[2]
        self.difference = f"{path} {name!r} in the checkpoint, {fault}"
        super().__init__(
            f"{path} is {name!r} in the checkpoint, {fault}. A checkpoint never imports code; pass"
            f" custom={{{name!r}: {short if short.isidentifier() else 'function'}}}"
        )


class AtHand:
    """The code in `load`'s arguments."""

    def __init__(self, custom: Mapping[str, Any]) -> None:
        self._custom = dict(custom)
        self._seen: dict[int, Any] = {}
        self._values: dict[tuple[int, str], tuple[Any, function_probes.Values | None]] = {}

    def add(self, own: Mapping[str, Code]) -> None:
        """Note code that the arguments hold."""
        self._seen |= {id(code.item): code.item for code in own.values()}

    def values(self, path: str, probed: Any) -> function_probes.Values | None:
        """Return the values of a function or an object, worked out once for all layers."""
        if (key := (id(probed), _field(path))) not in self._values:
            self._values[key] = (
                probed,
                function_probes.values(probed, _field(path)),
            )  # It keeps its id.
        return self._values[key][1]

    def changed(
        self, tables: Any, probes: Probes | None, own: Mapping[str, Code]
    ) -> list[tuple[str, str]]:
        """Return the path and the saved name of any code that is not what the tables have there."""
        names = {path: _entry_at(tables, path) for path in own}
        return [pair for pair in names.items() if not self._is_saved(*pair, own[pair[0]], probes)]

    def unlike(self, built: Mapping[str, Any], own: Mapping[str, Code]) -> list[str]:
        """Return a phrase for each path at which saved configs have a namesake of the own code."""
        return [
            f"{path} {name_of(code.item)!r} in the checkpoint, and another of that name here"
            for path, code in code_in(built).items()
            if not self._are_alike(path, code, own[path])
        ]

    def _are_alike(self, path: str, first: Code, second: Code) -> bool:
        """Return whether two functions or classes at a path are one, or give the same values."""
        if first.item is second.item or first.probed is None:
            return first.item is second.item
        return function_probes.agree(
            self.values(path, first.probed), self.values(path, second.probed)
        )

    def _is_saved(
        self, path: str, name: str, code: Code, probes: Probes | None, is_in_place: bool = True
    ) -> bool:
        """Return whether code is that which a checkpoint names. An old one has no probes."""
        if probes is not None and code.probed is None:
            return name_of(code.item) == name or self._custom.get(name) is code.item
        if probes is not None and probes.get(path) is not None:
            return function_probes.agree(probes[path], self.values(path, code.probed))
        if self._custom.get(name) is code.item:
            return True
        return probes is None and unprobed.fits(name, code.item, is_in_place)

    def find(self, path: str, name: str, own: Code | None, probes: Probes | None) -> Any:
        """Return the class or the function at a path. `own` is what the arguments have there."""
        in_place, plain = [own.item] if own else [], unprobed.without_checksum(name)
        given = [self._custom[name]] if name in self._custom else []
        namesakes = [item for item in self._seen.values() if name_of(item) == plain]
        if _field(path) == "kind":  # Its values depend on its settings, so they are checked later.
            moved = [kind for kind in in_place if plain.endswith(f":{kind.__qualname__}")]
            fitting = [*given, *moved, *namesakes]
        else:
            is_probed = probes is not None and path in probes
            fitting = [
                item
                for item in (*given, *in_place, *namesakes, *self._custom.values())
                for code in [Code(item, item if is_probed else None)]
                if self._is_saved(path, name, code, probes, bool(own and own.item is item))
            ]
        if not fitting:
            raise refusal(path, name, probes, is_at_hand=bool(given or namesakes))
        return fitting[0]


def refusal(path: str, name: str, probes: Probes | None, is_at_hand: bool) -> UnknownCodeError:
    """Return the error for saved code that the arguments lack, or have only by name."""
    if not is_at_hand:
        return UnknownCodeError(path, name, "which the arguments lack")
    if probes and path in probes and probes[path] is None:
        return UnknownCodeError(path, name, "which gave no repeatable values to know it by")
    return UnknownCodeError(path, name, "which gave other values than the one here does")

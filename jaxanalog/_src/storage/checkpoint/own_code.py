"""Recognising a checkpoint's functions and classes among the objects that `load` was given.

A checkpoint names a user's code as "module:name", and stores its values at fixed inputs (see
`function_probes`). Nothing is imported: code at hand is the saved code if it gives those values.
Version 0.1.0 stored no values, and so the last part of this module compares its names.
"""

import dataclasses
import functools
import inspect
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxanalog._src.base.arrays import is_key
from jaxanalog._src.base.frozen_config import Config
from jaxanalog._src.storage import config_tables
from jaxanalog._src.storage.checkpoint import function_probes
from jaxanalog._src.storage.code_names import name_of

Probes = Mapping[str, function_probes.Values | None]
"""Saved values by dotted path. They are None for code that gave none, or new ones at each call."""


class Code(NamedTuple):
    """A user's function or class in a config.

    Attributes:
        item: The function or the class.
        probed: What is called for its values: the function, or the config of the class. It is None
            for a function in a field that a user's class adds, which shows in that class's values.
    """

    item: object
    probed: object


def code_in(configs: Mapping[str, object]) -> dict[str, Code]:
    """Return the user's code in some configs, by dotted path. A class's path ends in ".kind"."""

    def walk(path: str, value: object, has_probe: bool) -> Iterator[tuple[str, Code]]:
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


def probes_of(configs: Mapping[str, object]) -> Probes:
    """Return the values of the user's code in some configs, by dotted path."""

    def repeatable(path: str, probed: object) -> function_probes.Values | None:
        first, second = (function_probes.values(probed, _field(path)) for _ in range(2))
        return first if function_probes.agree(first, second) else None

    found = code_in(configs).items()
    return {path: repeatable(path, code.probed) for path, code in found if code.probed is not None}


def _field(path: str) -> str:
    return path.rpartition(".")[2]


def _name_at(tables: object, path: str) -> str:
    """Return the name that nested tables have at a path such as "device.devices[1].kind"."""
    for step in path.replace("[", ".").replace("]", "").split("."):
        assert isinstance(tables, list | dict)
        tables = tables[int(step)] if isinstance(tables, list) else tables[step]
    return str(tables)


class UnknownCodeError(ValueError):
    """Saved hardware uses a class or a function of the user's that is not at hand.

    Attributes:
        difference: The field, and how the code at hand differs from the saved code.
    """

    def __init__(self, path: str, name: str, fault: str) -> None:
        short = without_checksum(name).rpartition(":")[2]
        self.difference = f"{path} {name!r} in the checkpoint, {fault}"
        super().__init__(
            f"{path} is {name!r} in the checkpoint, {fault}. A checkpoint never imports code; pass"
            f" custom={{{name!r}: {short if short.isidentifier() else 'function'}}}"
        )


def refusal(path: str, name: str, probes: Probes | None, is_at_hand: bool) -> UnknownCodeError:
    """Return the error for saved code that the arguments lack, or have only by name."""
    if not is_at_hand:
        return UnknownCodeError(path, name, "which the arguments lack")
    if probes and path in probes and probes[path] is None:
        return UnknownCodeError(path, name, "which gave no repeatable values to know it by")
    return UnknownCodeError(path, name, "which gave other values than the one here does")


class CodeAtHand:
    """The user's code in `load`'s arguments: in their configs, and in `custom`."""

    def __init__(self, custom: Mapping[str, object]) -> None:
        self._custom = dict(custom)
        self._in_configs: dict[int, object] = {}
        self._values: dict[tuple[int, str], tuple[object, function_probes.Values | None]] = {}

    def add(self, found: Mapping[str, Code]) -> None:
        """Note code that the arguments' configs hold."""
        self._in_configs |= {id(code.item): code.item for code in found.values()}

    def changed(
        self, tables: object, probes: Probes | None, here: Mapping[str, Code]
    ) -> list[tuple[str, str]]:
        """Return the path and the saved name wherever the code here is not that of saved tables."""
        names = {path: _name_at(tables, path) for path in here}
        return [
            (path, name)
            for path, name in names.items()
            if not self._is_saved(path, name, here[path], probes, is_in_place=True)
        ]

    def namesakes(self, saved: Mapping[str, object], here: Mapping[str, Code]) -> list[str]:
        """Return a phrase for each path at which saved configs have other code of the same name."""
        return [
            f"{path} {name_of(code.item)!r} in the checkpoint, and another of that name here"
            for path, code in code_in(saved).items()
            if not self._are_alike(path, code, here[path])
        ]

    def find(self, path: str, name: str, here: Code | None, probes: Probes | None) -> object:
        """Return the saved class or function at a path. `here` is what the arguments have there."""
        in_place, plain = [here.item] if here else [], without_checksum(name)
        given = [self._custom[name]] if name in self._custom else []
        namesakes = [item for item in self._in_configs.values() if name_of(item) == plain]
        if (
            _field(path) == "kind"
        ):  # A class's values depend on its settings: `changed` checks them.
            moved = [k for k in in_place if plain.endswith(":" + name_of(k).partition(":")[2])]
            for kind in (*given, *moved, *namesakes):
                return kind
        else:
            is_probed = probes is not None and path in probes
            for item in (*given, *in_place, *namesakes, *self._custom.values()):
                code = Code(item, item if is_probed else None)
                if self._is_saved(path, name, code, probes, bool(here and here.item is item)):
                    return item
        raise refusal(path, name, probes, is_at_hand=bool(given or namesakes))

    def _values_of(self, path: str, probed: object) -> function_probes.Values | None:
        """Return the values of a function or a config, worked out once for all layers."""
        if (key := (id(probed), _field(path))) not in self._values:
            # The cache holds the object too, so that no other can get its id.
            self._values[key] = probed, function_probes.values(probed, _field(path))
        return self._values[key][1]

    def _are_alike(self, path: str, first: Code, second: Code) -> bool:
        """Return whether two functions or classes at a path are one, or give the same values."""
        if first.item is second.item or first.probed is None:
            return first.item is second.item
        return function_probes.agree(
            self._values_of(path, first.probed), self._values_of(path, second.probed)
        )

    def _is_saved(
        self, path: str, name: str, code: Code, probes: Probes | None, is_in_place: bool
    ) -> bool:
        """Return whether code is that which a checkpoint names at a path.

        `probes` is None for version 0.1.0. `is_in_place` says that the code is in that very field.
        """
        if probes is not None and code.probed is None:
            return name_of(code.item) == name or self._custom.get(name) is code.item
        if probes is not None and probes.get(path) is not None:
            return function_probes.agree(probes[path], self._values_of(path, code.probed))
        if self._custom.get(name) is code.item:
            return True
        return probes is None and _has_old_name(code.item, name, is_in_place)


# In a checkpoint of version 0.1.0, a name may end in "#" and a checksum of the values that the
# function carries: a closure's variables, a partial's arguments, or an object's attributes.

_MAX_DEPTH = 12


class _LambdaError(Exception):
    """A function is a lambda, or carries one. Its saved checksum depends on Python's version."""


def without_checksum(name: str) -> str:
    """Return a saved name as `name_of` gives it."""
    return name.partition("#")[0]


def _has_old_name(function: object, name: str, is_in_place: bool) -> bool:
    """Return whether version 0.1.0 may have saved a function under a name.

    A lambda is known only by its name, so it must be in the field that the saved one was in.
    """
    try:
        return name == _old_name(function, _MAX_DEPTH)
    except _LambdaError:
        return is_in_place and without_checksum(name) == name_of(function)


def _old_name(code: object, depth: int) -> str:
    if isinstance(code, functools.partial):
        return f"{_old_name(code.func, depth)}#{_checksum((code.args, code.keywords), depth)}"
    if inspect.ismethod(code):
        return f"{_old_name(code.__func__, depth)}#{_checksum(code.__self__, depth)}"
    name = name_of(code)
    if not hasattr(code, "__qualname__"):
        slots = {slot: getattr(code, slot, None) for slot in getattr(code, "__slots__", ())}
        attributes = code if isinstance(code, tuple) else getattr(code, "__dict__", slots)
        return f"{name}#{_checksum(attributes, depth)}"
    function = inspect.unwrap(code) if "<" in name and callable(code) else None
    if not inspect.isfunction(function):
        return name
    if function.__name__ == "<lambda>":
        raise _LambdaError
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables = {variable: cell.cell_contents for variable, cell in cells}
    carried = [variables, function.__defaults__, function.__kwdefaults__]
    return f"{name}#{_checksum([carried, 0], depth)}"


def _checksum(value: object, depth: int) -> str:
    return f"{zlib.crc32(_checksummed_text(value, depth).encode()):08x}"


def _checksummed_text(value: object, depth: int) -> str:
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return repr(value)
    if not depth or inspect.ismodule(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, dict):
        value = [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | set | frozenset):
        parts = [_checksummed_text(part, depth - 1) for part in value]
        return str(parts if isinstance(value, list | tuple) else sorted(parts))
    if hasattr(value, "__array__") and not inspect.isclass(value):
        if isinstance(value, jax.Array) and is_key(value):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        return f"{array.shape}{zlib.crc32(array.tobytes())}"
    return _old_name(value, depth - 1)

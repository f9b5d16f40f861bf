"""Recognising a user's function in a checkpoint of version 0.1.0, which holds none of its values.

A name there may end in "#" and a checksum of what the function holds, such as a closure's
variables. A lambda's checksum depends on the Python that wrote it, so only its name counts.
"""

import functools
import inspect
import zlib
from typing import Any

import jax
import numpy as np

from jaxanalog._src.base.arrays import is_key
from jaxanalog._src.base.code_names import name_of

_DEPTH = 12


def without_checksum(name: str) -> str:
    """Return a saved name as `name_of` gives it."""
    return name.partition("#")[0]


def fits(name: str, function: Any, is_in_place: bool) -> bool:
    """Return whether a function may be the saved one. A lambda must be in the saved one's field."""
    try:
        return name == _saved_name(function, _DEPTH)
    except _LambdaError:
        return is_in_place and without_checksum(name) == name_of(function)


class _LambdaError(Exception):
    """A function is a lambda, or holds one."""


def _saved_name(code: Any, depth: int) -> str:
    if isinstance(code, functools.partial):
        return f"{_saved_name(code.func, depth)}#{_checksum((code.args, code.keywords), depth)}"
    if inspect.ismethod(code):
        return f"{_saved_name(code.__func__, depth)}#{_checksum(code.__self__, depth)}"
    name = name_of(code)
    if not hasattr(code, "__qualname__"):
        slots = {slot: getattr(code, slot, None) for slot in getattr(code, "__slots__", ())}
        attributes = code if isinstance(code, tuple) else getattr(code, "__dict__", slots)
        return f"{name}#{_checksum(attributes, depth)}"
    if "<" not in name or not inspect.isfunction(code := inspect.unwrap(code)):
        return name
    if code.__name__ == "<lambda>":
        raise _LambdaError
    held = [inspect.getclosurevars(code).nonlocals, code.__defaults__, code.__kwdefaults__]
    return f"{name}#{_checksum([held, 0], depth)}"


def _checksum(value: Any, depth: int) -> str:
    return f"{zlib.crc32(_text(value, depth).encode()):08x}"


def _text(value: Any, depth: int) -> str:
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return repr(value)
    if not depth or inspect.ismodule(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, dict):
        value = [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | set | frozenset):
        parts = [_text(part, depth - 1) for part in value]
        return str(parts if isinstance(value, list | tuple) else sorted(parts))
    if hasattr(value, "__array__") and not inspect.isclass(value):
        array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
        return f"{array.shape}{zlib.crc32(array.tobytes())}"
    return _saved_name(value, depth - 1)

"""Giving a module or a variable an analog class, and taking it away, with a subclass kept."""

import functools
from typing import Any


def become(node: Any, kind: type) -> None:
    """Change an object's class."""
    object.__setattr__(node, "__class__", kind)


def mixed(kind: type, analog: type, twin: type) -> type:
    """Return the class that has `analog` between a subclass of its twin, and the twin."""
    if issubclass(kind, analog):
        return vars(kind).get("_made_from", kind) if "_is_unmixed" in vars(kind) else kind
    return analog if kind is twin else _joined(kind, analog)  # type: ignore[arg-type]


@functools.cache
def unmixed(kind: type, analog: type, twin: type, method: str = "__call__") -> type:
    """Undo `mixed`. A subclass of `analog` itself stays one, with the twin's method."""
    if kind is analog or "_made_from" in vars(kind):
        return twin if kind is analog else vars(kind)["_made_from"]
    bypass = type(analog)(analog.__name__, (analog,), {method: getattr(twin, method, None)})
    return _joined(kind, bypass, _is_unmixed=True)


@functools.cache
def _joined(kind: type, base: type, **more: Any) -> type:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    options = {} if getattr(kind, "_pytree__is_pytree", True) else {"pytree": False}
    names |= base._around(kind) if hasattr(base, "_around") and not more else {}
    return type(base)(kind.__name__, (kind, base), {"_made_from": kind, **names, **more}, **options)

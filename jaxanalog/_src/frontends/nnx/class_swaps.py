"""Changing the class of an NNX module or variable in place, while keeping a user's subclass.

The object stays the same, so whatever shared it before a conversion still does afterwards.
"""

import functools


def become(node: object, kind: type) -> None:
    """Change an object's class."""
    object.__setattr__(node, "__class__", kind)


def analog_class(kind: type, analog: type, twin: type) -> type:
    """Return the analog counterpart of `kind`, which is Flax's class `twin` or a subclass of it.

    A subclass gets `analog` between itself and `twin`, where its calls of `super()` find it.
    """
    if issubclass(kind, analog):
        return users_class(kind) if "_is_bypassed" in vars(kind) else kind
    return analog if kind is twin else _combined(kind, analog)  # type: ignore[arg-type]


@functools.cache
def digital_class(kind: type, analog: type, twin: type, method: str = "__call__") -> type:
    """Return the class that `kind` had before `analog_class` changed it.

    A user's subclass of `analog` had no other class. It stays one, with the `method` of `twin`.
    """
    if kind is analog or "_made_from" in vars(kind):
        return twin if kind is analog else users_class(kind)
    bypass = subclass(analog, (analog,), {method: getattr(twin, method, None)})
    return _combined(kind, bypass, is_bypassed=True)


def users_class(kind: type) -> type:
    """Return the class as the user wrote it, without any base that was put behind it here."""
    original: type = vars(kind).get("_made_from", kind)
    return original


def subclass(kind: type, bases: tuple[type, ...], members: dict[str, object]) -> type:
    """Return a new class that has the name of `kind`, and is a pytree only if `kind` is one."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    options = {} if getattr(kind, "_pytree__is_pytree", True) else {"pytree": False}
    made: type = type(bases[-1])(kind.__name__, bases, names | members, **options)
    return made


@functools.cache
def _combined(kind: type, base: type, is_bypassed: bool = False) -> type:
    """Return a subclass of `kind` in which `base` comes next after the user's own classes."""
    members: dict[str, object] = {"_made_from": kind}
    if is_bypassed:
        members["_is_bypassed"] = True
    elif hasattr(base, "_methods_around"):
        members |= base._methods_around(kind)
    return subclass(kind, (kind, base), members)

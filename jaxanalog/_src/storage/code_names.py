"""Names for users' classes and functions, by which files refer to them."""

import functools


def name_of(code: object) -> str:
    """Return the name of a class or a function, as "module:name".

    A partial has its function's name, and a callable object its class's. So several functions can
    have one name, and not every name can be imported.
    """
    if isinstance(code, functools.partial):
        return name_of(code.func)
    if not hasattr(code, "__qualname__"):
        return name_of(type(code))
    return f"{getattr(code, '__module__', None)}:{code.__qualname__}"


def is_name(value: object) -> bool:
    """Return whether a value has the form "module:name"."""
    return isinstance(value, str) and ":" in value

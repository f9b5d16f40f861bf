"""Names for users' classes and functions, by which files refer to them."""

import functools
from typing import Any


def name_of(code: Any) -> str:
    """Return "module:name". A partial has its function's name, and a callable object its class's.

    So several functions can have one name, and not every name can be imported.
    """
    if isinstance(code, functools.partial):
        return name_of(code.func)
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{getattr(named, '__module__', None)}:{named.__qualname__}"


def is_name(value: Any) -> bool:
    """Return whether a value has the form "module:name"."""
    return isinstance(value, str) and ":" in value

"""The user's own code, by import path."""

import inspect
import os
import pkgutil
import sys
from typing import Any


def resolve(field: str, name: str) -> Any:
    """Return what `module:name` names. The current folder is searched last."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the module, which can raise anything.
        raise ValueError(
            f"{field} is {name!r}, which cannot be imported ({type(error).__name__}: {error});"
            " write module:name, with the module installed, in the current folder or on PYTHONPATH"
        ) from None


def call(field: str, name: str, **offered: Any) -> Any:
    """Call a factory with those of the offered keywords that it names."""
    factory = resolve(field, name)
    try:
        signature = inspect.signature(factory)
        arguments = {key: value for key, value in offered.items() if key in signature.parameters}
        signature.bind(**arguments)
    except (TypeError, ValueError) as error:
        allowed = f"only {', '.join(offered)}" if offered else "no arguments"
        raise TypeError(
            f"{field} is {name!r}, which cannot be called ({error}); name a function or a class"
            f" that needs {allowed}"
        ) from None
    return factory(**arguments)

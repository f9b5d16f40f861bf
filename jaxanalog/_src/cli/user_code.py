"""Importing the classes and functions that a run's settings name, if the user allows it."""

import contextlib
import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jaxanalog._src.storage.code_names import name_of


def module_of(name: str) -> str:
    """Return the module of "module:name", or of "module.name"."""
    return name.partition(":")[0] if ":" in name else name.rpartition(".")[0] or name


class Importer:
    """Imports the code that a run's settings name, if the command line allows it.

    Args:
        foreign: Each text that occurs only in files other than the user's config, with its file.
        modules: The modules given to `--import`, whose code any file may name.
    """

    def __init__(self, foreign: Mapping[str, Path | None], modules: Sequence[str]) -> None:
        self._foreign, self._modules, self._used = foreign, modules, set[str]()

    def check(self, field: str, name: str) -> None:
        """Refuse a name that the user has not allowed."""
        module = module_of(name)
        allowing = {parent for parent in self._modules if f"{module}.".startswith(f"{parent}.")}
        self._used |= allowing
        if name in self._foreign and not allowing:
            raise ValueError(
                f"{field} is {name!r} in {self._foreign[name]}, and only a config that is named on"
                " the command line may import code; if you trust that module, add"
                f" --import {module}"
            )

    def __call__(self, field: str, name: str) -> object:
        """Return a class, or a function that a config file will list under an importable name."""
        self.check(field, name)
        code = resolve(field, name)
        if inspect.isclass(code) or not callable(code):
            return code
        with contextlib.suppress(ValueError):
            if resolve(field, name_of(code)) is code:
                return code
        return _renamed(name, code)

    def check_all_used(self) -> None:
        """Refuse an `--import` that allowed nothing."""
        for module in sorted({*self._modules} - self._used):
            raise ValueError(
                f"--import is {module!r}, whose code no setting names; give the module of a"
                " 'module:name', or leave it out"
            )


@functools.cache
def _renamed(name: str, function: Callable[..., object]) -> Callable[..., object]:
    """Return a lambda, a closure or a callable object as a function of the name that found it."""

    @functools.wraps(function, updated=())
    def renamed(*arguments: object, **keywords: object) -> object:
        return function(*arguments, **keywords)

    renamed.__module__, _, renamed.__qualname__ = name.partition(":")
    return renamed


def resolve(field: str, name: str) -> object:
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


def call(field: str, name: str, **offered: object) -> object:
    """Call a factory with those of the offered keywords that it names."""
    factory = resolve(field, name)
    try:
        if not callable(factory):
            raise TypeError(f"{factory!r} is not a callable object")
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

"""The base of every config: frozen, hashable, checked when built, changed by dotted path."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self

from jaxanalog._src.base import aihwkit_names, checks


def setting(default: Any, check: Callable[..., Any], **limits: Any) -> Any:
    """Declare a field that `check(name, value, **limits)` vets and normalises.

    A field whose default is None accepts None.
    """

    def run(name: str, value: Any) -> Any:
        return None if value is None and default is None else check(name, value, **limits)

    return dataclasses.field(default=default, metadata={"check": run})


def continuous(default: float | None, **limits: float) -> Any:
    """Declare a number that does not shape the compiled program, and so can be traced."""
    metadata = setting(default, checks.number, **limits).metadata
    return dataclasses.field(default=default, metadata={**metadata, "limits": limits})


def required(check: Callable[..., Any], **limits: Any) -> Any:
    """Declare a field like `setting`, with no default."""

    def run(name: str, value: Any) -> Any:
        if value is ...:
            raise TypeError(f"{name} is missing; give it")
        return check(name, value, **limits)

    return dataclasses.field(default=..., metadata={"check": run})


def remedy(path: str, known: Collection[str]) -> str | None:
    """Return the remedy for an unknown setting that is aihwkit's, or has an unseen character.

    `known` are the fields among which the dotted path should start.
    """
    if found := checks.unseen(path):
        return f"its name has {found}, so type it again"
    names = path.split(".")[::-1]
    hints = (aihwkit_names.among(name, known) or aihwkit_names.anywhere(name) for name in names)
    return next(filter(None, hints), None)


def laid_out(name: str, fields: Mapping[str, Any], width: float = 96) -> str:
    """Return the call that builds something, with a line for each field if it is too wide."""
    line = f"{name}({', '.join(f'{field}={value!r}' for field, value in fields.items())})"
    if len(line) <= width:
        return line

    def text(field: str, value: Any) -> str:
        if not isinstance(value, Config):
            return repr(value)
        return laid_out(type(value).__name__, value._changed(), width - len(field) - 6)

    lines = "".join(f"{field}={text(field, value)},\n" for field, value in fields.items())
    return f"{name}(\n{textwrap.indent(lines, '    ')})"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """A group of settings. Every error starts with the name of the field at fault."""

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        if args:
            raise TypeError(f"{cls.__name__} takes no positional arguments; write name=value")
        cls._refuse_unknown(settings, TypeError)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if check := field.metadata.get("check"):
                object.__setattr__(self, field.name, check(field.name, getattr(self, field.name)))

    def _changed(self) -> dict[str, Any]:
        """Return the fields that do not have their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def __repr__(self) -> str:
        return laid_out(type(self).__name__, self._changed(), math.inf)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(laid_out(type(self).__name__, self._changed()))

    def replace(self, changes: Mapping[str, Any] | None = None, /, **fields: Any) -> Self:
        """Return a copy with fields changed, given by name or by dotted path.

        >>> import jaxanalog as ja
        >>> ja.TileConfig().replace({"forward.out_noise": 0.1}, max_inputs=256)
        TileConfig(forward=IO(out_noise=0.1), max_inputs=256)
        """
        direct: dict[str, Any] = {}
        nested: dict[str, dict[str, Any]] = {}
        for path, value in {**(changes or {}), **fields}.items():
            name, dot, rest = str(path).partition(".")
            if dot:
                nested.setdefault(name, {})[rest] = value
            else:
                direct[name] = value
        self._refuse_unknown(map(str, [*(changes or {}), *fields]), ValueError)
        for name, inner in nested.items():
            part = direct.get(name, getattr(self, name))
            if not isinstance(part, Config):
                raise ValueError(f"{name}.{next(iter(inner))} is not a setting; set {name} itself")
            try:
                direct[name] = part.replace(inner)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}.{error}") from None
        return dataclasses.replace(self, **direct)

    @classmethod
    def _refuse_unknown(cls, paths: Iterable[str], error: type[Exception]) -> None:
        """Refuse a name, or a dotted path, that does not start with a field."""
        known = [field.name for field in dataclasses.fields(cls)]
        for path in paths:
            if (name := path.partition(".")[0]) not in known:
                hint = remedy(path, known) or checks.suggest(name, known)
                raise error(f"{name} is not a setting; {hint}")

    def _refuse_idle(self, name: str, needs: str, present: bool) -> None:
        """Refuse a changed setting that could have no effect without another."""
        value = getattr(self, name)
        default = self.__dataclass_fields__[name].default
        if value != default and not present:
            raise ValueError(
                f"{name} is {value!r}, which needs {needs}; set that too, or {name}={default!r}"
            )

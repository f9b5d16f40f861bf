"""The base of every config: frozen, hashable, checked when built, changed by dotted path."""

import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Protocol, Self, TypeVar

from jaxanalog._src.base import aihwkit_names, checks

T = TypeVar("T")
Number = TypeVar("Number", bound=float | None)
Check = Callable[..., object]
"""`check(name, value, **limits)` refuses a bad value, and returns a good one in its usual type."""


def _checker(default: object, check: Check, limits: Mapping[str, object]) -> Check:
    return functools.partial(checks.optional(check) if default is None else check, **limits)


def setting(default: T, check: Check, **limits: object) -> T:
    """Declare a field that `check(name, value, **limits)` vets and normalises.

    A field whose default is None accepts None.
    """

    return dataclasses.field(default=default, metadata={"check": _checker(default, check, limits)})


def continuous(default: Number, **limits: float) -> Number:
    """Declare a number that does not shape the compiled program, and so can be traced."""
    metadata = {"check": _checker(default, checks.number, limits), "limits": limits}
    return dataclasses.field(default=default, metadata=metadata)


def required(check: Check, **limits: object) -> Any:
    """Declare a field with no default, which `check(name, value, **limits)` vets and normalises."""

    def run(name: str, value: object) -> object:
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


def laid_out(name: str, fields: Mapping[str, object], width: float = 96) -> str:
    """Return the text `name(field=value, ...)`, with a line for each field if it is too wide."""
    line = f"{name}({', '.join(f'{field}={value!r}' for field, value in fields.items())})"
    if len(line) <= width:
        return line

    def text(field: str, value: object) -> str:
        if not isinstance(value, Config):
            return repr(value)
        return laid_out(type(value).__name__, changed_fields(value), width - len(field) - 6)

    lines = "".join(f"{field}={text(field, value)},\n" for field, value in fields.items())
    return f"{name}(\n{textwrap.indent(lines, '    ')})"


def changed_fields(config: "Config") -> dict[str, object]:
    """Return the fields of a config that do not have their defaults."""
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return {field.name: value for field, value in values if value != field.default}


class _Printer(Protocol):
    """IPython's pretty printer."""

    def text(self, text: str, /) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """A group of settings. Every error starts with the name of the field at fault."""

    def __new__(cls, *args: object, **settings: object) -> Self:
        if args:
            raise TypeError(f"{cls.__name__} takes no positional arguments; write name=value")
        cls._refuse_unknown(settings, TypeError)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if check := field.metadata.get("check"):
                object.__setattr__(self, field.name, check(field.name, getattr(self, field.name)))

    def __repr__(self) -> str:
        return laid_out(type(self).__name__, changed_fields(self), math.inf)

    def _repr_pretty_(self, printer: _Printer, is_cycle: bool) -> None:
        printer.text(laid_out(type(self).__name__, changed_fields(self)))

    def replace(self, changes: Mapping[str, object] | None = None, /, **fields: object) -> Self:
        """Return a copy with fields changed, given by name or by dotted path.

        >>> import jaxanalog as ja
        >>> ja.TileConfig().replace({"forward.out_noise": 0.1}, max_inputs=256)
        TileConfig(forward=IO(out_noise=0.1), max_inputs=256)
        """
        direct: dict[str, object] = {}
        nested: dict[str, dict[str, object]] = {}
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
        """Refuse the field `name` if it is changed while what it needs is not `present`.

        Subclasses call this in `__post_init__`. `needs` names the missing setting in the message.
        """
        value = getattr(self, name)
        default = self.__dataclass_fields__[name].default
        if value != default and not present:
            raise ValueError(
                f"{name} is {value!r}, which needs {needs}; set that too, or {name}={default!r}"
            )

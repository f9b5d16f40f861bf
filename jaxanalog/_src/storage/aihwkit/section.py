"""One level of an aihwkit config, which keeps track of the fields that have been translated.

Reading a field marks it as translated. `Section.build` then refuses any field that the user changed
and that nothing read, so that no setting is dropped silently.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NoReturn, TypeVar

from jaxanalog._src.base import checks
from jaxanalog._src.storage.aihwkit.defaults import DEFAULTS

T = TypeVar("T")
Settings = dict[str, object]
"""Keyword arguments for one of jaxanalog's configs, which checks them when it is built."""


class Section:
    """The fields of one aihwkit class, completed from its defaults and checked for their types.

    The readers that have an `absent` argument return it for a field that this class lacks.

    Attributes:
        path: The dotted path that leads here, such as "device.drift.", for error messages.
        kind: The name of the aihwkit class.
    """

    def __init__(self, path: str, given: object, kinds: Collection[str]) -> None:
        self.path, self._name = path, path.removesuffix(".") or "config"
        example = "a dict that names its aihwkit class under 'class'"
        if not isinstance(given, Mapping) or "class" not in given:
            raise TypeError(f"{self._name} is {checks.describe(given)}; use {example}")
        self.kind: str = given["class"]
        if not isinstance(self.kind, str) or self.kind not in kinds:
            raise ValueError(
                f"{path}class is {self.kind!r}, which is not supported here;"
                f" {checks.suggest(self.kind, kinds)}"
            )
        self._defaults = DEFAULTS[self.kind]
        self._values = dict(self._defaults)
        for field, value in given.items():
            if field == "class":
                continue
            if field not in self._defaults:
                remedy = checks.suggest(field, self._defaults)
                raise ValueError(f"{path}{field} is not a field of {self.kind}; {remedy}")
            self._values[field] = _converted(path + field, value, self._defaults[field])
        self._changed = [
            field
            for field, default in self._defaults.items()
            if not _is_default(self._values[field], default)
        ]
        self._unread = set(self._changed)

    def __contains__(self, field: str) -> bool:
        return field in self._values

    def __getitem__(self, field: str) -> object:
        self._unread.discard(field)
        return self._values[field]

    def get(self, field: str, absent: object = None) -> object:
        """Return a field of any type."""
        self._unread.discard(field)
        return self._values.get(field, absent)

    def flag(self, field: str, absent: bool | None = None) -> bool:
        """Return a field whose default is a bool."""
        value = self.get(field, absent)
        assert isinstance(value, bool)
        return value

    def integer(self, field: str, absent: int | None = None) -> int:
        """Return a field whose default is a whole number."""
        value = self.get(field, absent)
        assert isinstance(value, int)
        return value

    def number(self, field: str, absent: float | None = None) -> float:
        """Return a field whose default is a number."""
        value = self.get(field, absent)
        assert isinstance(value, int | float)
        return value

    def numbers(self, field: str) -> list[float]:
        """Return a field whose default is a list of numbers."""
        values = self[field]
        assert isinstance(values, list)
        return values

    def size(self, field: str) -> float | None:
        """Return the size of an effect, or None if it is zero or this class lacks the field."""
        return self.number(field, 0) or None

    def positive(self, field: str) -> float | None:
        """Return a number that aihwkit switches off with any value up to 0, or None if it is."""
        return value if (value := self.number(field)) > 0 else None

    def option(self, field: str, meanings: Mapping[str, T]) -> T:
        """Return the entry of `meanings` for a field that names the member of an enum."""
        member = str(self[field])
        if member not in meanings:
            self.refuse(field, f"use one of {', '.join(meanings)}")
        return meanings[member]

    def inner(self, field: str, *kinds: str) -> "Section":
        """Return the section that a field holds, whose class must be one of `kinds`."""
        return Section(f"{self.path}{field}.", self[field], kinds)

    def ignore(self, *fields: str) -> None:
        """Accept fields unread, because aihwkit ignores them too, given the other fields."""
        self._unread -= set(fields)

    def ignore_all(self) -> None:
        """Accept every field unread, where each one applies only under some of the others."""
        self._unread.clear()

    def refuse(self, field: str, remedy: str) -> NoReturn:
        """Raise for a field that cannot be honoured."""
        value = checks.describe(self._values[field])
        raise ValueError(f"{self.path}{field} is {value}, which cannot be honoured; {remedy}")

    def build(self, make: Callable[..., T], **settings: object) -> T:
        """Return `make(**settings)`, unless a field was changed and has not been read."""
        for field in sorted(self._unread):
            self.refuse(field, f"leave it at {self._defaults[field]!r}")
        try:
            return make(**settings)
        except (TypeError, ValueError) as error:
            changed = ", ".join(self._changed) or "its defaults"
            raise type(error)(
                f"{self._name} ({self.kind} with {changed}) has no meaning here, where its {error}"
            ) from None


def _converted(name: str, value: object, default: object) -> object:
    """Return a field's value in the type of its default, or refuse it."""
    if isinstance(default, bool):
        return bool(value) if type(value) is int and value in (0, 1) else checks.flag(name, value)
    if isinstance(default, int | float):
        if name.endswith("_bound") and isinstance(value, float) and value == math.inf:
            return -1.0  # This is how aihwkit says that there is no bound.
        result = checks.number(name, value)
        if isinstance(default, int) and result % 1:
            raise ValueError(f"{name} is {value!r}; use a whole number")
        return type(default)(result)
    if isinstance(default, str):
        return checks.instance(name, value, kind=str, example="the name of the enum's member")
    if isinstance(default, list):
        # Each device is checked when it becomes a section of its own.
        each = (lambda name, item: item) if name.endswith("devices") else checks.number
        return list(checks.several(name, value, each=each, at_least_one="piecewise" in name))
    return value


def _is_default(value: object, default: object) -> bool:
    if isinstance(default, float) and isinstance(value, float):
        return math.isclose(value, default, rel_tol=1e-9)
    return value == default

"""One level of a config, which keeps track of the fields that have been translated."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, TypeVar

from jaxanalog._src.base import checks
from jaxanalog._src.storage.aihwkit.defaults import DEFAULTS

T = TypeVar("T")


class Section:
    """The fields of one class, completed from its defaults and checked for their types."""

    def __init__(self, path: str, given: Any, kinds: Collection[str]) -> None:
        self.path, name = path, path.removesuffix(".") or "config"
        example = "a dict that names its aihwkit class under 'class'"
        if not isinstance(given, Mapping) or "class" not in given:
            raise TypeError(f"{name} is {checks.describe(given)}; use {example}")
        self.kind = given["class"]
        if not isinstance(self.kind, str) or self.kind not in kinds:
            raise ValueError(
                f"{path}class is {self.kind!r}, which is not supported here;"
                f" {checks.suggest(self.kind, kinds)}"
            )
        defaults = DEFAULTS[self.kind]
        self._values, self._unread = dict(defaults), set()
        for field, value in given.items():
            if field == "class":
                continue
            if field not in defaults:
                remedy = checks.suggest(field, defaults)
                raise ValueError(f"{path}{field} is not a field of {self.kind}; {remedy}")
            self._values[field] = _like(path + field, value, defaults[field])
            if not _is_same(self._values[field], defaults[field]):
                self._unread.add(field)

    def __contains__(self, field: str) -> bool:
        return field in self._values

    def __getitem__(self, field: str) -> Any:
        self._unread.discard(field)
        return self._values[field]

    def get(self, field: str, absent: Any = None) -> Any:
        """Return a field that not every class has."""
        self._unread.discard(field)
        return self._values.get(field, absent)

    def size(self, field: str) -> float | None:
        """Return a size, with None for zero or for a field that the class lacks."""
        return self.get(field) or None

    def option(self, field: str, meanings: Mapping[str, T]) -> T:
        """Return what the member of an enum means here."""
        if self[field] not in meanings:
            self.refuse(field, f"use one of {', '.join(meanings)}")
        return meanings[self[field]]

    def inner(self, field: str, *kinds: str) -> "Section":
        """Return a nested section."""
        return Section(f"{self.path}{field}.", self[field], kinds)

    def ignore(self, *fields: str) -> None:
        """Accept fields that have no effect in aihwkit either, given the others."""
        self._unread -= set(fields)

    def ignore_all(self, but: Collection[str] = ()) -> None:
        """Accept nearly all fields in that way."""
        self._unread &= set(but)

    def refuse(self, field: str, remedy: str) -> NoReturn:
        """Raise for a field that cannot be honoured."""
        value = checks.describe(self._values[field])
        raise ValueError(f"{self.path}{field} is {value}, which cannot be honoured; {remedy}")

    def build(self, make: Callable[..., T], **settings: Any) -> T:
        """Return the translation, unless a field that was changed has not been used."""
        for field in sorted(self._unread):
            self.refuse(field, f"leave it at {DEFAULTS[self.kind][field]!r}")
        try:
            return make(**settings)
        except (TypeError, ValueError) as error:
            changed = [
                k for k, v in DEFAULTS[self.kind].items() if not _is_same(self._values[k], v)
            ]
            place = self.path.removesuffix(".") or "config"
            raise type(error)(
                f"{place} ({self.kind} with {', '.join(changed) or 'its defaults'}) has no meaning"
                f" here, where its {error}"
            ) from None


def _like(name: str, value: Any, default: Any) -> Any:
    """Return a value in the type of its field's default."""
    if isinstance(default, bool):
        return bool(value) if type(value) is int and value in (0, 1) else checks.flag(name, value)
    if isinstance(default, numbers.Real):
        if name.endswith("_bound") and isinstance(value, float) and value == math.inf:
            return -1.0
        result = checks.number(name, value)
        if isinstance(default, int) and result % 1:
            raise ValueError(f"{name} is {value!r}; use a whole number")
        return type(default)(result)  # type: ignore[call-arg]
    if isinstance(default, str):
        return checks.instance(name, value, kind=str, example="the name of the enum's member")
    if isinstance(default, list):
        each = (lambda name, item: item) if name.endswith("devices") else checks.number
        return list(checks.several(name, value, each=each, at_least_one="piecewise" in name))
    return value


def _is_same(value: Any, default: Any) -> bool:
    if isinstance(default, float):
        return math.isclose(value, default, rel_tol=1e-9)
    return value == default

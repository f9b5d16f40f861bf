"""What the fits share: a report, and a file that holds the result."""

import abc
import dataclasses
import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jaxanalog._src.base import atomic_files, checks, toml_files
from jaxanalog._src.base.frozen_config import Config
from jaxanalog._src.base.text_table import as_html, as_text, printable
from jaxanalog._src.fit import intervals
from jaxanalog._src.fit.intervals import Estimate
from jaxanalog._src.storage import config_tables as tables

D = TypeVar("D")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(abc.ABC):
    """The base of `DeviceFit` and `MemoryFit`.

    Attributes:
        estimates: The fitted quantities by name.
        caveats: What the data cannot tell.
    """

    estimates: dict[str, Estimate]
    caveats: tuple[str, ...]

    @property
    @abc.abstractmethod
    def _table(self) -> tuple[str, Config]:
        """The result, and the name of its table in a config file."""

    @abc.abstractmethod
    def _sections(self) -> list[Any]:
        """Return what precedes the estimates: tuples of lines, and lists of rows."""

    def save(self, path: str | os.PathLike) -> None:
        """Write the result as TOML, with the report in its comments. `load` reads it."""
        name, config = self._table
        comments = "".join(f"# {line}".rstrip() + "\n" for line in repr(self).split("\n"))
        with atomic_files.replacing(Path(path)) as partial:
            text = toml_files.dumps({name: tables.changed(config)})
            partial.write_text(f"{comments}\n{text}", "utf-8", newline="\n")

    def _parts(self) -> list[Any]:
        caveats = ("What the data cannot tell:", *(f"- {caveat}" for caveat in self.caveats))
        return [*self._sections(), intervals.cells(self.estimates), caveats]

    def __repr__(self) -> str:
        def text(part: Any) -> str:
            if isinstance(part, list):
                return as_text([list(map(printable, row)) for row in part], (0, len(part[0]) - 1))
            options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
            return "\n".join(
                textwrap.fill(printable(line), 98, subsequent_indent="  ", **options)
                for line in part
            )

        return "\n\n".join(map(text, self._parts()))

    def _repr_html_(self) -> str:
        parts = self._parts()
        return "".join(as_html(p) if isinstance(p, list) else as_html([], p) for p in parts)


def error_in_words(error: float, unit: str | None) -> str:
    """Return a fit's error as its report and its picture give it."""
    return f"Root-mean-square error {error:.3g} {unit or ''}".strip()


def resemblance(error: float, unit: str | None, noun: str) -> str:
    """Return the report's line on how close a "device" or a "memory" is to the readings."""
    return f"{error_in_words(error, unit)}. A replay on the fitted {noun} resembles the readings."


def given(kind: type[D], read: Callable[..., D], data: tuple, options: dict[str, Any]) -> D:
    """Return the measurements of a fit's arguments."""
    if len(data) != 1 or not isinstance(data[0], kind):
        example = f"paths, or one ja.fit.{kind.__name__}"
        for path in data:
            checks.instance("data", path, kind=str | os.PathLike, example=example)  # type: ignore[arg-type]
        return read(*data, **options)
    if options:
        raise TypeError(f"{next(iter(options))} is given, but no file is read; leave it out")
    return data[0]


def load(path: str | os.PathLike) -> Any:
    """Return the device or the memory of a file that `save` or `jaxanalog fit` wrote."""

    def refuse(field: str, name: str) -> None:
        raise ValueError(f"{field} is {name!r}, which names code; build that one in Python")

    settings = toml_files.read(Path(path))
    if list(settings) not in (["device"], ["memory"]):
        raise ValueError(
            f"{path} has {', '.join(settings) or 'no settings'}; give it one table, [device] or"
            " [memory]"
        )
    ((name, table),) = settings.items()
    try:
        return tables.build(f"{name}.", tables.FAMILIES[name], table, refuse)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{path}: {error}") from None

"""Tables for a terminal, a notebook or a CSV file. The first row of cells is the header."""

import abc
import csv
import html
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxanalog._src.base import atomic_files, checks


def naturally(path: str) -> list[int | str]:
    """Return a key that sorts "layers/2" before "layers/10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def printable(text: str) -> str:
    """Return a user's text on one line, with its control characters escaped."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def as_text(cells: list[list[str]], left: tuple[int, ...] = ()) -> str:
    """Return aligned lines. Columns are flush right, except those numbered in `left`."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        padded = ((c.ljust if i in left else c.rjust)(widths[i]) for i, c in enumerate(row))
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, cells))


def as_html(cells: list[list[str]], notes: tuple[str, ...] = ()) -> str:
    """Return an HTML table, unless there are no cells, and a paragraph for each note."""

    def line(row: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"

    rows = "".join(line(row, "td" if number else "th") for number, row in enumerate(cells))
    table = f"<table>{rows}</table>" if rows else ""
    return table + "".join(f"<p>{html.escape(note)}</p>" for note in notes)


if TYPE_CHECKING:
    import pandas

_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")


class Columns(abc.ABC):
    """A table of named columns, which prints, and converts to arrays, pandas and CSV."""

    @property
    @abc.abstractmethod
    def columns(self) -> Mapping[str, Sequence[object]]:
        """All columns by name."""

    @property
    def _notes(self) -> tuple[str, ...]:
        """The paragraphs that are printed under the table."""
        return ()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, name: str) -> np.ndarray:
        values = self.columns[checks.choice("name", name, options=list(self.columns))]
        if all(isinstance(value, int | float) for value in values):
            return np.array(values)
        return np.fromiter(values, object)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the table as a `pandas.DataFrame`."""
        try:
            import pandas
        except ImportError:
            raise ImportError("to_pandas needs pandas; pip install pandas, or use to_csv") from None
        return pandas.DataFrame(self.columns)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the table, with a header. A write that fails leaves the old file whole.

        A setting of None is written as "none". Text that a spreadsheet would run as a formula gets
        a "'" before it.
        """
        with (
            atomic_files.replacing(checks.path("path", path)) as partial,
            partial.open("w", newline="", encoding="utf-8") as file,
        ):
            csv.writer(file).writerows(self._cells(""))

    def _cells(self, digits: str = ".5g") -> list[list[str]]:
        """Return the header and the rows as text. Empty `digits` gives full precision, for CSV."""

        def text(value: object) -> str:
            if isinstance(value, float):
                return (
                    f"{value:.0f}"
                    if value.is_integer() and abs(value) < 1e15
                    else format(value, digits)
                )
            if isinstance(value, str) and not digits and _FORMULA.match(value):
                return "'" + value
            return "none" if value is None else str(value)

        rows = zip(*self.columns.values(), strict=True)
        return [[text(value) for value in row] for row in (self.columns, *rows)]

    def __repr__(self) -> str:
        return "\n\n".join([as_text(self._cells()), *self._notes])

    def _repr_html_(self) -> str:
        return as_html(self._cells(), self._notes)

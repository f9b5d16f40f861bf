"""The counts of a run."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.base.text_table import as_html, as_text, naturally

DIGITAL = "(digital)"
Sizes = tuple[tuple[str, tuple[tuple[str, int], ...]], ...]
_SHOWN = (
    *("tiles", "cells", "reads", "repeated_reads", "input_conversions", "output_conversions"),
    *("digital_operations", "multiply_adds", "pulses", "transfers"),
)
_NAMES = (
    *_SHOWN,
    "cell_reads",
    "serial_reads",
    "serial_conversions",
    "serial_trains",
    "dacs",
    "adcs",
)


def frozen(sizes: Mapping[str, Mapping[str, int]]) -> Sizes:
    """Return each layer's sizes in a form that can be hashed."""
    return tuple((path, tuple(sorted(sizes[path].items()))) for path in sorted(sizes))


def _known(value: Any) -> Any:
    """Return a Python number, whose sums do not round as float32 does, unless it is traced."""
    return value if checks.is_traced(value) or np.ndim(value) else float(value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Counts:
    """What each layer did, and what it takes. It is a pytree, and prints as a table.

    Add the counts of several calls with `+` or `sum`, and divide by the inputs with `/`. Neither
    changes the sizes, which are the first three entries.

    | Entry | Counts |
    | --- | --- |
    | tiles | Those of every slice, and of every array of an in-memory algorithm |
    | cells | Devices. A digit has those of its memory, and otherwise a pair |
    | dacs, adcs | The lines of the tiles that are read forward, in and out |
    | reads | The times that a tile is driven: for each row, pass and repeat, and in transfers |
    | repeated_reads | Those of them that bound management asked for |
    | cell_reads | The devices on the driven lines of each read |
    | input_conversions | The driven lines of each read |
    | output_conversions | The results of the ADCs |
    | digital_operations | One for each such result, scaled input, and sum of mixed precision |
    | multiply_adds | Those of digital products. The row "(digital)" has those of no tile |
    | pulses | Those that reach a device |
    | transfers | Lines of tiles that an algorithm moves |
    | serial_reads, serial_conversions, serial_trains | Those in turn: tiles work at once |
    """

    _events: dict[str, dict[str, Any]]
    _sizes: Sizes = dataclasses.field(metadata={"static": True})

    def _entries(self) -> dict[str, dict[str, Any]]:
        """Return the entries that there are, those of converters by their bits."""
        sizes = {path: dict(entries) for path, entries in self._sizes}
        paths = sorted(sizes | self._events, key=lambda path: (path == DIGITAL, naturally(path)))
        return {
            path: sizes.get(path, {})
            | {k: _known(v) for k, v in self._events.get(path, {}).items()}
            for path in paths
        }

    @property
    def layers(self) -> dict[str, dict[str, Any]]:
        """Each entry by layer. Stacked layers are counted together."""
        return {path: _summed([entries]) for path, entries in self._entries().items()}

    @property
    def total(self) -> dict[str, Any]:
        """Each entry, over all layers."""
        return _summed(self._entries().values())

    def __add__(self, other: Any) -> "Counts":
        if not isinstance(other, Counts):
            return self if isinstance(other, int) and other == 0 else NotImplemented
        events: dict[str, Any] = {}
        sizes: dict[str, Any] = {}
        for counts in (self, other):
            for path, entries in jax.tree.map(_known, counts._events).items():
                events.setdefault(path, Counter()).update(entries)
            for path, taken in counts._sizes:
                sizes[path] = sizes.get(path, Counter()) | Counter(dict(taken))
        return Counts({path: dict(entries) for path, entries in events.items()}, frozen(sizes))

    __radd__ = __add__

    def __truediv__(self, inputs: float) -> "Counts":
        inputs = checks.number("the divisor", inputs, above=0)
        return jax.tree.map(lambda value: _known(value) / inputs, self)

    def _cells(self) -> list[list[str]]:
        rows = self.layers | {"total": self.total}
        names = [name for name in _SHOWN if not isinstance(n := self.total[name], int) or n]

        def text(value: Any) -> str:
            return f"{value:,.12g}" if isinstance(value, int | float) else checks.describe(value)

        body = ([path or "(model)", *(text(row[k]) for k in names)] for path, row in rows.items())
        return [["layer", *(name.replace("_", " ") for name in names)], *body]

    def __repr__(self) -> str:
        return as_text(self._cells(), left=(0,))

    def _repr_html_(self) -> str:
        return as_html(self._cells())


def _summed(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total: dict[str, Any] = dict.fromkeys(_NAMES, 0)
    for row in rows:
        for name, value in row.items():
            total[name.partition("/")[0]] += value
    return total

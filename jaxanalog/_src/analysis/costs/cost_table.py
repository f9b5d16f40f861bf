"""What each event and each part costs, and the energy, latency and area that follow from counts."""

import dataclasses
import math
import os
import re
import unicodedata
from typing import NamedTuple

from jaxanalog._src.analysis.costs.event_counts import Counts, Number
from jaxanalog._src.base import checks, toml_files
from jaxanalog._src.base.frozen_config import Config, required, setting
from jaxanalog._src.base.text_table import as_html, as_text, printable
from jaxanalog._src.model.programming import named

_POWERS = {"": 0, "m": -3, "u": -6, "n": -9, "p": -12, "f": -15, "a": -18}
_UNITS = {
    "energy": {f"{prefix}J": 10.0**power for prefix, power in _POWERS.items()},
    "time": {f"{prefix}s": 10.0 ** _POWERS[prefix] for prefix in ("", *"munp")},
    "area": {f"{prefix}m2": 100.0 ** _POWERS[prefix] for prefix in ("", *"mun")},
}
"""The units that a table takes, each in SI units. An entry's name ends in its dimension."""
_PRINTED_PREFIXES = {0: "", -1: "m", -2: "µ", -3: "n", -4: "p", -5: "f", -6: "a"}
"""The SI prefix for each power of 1,000."""
_QUANTITY = re.compile(r"\s*\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(\S+)\s*")
_PRICES = {
    "reads": ["read_energy"],
    "cell_reads": ["cell_energy"],
    "input_conversions": ["dac_energy"],
    "output_conversions": ["adc_energy"],
    "digital_operations": ["operation_energy"],
    "multiply_adds": ["multiply_add_energy", "multiply_add_time"],
    "pulses": ["pulse_energy"],
    "cell_writes": ["write_energy"],
    "serial_writes": ["write_time"],
    "serial_reads": ["read_time"],
    "serial_conversions": ["adc_time"],
    "serial_trains": ["train_time"],
    "tiles": ["tile_area"],
    "cells": ["cell_area"],
    "dacs": ["dac_area"],
    "adcs": ["adc_area"],
}
"""The entries of a `Table` that multiply each entry of `Counts`."""


class Cost(NamedTuple):
    """An energy in joules, a latency in seconds and an area in square metres."""

    energy: Number
    latency: Number
    area: Number

    def texts(self) -> list[str]:
        """Return the energy, the latency and the area as text, with their units."""
        known = [value for value in self if isinstance(value, int | float)]
        if len(known) < len(self):
            return list(map(checks.describe, self))
        energy, latency, area = known
        area_text = f"{area * 1e6:.3g} mm²" if area >= 1e-9 else f"{area * 1e12:.3g} µm²"
        return [_with_prefix(energy, "J"), _with_prefix(latency, "s"), area_text]


def _with_prefix(value: float, unit: str) -> str:
    value = float(f"{value:.3g}")
    power = min(max(math.floor(math.log10(value) / 3), -6), 0) if 0 < value < math.inf else 0
    return f"{value / 1000.0**power:.3g} {_PRINTED_PREFIXES[power]}{unit}"


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """The costs of a run, from `Table.estimate`. It prints as a table.

    Each cost is a sum of `count * price` over the counts. No circuit is simulated.

    Attributes:
        layers: Each layer's `energy` (J), `latency` (s) and `area` (m²), by path.
        source: Where the cost table's figures come from.
    """

    layers: dict[str, Cost]
    source: str

    @property
    def energy(self) -> Number:
        """The energy of all layers, in joules."""
        return sum(cost.energy for cost in self.layers.values())

    @property
    def latency(self) -> Number:
        """The latency in seconds, if layers and rows take turns."""
        return sum(cost.latency for cost in self.layers.values())

    @property
    def area(self) -> Number:
        """The area of all layers, in square metres."""
        return sum(cost.area for cost in self.layers.values())

    def _content(self) -> tuple[list[list[str]], tuple[str, ...]]:
        rows = self.layers | {"total": total_of(self)}
        cells = [[path or "(model)", *cost.texts()] for path, cost in rows.items()]
        return [["layer", *Cost._fields], *cells], (caveat(self.source),)

    def __repr__(self) -> str:
        cells, notes = self._content()
        return "\n".join([as_text(cells, left=(0,)), "", *notes])

    def _repr_html_(self) -> str:
        return as_html(*self._content())


def total_of(estimate: Estimate) -> Cost:
    """Return the cost of all layers together."""
    return Cost(estimate.energy, estimate.latency, estimate.area)


def caveat(source: str) -> str:
    """Return the note that goes under any table of costs."""
    return f"Costs are an estimate from counts. Their table: {printable(source)}"


def _dimension(entry: str) -> str:
    """Return "energy", "time" or "area", for the name of an entry of `Table`."""
    return entry.rpartition("_")[2]


def _in_si(name: str, value: object) -> float:
    """Return an entry such as "1.5 pJ" in joules, seconds or square metres."""
    units = _UNITS[_dimension(name)]
    text = unicodedata.normalize("NFKC", value) if isinstance(value, str) else ""
    match = _QUANTITY.fullmatch(text.replace("\N{GREEK SMALL LETTER MU}", "u").replace("^", ""))
    if not match or match[2] not in units:
        raise ValueError(
            f"{name} is {checks.describe(value)}; give a number >= 0 with its unit, as in"
            f" '1.5 {list(units)[2]}', from {', '.join(units)}"
        )
    return float(match[1]) * units[match[2]]


def _check_quantity(name: str, value: object) -> str:
    _in_si(name, value)
    return str(value)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Table(Config):
    """A table of prices, each as text with its unit, such as "1.5 pJ", "100 ns" or "9.4 um2".

    An estimate multiplies the prices by `Counts`, whatever the values that are read:

        energy = reads * read_energy + cell_reads * cell_energy + input_conversions * dac_energy
            + output_conversions * adc_energy + digital_operations * operation_energy
            + multiply_adds * multiply_add_energy + pulses * pulse_energy
            + cell_writes * write_energy
        latency = serial_reads * read_time + serial_conversions * adc_time
            + multiply_adds * multiply_add_time + serial_trains * train_time
            + serial_writes * write_time
        area = tiles * tile_area + cells * cell_area + dacs * dac_area + adcs * adc_area

    It has no leakage, data movement or pipelining, and a tile has only the lines that it uses. An
    entry that is left at None is asked for when a run needs it.

    Attributes:
        source: Where the figures come from.
        read_energy: The energy of one read of a tile, besides its cells and converters.
        cell_energy: The energy of one device in one read.
        dac_energy: The energy of one input conversion.
        adc_energy: The energy of one output conversion.
        operation_energy: The energy of one digital operation beside a tile.
        read_time: The length of one read.
        adc_time: The time that converting all of a tile's outputs adds to a read.
        tile_area: The area of a tile, besides its cells and converters.
        cell_area: The area of one device.
        dac_area: The area of the DACs, for each input line.
        adc_area: The area of the ADCs, for each output line.
        dac_bits: The resolution that the DAC's energy and area are for. They double with each
            further bit of a pass. With None, or for a DAC that does not round, they are as given.
        adc_bits: The resolution that the ADC's energy and area are for. They double with each
            further bit. With None, or for an ADC that does not round, they are as given.
        multiply_add_energy: The energy of one multiply-add in a digital product.
        multiply_add_time: The time for one multiply-add in a digital product.
        pulse_energy: The energy of one pulse on one device.
        train_time: The length of the pulse trains that write one row, or one transferred line.
        write_energy: The energy of writing one gain cell.
        write_time: The time for writing one token's key, or its value, into gain cells.
    """

    source: str = required(checks.instance, kind=str, example="text that says where it is from")
    read_energy: str = required(_check_quantity)
    cell_energy: str = required(_check_quantity)
    dac_energy: str = required(_check_quantity)
    adc_energy: str = required(_check_quantity)
    operation_energy: str = required(_check_quantity)
    read_time: str = required(_check_quantity)
    adc_time: str = required(_check_quantity)
    tile_area: str = required(_check_quantity)
    cell_area: str = required(_check_quantity)
    dac_area: str = required(_check_quantity)
    adc_area: str = required(_check_quantity)
    dac_bits: int | None = setting(None, checks.integer, at_least=1, at_most=32)
    adc_bits: int | None = setting(None, checks.integer, at_least=1, at_most=32)
    multiply_add_energy: str | None = setting(None, _check_quantity)
    multiply_add_time: str | None = setting(None, _check_quantity)
    pulse_energy: str | None = setting(None, _check_quantity)
    train_time: str | None = setting(None, _check_quantity)
    write_energy: str | None = setting(None, _check_quantity)
    write_time: str | None = setting(None, _check_quantity)

    def estimate(self, counts: Counts) -> Estimate:
        """Return the energy, latency and area of the counts that `ja.costs.counted` gave."""
        checks.instance("counts", counts, kind=Counts, example="what ja.costs.counted gives")
        layers = {}
        for path, entries in counts._entries().items():
            sums: dict[str, Number] = dict.fromkeys(_UNITS, 0.0)
            for key, count in entries.items():
                name, _, bits = key.partition("/")
                for entry in _PRICES.get(name, ()):
                    if getattr(self, entry) is None:
                        raise ValueError(
                            f"{entry} is missing from the cost table, but {named(path)} has {name};"
                            f" add it, as with table.replace({entry}=...)"
                        )
                    sums[_dimension(entry)] += count * self._price(entry, bits)
            layers[path] = Cost(sums["energy"], sums["time"], sums["area"])
        return Estimate(layers, self.source)

    def _price(self, entry: str, bits: str) -> float:
        """Return an entry in SI units. `bits` are those of a converter that rounds, or else ""."""
        price = _in_si(entry, getattr(self, entry))
        table_bits = self.dac_bits if entry.startswith("dac") else self.adc_bits
        return price * 2 ** (float(bits) - table_bits) if bits and table_bits else price


def check_table(name: str, value: object) -> Table:
    """Return `value` if it is a cost table."""
    example = "ja.costs.Table(...), ja.costs.load(path) or ja.costs.isaac"
    return checks.instance(name, value, kind=Table, example=example)


def load(path: str | os.PathLike[str]) -> Table:
    """Read a TOML file that has a line for each entry of `Table`, such as `read_time = "1 us"`.

    >>> import pathlib, tempfile
    >>> entries = dataclasses.asdict(isaac) | {"read_time": "1 us"}
    >>> lines = [f"{name} = {value!r}" for name, value in entries.items() if value]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "costs.toml")).write_text("\\n".join(lines))
    ...     load(path).read_time
    '1 us'
    """
    entries = toml_files.read(checks.path("path", path))
    try:
        return Table(**entries)  # type: ignore[arg-type]  # The table checks each entry.
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


isaac = Table(
    source="ISAAC at 32 nm, from Table I of Shafiee et al., ISCA (2016)",
    # A unit's registers and sample-and-hold take 1.48 mW and 2,910 um2, and its shift-and-add 240
    # um2. Twelve units share 40.9 mW and 215,000 um2, for eDRAM, a bus, a router and some logic.
    read_energy="61.1 pJ",
    tile_area="2633 um2",
    cell_energy="1.83 fJ",  # 2.4 mW.
    dac_energy="0.391 pJ",  # 4 mW.
    adc_energy="1.5625 pJ",  # 16 mW.
    operation_energy="0.0195 pJ",  # Shift-and-add: 0.2 mW.
    read_time="100 ns",
    adc_time="0 ns",  # A conversion overlaps the next read.
    cell_area="0.00153 um2",  # 200 um2.
    dac_area="0.166 um2",  # 170 um2.
    adc_area="9.375 um2",  # 9,600 um2.
    dac_bits=1,
    adc_bits=8,
)
"""The costs of ISAAC, a design for inference with one-bit inputs and two-bit resistive cells.

Source: Table I of Shafiee et al., ISCA (2016), at 32 nm.

One of ISAAC's own tiles has 12 units, each with 8 arrays of 128 by 128. Each figure is a part's
power or area, shared out over its arrays or lines, and over the cycle of 100 ns. So 96 arrays at
work take that tile's 330 mW and 0.372 mm2. There are no entries for pulses or for digital products.

The figures agree with a public transcription of the table. The paper itself was not opened.
"""

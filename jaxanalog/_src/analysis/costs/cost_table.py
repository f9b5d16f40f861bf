"""What each event and each part costs."""

import dataclasses
import os
import re
import unicodedata
from typing import Any

from jaxanalog._src.analysis.costs.cost_estimate import Cost, Estimate
from jaxanalog._src.analysis.costs.event_counts import Counts
from jaxanalog._src.base import checks, toml_files
from jaxanalog._src.base.frozen_config import Config, required, setting
from jaxanalog._src.model.programming import named

_POWERS = {"": 0, "m": -3, "u": -6, "n": -9, "p": -12, "f": -15, "a": -18}
_UNITS = {
    "energy": {f"{prefix}J": 10.0**power for prefix, power in _POWERS.items()},
    "time": {f"{prefix}s": 10.0 ** _POWERS[prefix] for prefix in ("", *"munp")},
    "area": {f"{prefix}m2": 100.0 ** _POWERS[prefix] for prefix in ("", *"mun")},
}
_QUANTITY = re.compile(r"\s*\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(\S+)\s*")
_PRICES = {
    "reads": ["read_energy"],
    "cell_reads": ["cell_energy"],
    "input_conversions": ["dac_energy"],
    "output_conversions": ["adc_energy"],
    "digital_operations": ["operation_energy"],
    "multiply_adds": ["multiply_add_energy", "multiply_add_time"],
    "pulses": ["pulse_energy"],
    "serial_reads": ["read_time"],
    "serial_conversions": ["adc_time"],
    "serial_trains": ["train_time"],
    "tiles": ["tile_area"],
    "cells": ["cell_area"],
    "dacs": ["dac_area"],
    "adcs": ["adc_area"],
}
"""The entries that multiply each count."""


def _in_si(name: str, value: Any) -> float:
    units = _UNITS[name.rpartition("_")[2]]
    text = unicodedata.normalize("NFKC", value) if isinstance(value, str) else ""
    match = _QUANTITY.fullmatch(text.replace("\N{GREEK SMALL LETTER MU}", "u").replace("^", ""))
    if not match or match[2] not in units:
        raise ValueError(
            f"{name} is {checks.describe(value)}; give a number >= 0 with its unit, as in"
            f" '1.5 {list(units)[2]}', from {', '.join(units)}"
        )
    return float(match[1]) * units[match[2]]


def _quantity(name: str, value: Any) -> str:
    _in_si(name, value)
    return value


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Table(Config):
    """Costs, each as text with its unit, such as "1.5 pJ", "100 ns" or "9.4 um2".

    An estimate multiplies them by `Counts`, whatever the values that are read. It has no leakage,
    data movement or pipelining, and a tile has only the lines that it uses. The entries that can be
    left out are asked for when a run needs them.

    Attributes:
        source: Where the figures come from.
        read_energy: That of a read, besides its cells and converters.
        cell_energy: That of one device in one read.
        dac_energy: That of an input conversion.
        adc_energy: That of an output conversion.
        operation_energy: That of a digital operation beside a tile.
        read_time: The length of a read.
        adc_time: What converting all of a tile's outputs adds to it.
        tile_area: That of a tile, besides its cells and converters.
        cell_area: That of a device.
        dac_area: That of the DACs, for each line.
        adc_area: That of the ADCs, for each line.
        dac_bits: The resolution that the DAC's energy and area are for. They double with each
            further bit of a pass. With None, or for a DAC that does not round, they are as given.
        adc_bits: Likewise.
        multiply_add_energy: That of one in a digital product.
        multiply_add_time: The time for each.
        pulse_energy: That of a pulse on one device.
        train_time: The length of the trains that write one row, or one transferred line.
    """

    source: str = required(checks.instance, kind=str, example="text that says where it is from")
    read_energy: str = required(_quantity)
    cell_energy: str = required(_quantity)
    dac_energy: str = required(_quantity)
    adc_energy: str = required(_quantity)
    operation_energy: str = required(_quantity)
    read_time: str = required(_quantity)
    adc_time: str = required(_quantity)
    tile_area: str = required(_quantity)
    cell_area: str = required(_quantity)
    dac_area: str = required(_quantity)
    adc_area: str = required(_quantity)
    dac_bits: int | None = setting(None, checks.integer, at_least=1, at_most=32)
    adc_bits: int | None = setting(None, checks.integer, at_least=1, at_most=32)
    multiply_add_energy: str | None = setting(None, _quantity)
    multiply_add_time: str | None = setting(None, _quantity)
    pulse_energy: str | None = setting(None, _quantity)
    train_time: str | None = setting(None, _quantity)

    def estimate(self, counts: Counts) -> Estimate:
        """Return what the counts cost."""
        checks.instance("counts", counts, kind=Counts, example="what ja.costs.counted gives")
        layers = {}
        for path, entries in counts._entries().items():
            sums: dict[str, Any] = dict.fromkeys(_UNITS, 0.0)
            for key, count in entries.items():
                name, _, bits = key.partition("/")
                for entry in _PRICES.get(name, ()):
                    sums[entry.rpartition("_")[2]] += count * self._price(entry, bits, path, name)
            layers[path] = Cost(*sums.values())
        return Estimate(layers, self.source)

    def _price(self, entry: str, bits: str, path: str, counted: str) -> float:
        if (value := getattr(self, entry)) is None:
            raise ValueError(
                f"{entry} is missing from the cost table, but {named(path)} has {counted}; add it,"
                f" as with table.replace({entry}=...)"
            )
        usual = bits and getattr(self, f"{entry[:3]}_bits")
        return _in_si(entry, value) * (2 ** (float(bits) - usual) if usual else 1)


def check_table(name: str, value: Any) -> Table:
    """Return `value` if it is a cost table."""
    example = "ja.costs.Table(...), ja.costs.load(path) or ja.costs.isaac"
    return checks.instance(name, value, kind=Table, example=example)


def load(path: str | os.PathLike) -> Table:
    """Read a TOML file that has a line for each entry of `Table`, such as `read_time = "1 us"`."""
    entries = toml_files.read(checks.path("path", path))
    try:
        return Table(**entries)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None

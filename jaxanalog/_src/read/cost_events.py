"""What reads and writes report while costs are counted.

A count of conversions carries its converter's bits in its name, as in "output_conversions/8".
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.base.jax import taps, tracing_modes
from jaxanalog._src.base.layout import Split
from jaxanalog._src.read.converters.io_config import IO, adc, dac, passes

F = TypeVar("F", bound=Callable[..., Any])
Events = dict[str, Any]
SIMULATION = "analog_simulation"
"""The name scope of arithmetic that stands for physics, and so is no digital work."""
STRANGER = "\0"
"""The path of a layer that is no part of the model that is being counted."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Label:
    """The path of a layer that is being counted."""

    path: str


def path_of(label: Label | None) -> str | None:
    """Return the path under which a layer with this label reports, or None if nothing counts."""
    return (label or Label(STRANGER)).path if tracing_modes.counting.value else None


class Report(NamedTuple):
    """The name of a tap. `arrays` has the devices of a weight on each array that it writes."""

    path: str
    names: tuple[str, ...]
    arrays: tuple[int, ...] = ()


def reported(path: str, events: Mapping[str, Any], result: Array, arrays: tuple = ()) -> Array:
    """Return `result`. The events count each time that it is computed and used."""
    values = jnp.stack([jnp.asarray(value, float) for value in events.values()])
    one = taps.tap(Report(path, tuple(events), arrays), result[(0,) * result.ndim], values)
    return result * one


def simulation(function: F) -> F:
    """Put a function's arithmetic in the scope `SIMULATION`."""

    @functools.wraps(function)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(SIMULATION):
            return function(*args, **kwargs)

    return scoped  # type: ignore[return-value]


def converters(io: IO) -> tuple[str, str]:
    """Return the endings of names for the DAC and the ADC. One that does not round has none."""
    bits = [c.steps and math.log2(c.steps + 2) for c in (dac(io), adc(io))]
    bits[0] = io.bits_per_pass if io.bit_serial else bits[0]
    return tuple(f"/{n:g}" if n else "" for n in bits)  # type: ignore[return-value]


def of_reads(
    io: IO, groups: int, source: Split, target: Split, devices: int, rows: Any, repeats: Any = None
) -> Events:
    """Return the events of reading so many rows on each tile. `repeats` is as in `Reading`."""
    inputs, outputs = np.ix_(*(np.array(split.sizes, float) for split in (source, target)))
    again, longest = np.zeros((inputs.size, outputs.size)), 0
    if repeats is not None:
        again, longest = repeats.sum((0, 3), float), repeats.max((0, 1, 2)).sum(dtype=float)
    attempts = again + 1.0 * groups * rows
    reads = passes(io) * (2 if io.two_pass else 1)
    conversions = (passes(io) if io.bit_serial == "digital" else 1) * (
        1 + (io.two_pass == "digital")
    )
    dacs, adcs = converters(io)
    return {
        "reads": reads * attempts.sum(),
        "repeated_reads": reads * again.sum(),
        "cell_reads": reads * devices * (attempts * inputs * outputs).sum(),
        "input_conversions" + dacs: reads * (attempts * inputs).sum(),
        "output_conversions" + adcs: conversions * (attempts * outputs).sum(),
        "digital_operations": conversions * (attempts * outputs).sum(),
        "serial_reads": reads * (1.0 * rows + longest),
        "serial_conversions": conversions * (1.0 * rows + longest),
    }

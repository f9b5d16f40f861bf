"""Which hardware values have a derivative, and what they are in each layer."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.analysis.sweep.grid import MEMORY, check_drifts
from jaxanalog._src.base import checks, overrides
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.model.reconfiguration import check_unbound
from jaxanalog._src.read.converters.io_config import rereads
from jaxanalog._src.read.crossbar import input_ranges
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.crossbar.tile_config import TileConfig, is_perturbed

SECONDS, RANGE = "seconds", "input_range"
_RANGES = ("forward.dac_bound", "forward.adc_bound", RANGE)
_USUAL = (
    *(f"forward.{name}" for name in ("in_noise", "out_noise", "read_noise", "ir_drop")),
    *_RANGES,
    *(f"wires.{name}" for name in ("row_ohms", "column_ohms", "nonlinearity")),
    *(f"{MEMORY}{name}_scale" for name in ("programming_noise", "noise", "read_noise", "drift")),
    *(f"{MEMORY}exponent", SECONDS),
)
_JUMPS = (f"{MEMORY}stuck_", "weight_noise.drop", "weight_noise.step", "weight_noise.memory.stuck_")
Values = dict[tuple[str, str], float]
"""By field and layer."""


class DiscreteError(ValueError):
    """A field has no derivative in any layer."""


def found(
    fields: Sequence[str] | None, crossbars: Crossbars, memory: Memory | None, seconds: float | None
) -> Values:
    """Return the values of the fields, or of the usual ones, in each layer that has them."""
    values: Values = {}
    layers = {path: c for path, c in crossbars.items() if not c.placement.tile.bypass}
    if not layers:
        raise ValueError("model has tile.bypass in every layer, so none is analog; switch it off")
    if fields is None:
        for name in _USUAL:
            with contextlib.suppress(ValueError):
                values |= _of_field(name, layers, memory, seconds)
        if not values:
            raise ValueError("model has no noise, range, wires or memory to vary; give it some")
        return values
    each = {"each": checks.instance, "kind": str, "example": "a dotted path"}
    for name in checks.several("fields", [fields] if isinstance(fields, str) else fields, **each):  # type: ignore[arg-type]
        values |= _of_field(name, layers, memory, seconds)
    return values


def _of_field(name: str, layers: Crossbars, memory: Memory | None, seconds: float | None) -> Values:
    values, errors = {}, []
    for path, crossbar in layers.items():
        try:
            values[name, path] = _value(name.removeprefix("tile."), crossbar, memory, seconds)
        except DiscreteError:
            raise
        except ValueError as error:
            errors.append(error)
        else:
            if memory is None:
                check_unbound(path, crossbar, name.removeprefix("tile."))
    if not values:
        raise errors[0]
    return values


def _value(name: str, crossbar: Crossbar, memory: Memory | None, seconds: float | None) -> float:
    tile, is_programmed = (
        crossbar.placement.tile,
        memory is not None or crossbar.programming is not None,
    )
    if name == SECONDS:
        if seconds is None:
            raise ValueError("seconds is None; pass the time at which to take its derivative")
        return seconds
    if name in _RANGES and rereads(tile.forward):
        raise DiscreteError(
            f"{name} decides which reads bound_management repeats, so it acts by jumps; use"
            " ja.sweep, or set forward.bound_management=None"
        )
    if name == RANGE:
        if not tile.input_range:
            raise ValueError("input_range is None; give the tile input_range=ja.InputRange()")
        if input_ranges.is_unset(
            tile.input_range, crossbar.input_range, crossbar.warm_up_calls
        ).any():
            raise ValueError("input_range has not warmed up; call ja.inference.calibrate first")
        return float(np.abs(crossbar.input_range).mean())
    if name.startswith(MEMORY):
        if memory is None:
            raise ValueError(f"{name} is asked for, but memory is None; pass a memory model")
        check_drifts(name, seconds is not None)
        try:
            return _of_config(memory, name.removeprefix(MEMORY), name)
        except ValueError as error:
            raise type(error)(f"{MEMORY}{error}") from None
    value = _of_config(tile, name, name)
    is_idle = name.startswith(("backward.", f"{RANGE}.")) or (
        name == "wires.g_max" and is_programmed
    )
    if is_idle or (
        name.startswith("weight_noise.") and (is_programmed or not is_perturbed(tile, False))
    ):
        raise ValueError(f"{name} is no setting of this chip's forward pass; leave it out")
    return float(np.mean((crossbar.overrides or {}).get(name, value)))


def _of_config(config: Any, path: str, name: str) -> float:
    _refuse_discrete(config, path, name)
    value = overrides.value_at(config, path)
    if value is None or (not value and not name.startswith((MEMORY, "wires."))):
        raise ValueError(f"{path} is {value}, so its effect is off; give it a value first")
    if value:
        overrides.checked(config, path, value)  # This refuses a field that is idle.
    return value


def _refuse_discrete(config: Any, path: str, name: str) -> None:
    if not overrides.is_continuous(config, path) or name.startswith(_JUMPS):
        kind = "acts by jumps" if name.startswith(_JUMPS) else "is not one continuous number"
        raise DiscreteError(f"{path} {kind}, so it has no derivative; use ja.sweep")


def check_continuous(name: str, tile: TileConfig) -> None:
    """Refuse a field of the tiles that has no derivative, before its values are checked."""
    if name == RANGE:
        raise ValueError(
            f"{RANGE} is each layer's own, and cannot have one value for all; calibrate it, and"
            " leave it out of within"
        )
    if not str(name).startswith(MEMORY):
        path = str(name).removeprefix("tile.")
        _refuse_discrete(tile, path, path)


def with_values(crossbar: Crossbar, values: Mapping[str, Array]) -> Crossbar:
    """Return a crossbar with traced values. Its input ranges move in proportion to their mean."""
    values = {name.removeprefix("tile."): value for name, value in values.items()}
    values.pop(SECONDS, None)
    if RANGE in values:
        limits = jnp.abs(crossbar.input_range)
        crossbar = replace(crossbar, input_range=limits * (values.pop(RANGE) / limits.mean()))
    return crossbar.with_overrides(values)

"""The same chips, measured or differentiated at any values of some fields."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxanalog._src.analysis.design import design_fields
from jaxanalog._src.analysis.sweep import chip_samples as one_chip
from jaxanalog._src.analysis.sweep import spreading
from jaxanalog._src.base import checks
from jaxanalog._src.base.jax import tracing_modes
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.model.programming import Crossbars


@dataclasses.dataclass(frozen=True)
class Trials:
    """`places` has the field and the layer of each entry in a vector of values."""

    model: Any
    memory: Memory | None
    places: list[tuple[str, str]]
    key: Array
    chips: int
    seconds: float | None
    data: Any
    batch_size: int | None
    chunk: int
    devices: Sequence[Any] | None

    def compiled(
        self, name: str, function: Callable[..., Any], is_differentiated: bool
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return what gives each chip's result for some values, and after it any derivatives."""
        data = one_chip.checked(name, function, self.model, self.data, self.batch_size)
        measure = one_chip.measure_of(name, function)

        def result(vector: Array, model: Any, key: Array, data: tuple, number: Array) -> Array:
            chip, read_key = self._chip(vector, model, key, number)
            found = one_chip.averaged(measure, self.batch_size, chip, read_key, data)
            if len(found) > 1:
                raise ValueError(f"{name} returns {len(found)} numbers; return one")
            return next(iter(found.values()))

        def one(*arguments: Any) -> Array:
            if not is_differentiated:
                return result(arguments[-1], *arguments[:-1])[None]
            with tracing_modes.differentiating(True):
                smooth = _checked_for_slopes(name, lambda vector: result(vector, *arguments[:-1]))
                value, slopes = jax.value_and_grad(smooth)(arguments[-1])
            return jnp.concatenate([value[None], slopes])

        chunk = checks.integer("chunk", self.chunk, at_least=1)
        devices = spreading.chosen(self.devices, (self.model, data))
        shared = (self.model, self.key, data)
        size, run, _ = spreading.over(devices, self.chips, chunk, one, shared)

        def at(values: np.ndarray) -> np.ndarray:
            vectors, starts = np.tile(np.float32(values), (size, 1)), range(0, self.chips, size)
            parts = [run(start + np.arange(size), vectors) for start in starts]
            return np.concatenate(parts, dtype=float)[: self.chips]

        return at

    def _chip(self, vector: Array, model: Any, key: Array, number: Array) -> tuple[Any, Array]:
        values: dict[str, dict[str, Array]] = {}
        for (field, path), value in zip(self.places, vector, strict=True):
            values.setdefault(path, {})[field] = value

        def changed(crossbars: Crossbars) -> Crossbars:
            return crossbars | {
                p: design_fields.with_values(crossbars[p], values[p]) for p in values
            }

        def seconds(path: str) -> Any:
            return values.get(path, {}).get(design_fields.SECONDS, self.seconds)

        times = None if self.seconds is None else seconds
        return one_chip.made(model, self.memory, key, number, changed, times)


def _checked_for_slopes(name: str, function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Return a function that raises if, under differentiation, no tangent reaches its result."""

    def checked(vector: Array) -> Array:
        tangents: list[Array] = []

        def rule(primals: tuple, given: tuple) -> tuple:
            tangents.extend(t for t in given if not isinstance(t, SymbolicZero))
            return primals[0], given[0]

        watched = jax.custom_jvp(lambda value: value)
        watched.defjvp(rule, symbolic_zeros=True)
        value = watched(function(vector))
        if not tangents:
            raise ValueError(
                f"{name} has no derivative in these fields: it only jumps, as an accuracy does, or"
                " does not read the chip; give a smooth one, such as the cross-entropy"
            )
        return value

    return checked

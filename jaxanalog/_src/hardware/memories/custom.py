"""A memory from plain functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.memories.memory import Memory, Written


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CustomMemory(Memory):
    """Your own model. Both functions work on arrays of devices, element by element.

    Without either, the devices are ideal. `Memory` lists the other fields.

    Attributes:
        program: `f(key, target)` returns the conductances that programming reaches.
        drift: `f(key, written, seconds)` returns those that are read later, from a `Written`.
    """

    program: Callable[..., Any] | None = setting(None, checks.function, arguments=("key", "target"))
    drift: Callable[..., Any] | None = setting(
        None, checks.function, arguments=("key", "written", "seconds")
    )

    def __post_init__(self) -> None:
        super().__post_init__()

        def both(g: Array) -> Array:
            key = jax.random.key(0)
            return self._drift(key, Written(self._program(key, g), g, key), jnp.float32(1))

        jax.eval_shape(both, jax.ShapeDtypeStruct((2, 3, 5), jnp.float32))

    def _program(self, key: Array, target: Array) -> Array:
        g = self.program(key, target) if self.program else target
        return checks.result("program", g, target.shape).astype(target.dtype)

    def _drift(self, key: Array, written: Written, seconds: Array) -> Array:
        g = self.drift(key, written, seconds) if self.drift else written.conductance
        return checks.result("drift", g, written.target.shape).astype(written.target.dtype)

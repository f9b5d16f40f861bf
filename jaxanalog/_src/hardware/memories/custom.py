"""A memory from plain functions."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import setting
from jaxanalog._src.hardware.memories.memory import Memory, Written


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CustomMemory(Memory):
    """A memory from two plain functions, which work on arrays of devices, element by element.

    Conductances are in microsiemens. Without either function, the devices are ideal. `Memory`
    lists the other fields, and shows how to write a subclass with settings of its own.

    >>> memory = CustomMemory(
    ...     program=lambda key, target: 0.98 * target,
    ...     drift=lambda key, written, seconds: written.conductance * (1 + seconds) ** -0.05,
    ... )

    Attributes:
        program: `f(key, target)` returns the conductances that programming reaches.
        drift: `f(key, written, seconds)` returns the conductances that are read later, from a
            `Written`.
    """

    program: Callable[[Array, Array], Array] | None = setting(
        None, checks.function, arguments=("key", "target")
    )
    drift: Callable[[Array, Written, Array], Array] | None = setting(
        None, checks.function, arguments=("key", "written", "seconds")
    )

    def __post_init__(self) -> None:
        super().__post_init__()

        def program_and_drift(g: Array) -> Array:
            key = jax.random.key(0)
            return self.drifted(key, Written(self.programmed(key, g), g, key), jnp.float32(1))

        jax.eval_shape(program_and_drift, jax.ShapeDtypeStruct((2, 3, 5), jnp.float32))

    def programmed(self, key: Array, target: Array) -> Array:
        g = self.program(key, target) if self.program else target
        return checks.result("program", g, target.shape).astype(target.dtype)

    def drifted(self, key: Array, written: Written, seconds: Array) -> Array:
        g = self.drift(key, written, seconds) if self.drift else written.conductance
        return checks.result("drift", g, written.target.shape).astype(written.target.dtype)

"""The families of devices as a fit sees them: states from -1 to 1, and steps sized at 0."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.hardware.devices.constant_step import ConstantStep
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.devices.exponential_step import ExponentialStep
from jaxanalog._src.hardware.devices.linear_step import LinearStep
from jaxanalog._src.hardware.devices.piecewise_step import PiecewiseStep
from jaxanalog._src.hardware.devices.power_step import PowerStep
from jaxanalog._src.hardware.devices.soft_bounds import SoftBounds

Number = float | Array
Numbers = Sequence[Number] | np.ndarray
Shape = dict[str, Number | tuple[Number, ...]]
"""The settings that shape a family's steps, by name. They are traced within `walk`."""
GRID = np.linspace(-1, 1, 2001)
"""The states at which a family's response is tabulated."""
UP, DOWN, LOW, HIGH, SHAPE = range(5)
"""The columns of a ramp's parameters: the logarithms of both steps, then both bounds. From `SHAPE`
on come the numbers that shape the up step, those for the down step, and last the ramp's start."""


class Family(NamedTuple):
    """A class of device, and the numbers that shape its step in each direction.

    Attributes:
        kind: The class.
        named: Turns the numbers of the up step and of the down step into the class's parameters.
        starts: The sets of one direction's numbers from which searches start.
        limits: The lowest and the highest value of each of one direction's numbers.
        is_from_zero: Whether the class's `step` is that at a weight of 0, and not midway between a
            device's bounds.
        has_soft_bounds: Whether ramps show a bound long before they reach it.
    """

    kind: type[Device]
    named: Callable[[Numbers, Numbers], Shape] = lambda up, down: {}
    starts: tuple[tuple[float, ...], ...] = ((),)
    limits: tuple[tuple[float, float], ...] = ()
    is_from_zero: bool = False
    has_soft_bounds: bool = False

    @property
    def furthest_start(self) -> float:
        """How far out a ramp's curve may start while it is fitted, where the bounds are -1 and 1.

        A start takes up part of the ramp's cycle noise. If it had to stay within a bound on which
        the device rests, it could do so to one side only, which would bias the shape.
        """
        return 1.0 if self.kind is SoftBounds else 1.2

    @property
    def full_step(self) -> float:
        """Roughly the step at 0 with which one pulse crosses the whole range."""
        return 1.0 if self.has_soft_bounds else 2.0

    def quantities(self, shape: Numbers) -> Shape:
        """Return the parameters of the class's equations, from both directions' numbers."""
        return self.named(shape[: len(self.limits)], shape[len(self.limits) :])

    def settings(self, shape: np.ndarray) -> dict[str, object]:
        """Return the class's keyword arguments, from both directions' numbers."""
        if self.kind is PowerStep:
            up, down = shape
            return {"power": max(up, down), "power_asymmetry": (up - down) / max(up, down)}
        settings: dict[str, object] = {**self.quantities(shape)}
        if self.kind is LinearStep:
            settings |= {"allow_growing": bool(shape.min() < 0), "slope_bounds": "own"}
        return settings


def _slopes(up: Numbers, down: Numbers) -> Shape:
    return {"slope_up": up[0], "slope_down": down[0]}


def _powers(up: Numbers, down: Numbers) -> Shape:
    return {"power_up": up[0], "power_down": down[0]}


def _exponential(up: Numbers, down: Numbers) -> Shape:
    """The first number is `log(1 - amplitude)`, which keeps the step at 0 positive."""
    return {
        "amplitude_up": 1 - np.e ** up[0],
        "amplitude_down": 1 - np.e ** down[0],
        "steepness_up": up[1],
        "steepness_down": down[1],
    }


def _tables(up: Numbers, down: Numbers) -> Shape:
    """Each table has five nodes. The middle one is 1, since `step` sets the size."""
    return {"table_up": (*up[:2], 1, *up[2:]), "table_down": (*down[:2], 1, *down[2:])[::-1]}


FAMILIES = {
    family.kind.__name__: family
    for family in (  # The simplest first.
        Family(ConstantStep),
        Family(SoftBounds, is_from_zero=True, has_soft_bounds=True),
        Family(LinearStep, _slopes, ((0.5,),), ((-1, 1),), is_from_zero=True),
        Family(PowerStep, _powers, ((0.8,),), ((0, 8),), has_soft_bounds=True),
        Family(
            ExponentialStep,
            _exponential,
            ((-0.1, 2), (0.4, -2)),
            ((-3, 5), (-12, 12)),
            is_from_zero=True,
        ),
        Family(PiecewiseStep, _tables, ((1, 1, 1, 1),), ((0, 100),) * 4),
    )
}


def _response(family: Family, shape: Array, w: Array) -> Array:
    """Return the sizes of both steps at `w`, by the class's equations with steps of 1."""
    named = family.quantities(list(shape))
    device = object.__new__(family.kind)  # Its checks would refuse traced settings.
    vars(device).update(named)
    one = jnp.ones_like(w)
    parameters = named | {"step_up": one, "step_down": one, "w_min": -one, "w_max": one}
    up, down = device.response(w, cast(dict[str, Array], parameters))
    return jnp.stack([up, -down])


def _on_host(function: Callable[..., Array]) -> Callable[..., np.ndarray]:
    """Compile a function of a family for a CPU, in the double precision that differences need."""
    compiled = jax.jit(function, static_argnums=0)

    @functools.wraps(function)
    def call(*arguments: object) -> np.ndarray:
        with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return np.asarray(compiled(*arguments))

    return call


response = _on_host(_response)


@_on_host
def walk(family: Family, parameters: Array, directions: Array, noise: Array | None = None) -> Array:
    """Return the state after each pulse, from -1 to 1, as `[trials, ramps, pulses]`.

    Args:
        family: The family whose equations give the steps.
        parameters: Each ramp's parameters, `[trials, ramps, columns]`.
        directions: The pulses, `[ramps, pulses]`.
        noise: Cycle noise, `[trials, ramps, pulses, 2]`: a share of the pulse's own step, and a
            share of the step at 0.
    """

    def ramp(row: Array, directions: Array, noise: Array | None) -> Array:
        shape, middle = row[SHAPE:-1], jnp.exp(row[:LOW])
        scale = middle / _response(family, shape, jnp.zeros(()))

        def pulse(w: Array, drive: tuple[Array, Array | None]) -> tuple[Array, Array]:
            direction, draws = drive
            up, down = scale * _response(family, shape, w)
            step = jnp.where(direction > 0, up, down)
            if draws is not None:
                step += step * draws[0] + jnp.where(direction > 0, middle[0], middle[1]) * draws[1]
            w = jnp.clip(w + direction * step, jnp.minimum(w, -1), jnp.maximum(w, 1))
            return w, w

        return lax.scan(pulse, row[-1], (directions, noise))[1]

    return jax.vmap(jax.vmap(ramp), (0, None, 0))(parameters, directions, noise)


def as_readings(parameters: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return the readings of states from -1 to 1, given their ramps' bounds."""
    low, high = parameters[..., LOW, None], parameters[..., HIGH, None]
    return np.asarray(low + (high - low) * (states + 1) / 2)

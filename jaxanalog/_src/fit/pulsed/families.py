"""The device families as the fit sees them: from -1 to 1, by the size of the step at 0."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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

Values = Sequence[Any] | np.ndarray
GRID = np.linspace(-1, 1, 2001)
UP, DOWN, LOW, HIGH, SHAPE = range(5)
"""The columns of a ramp's parameters: the logarithms of both steps, both bounds, the shape of the
up step, that of the down step, and last its start."""


class Family(NamedTuple):
    """A class of device, and the numbers that shape its step in each direction.

    Attributes:
        kind: The class.
        named: Gives the quantities of its equations from both directions' numbers.
        starts: The numbers from which searches start.
        limits: The lowest and the highest of each number.
        is_from_zero: Whether its `step` acts at a weight of 0, wherever a device's bounds lie.
        has_soft_bounds: Whether ramps show a bound long before they reach it.
    """

    kind: type[Device]
    named: Callable[[Values, Values], dict[str, Any]] = lambda up, down: {}
    starts: tuple[tuple[float, ...], ...] = ((),)
    limits: tuple[tuple[float, float], ...] = ()
    is_from_zero: bool = False
    has_soft_bounds: bool = False

    @property
    def furthest_start(self) -> float:
        """How far out a ramp's curve may start while it is fitted.

        A start takes up part of the ramp's cycle noise. Were it held within a bound on which the
        device rests, that would happen to one side only, and bias the shape.
        """
        return 1.0 if self.kind is SoftBounds else 1.2

    @property
    def full_step(self) -> float:
        """About the step at 0 with which one pulse crosses the range."""
        return 1.0 if self.has_soft_bounds else 2.0

    def quantities(self, shape: Values) -> dict[str, Any]:
        """Return the quantities for the numbers of both directions."""
        return self.named(shape[: len(self.limits)], shape[len(self.limits) :])

    def settings(self, shape: Values) -> dict[str, Any]:
        """Return them as the class takes them."""
        named = self.quantities(shape)
        if self.kind is PowerStep:
            power = max(named.values())
            return {"power": power, "power_asymmetry": np.subtract(*named.values()) / power}
        if self.kind is LinearStep:
            return named | {"allow_growing": bool(min(named.values()) < 0), "slope_bounds": "own"}
        return named


def _both(name: str, change: Callable[[Any], Any] = lambda v: v, column: int = 0) -> Callable:
    return lambda up, down: {f"{name}_up": change(up[column]), f"{name}_down": change(down[column])}


def _exponential(up: Values, down: Values) -> dict[str, Any]:
    amplitudes = _both("amplitude", lambda left: 1 - np.e**left)
    return amplitudes(up, down) | _both("steepness", column=1)(up, down)


def _tables(up: Values, down: Values) -> dict[str, Any]:
    return {"table_up": (*up[:2], 1, *up[2:]), "table_down": (*down[:2], 1, *down[2:])[::-1]}


FAMILIES = {
    family.kind.__name__: family
    for family in (  # The simplest first.
        Family(ConstantStep),
        Family(SoftBounds, is_from_zero=True, has_soft_bounds=True),
        Family(LinearStep, _both("slope"), ((0.5,),), ((-1, 1),), is_from_zero=True),
        Family(PowerStep, _both("power"), ((0.8,),), ((0, 8),), has_soft_bounds=True),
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
    """Return both steps' sizes by the class's own equations, with `step_up = step_down = 1`."""
    named = family.quantities(list(shape))
    device = object.__new__(family.kind)  # Its checks would refuse traced settings.
    vars(device).update(named)
    one = jnp.ones_like(w)
    up, down = device.response(
        w, named | {"step_up": one, "step_down": one, "w_min": -one, "w_max": one}
    )
    return jnp.stack([up, -down])


def on_host(function: Callable[..., Array]) -> Callable[..., np.ndarray]:
    """Compile a function of a family for a CPU, in the double precision that differences need."""
    compiled = jax.jit(function, static_argnums=0)

    @functools.wraps(function)
    def call(*arguments: Any) -> np.ndarray:
        with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return np.asarray(compiled(*arguments))

    return call


response = on_host(_response)


@on_host
def walk(family: Family, parameters: Array, ways: Array, kicks: Array | None = None) -> Array:
    """Return the states, from -1 to 1, for `parameters[trials, ramps, :]` and `ways[ramps, :]`.

    `kicks[trials, ramps, pulses, 2]` are cycle noise, as shares of a pulse's step and of that at 0.
    """

    def ramp(own: Array, ways: Array, kicks: Array | None) -> Array:
        shape, middle = own[SHAPE:-1], jnp.exp(own[:LOW])
        scale = middle / _response(family, shape, jnp.zeros(()))

        def pulse(w: Array, drive: tuple[Array, Array | None]) -> tuple[Array, Array]:
            way, kick = drive
            step: Any = jnp.where(way > 0, *scale * _response(family, shape, w))
            if kick is not None:
                step += step * kick[0] + jnp.where(way > 0, *middle) * kick[1]
            w = jnp.clip(w + way * step, jnp.minimum(w, -1), jnp.maximum(w, 1))
            return w, w

        return lax.scan(pulse, own[-1], (ways, kicks))[1]

    return jax.vmap(jax.vmap(ramp), (0, None, 0))(parameters, ways, kicks)


def readings(parameters: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return what states read as, between their ramps' bounds."""
    low, high = parameters[..., LOW, None], parameters[..., HIGH, None]
    return low + (high - low) * (states + 1) / 2

"""A device with no steps and no bounds."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.hardware.devices.device import Device, DeviceArrays

# How the names of the settings that apply to an ideal device start.
_APPLIES = ("step", "reset_", "lifetime", "diffusion", "drift")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Ideal(Device):
    """A device that changes by exactly the amount asked for, as a floating-point number would.

        w = w - rate x d

    It can still decay, diffuse, drift and be reset. `step`, in device units, is only the amount
    in which buffered algorithms and mixed precision write to it. Other settings of `Device` are
    refused.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self).response is not Ideal.response:
            raise TypeError(
                f"{type(self).__name__}.response is defined, but an ideal device gets no pulses;"
                " subclass ja.devices.Device"
            )
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            applies = field.name.startswith(_APPLIES) and not field.name.startswith("step_")
            if not applies and value != field.default:
                raise ValueError(
                    f"{field.name} is {value!r}, but an ideal device has no pulses or bounds;"
                    " use ConstantStep"
                )

    def response(self, w: Array, own: DeviceArrays) -> tuple[Array, Array]:
        return own["step_up"], -own["step_down"]

    def _bounds(self, low: Array, high: Array, deviations: DeviceArrays) -> tuple[Array, Array]:
        return low * jnp.inf, high * jnp.inf

"""A device whose step does not depend on its state."""

import dataclasses

from jax import Array

from jaxanalog._src.hardware.devices.device import Device, DeviceArrays


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ConstantStep(Device):
    """A device that moves by the same step at every pulse, until a hard bound stops it.

        up = step_up        down = -step_down

    Steps are in device units. Source: Gokmen and Vlasov, Front. Neurosci. 10, 333 (2016). `Device`
    lists the fields.
    """

    shortcut = "constant"

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self).response is not ConstantStep.response:
            return  # A subclass's step may depend on the weight.
        for name in ("subtract_symmetry_point", "cycle_noise_kind"):
            if getattr(self, name) != getattr(Device, name):
                raise ValueError(
                    f"{name} is {getattr(self, name)!r}, which needs a step that depends on the"
                    " weight; leave it out, or use another device, such as SoftBounds"
                )

    def response(self, w: Array, own: DeviceArrays) -> tuple[Array, Array]:
        return own["step_up"], -own["step_down"]

"""A device whose step does not depend on its state."""

import dataclasses

from jax import Array

from jaxanalog._src.hardware.devices.device import Device, Own


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ConstantStep(Device):
    """Every pulse moves the weight by the same step, until a hard bound stops it.

        up = step_up        down = -step_down

    Source: Gokmen and Vlasov, Front. Neurosci. 10, 333 (2016). `Device` lists the fields.
    """

    shortcut = "constant"

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self).response is not ConstantStep.response:
            return
        for name in ("subtract_symmetry_point", "cycle_noise_kind"):
            if getattr(self, name) != getattr(Device, name):
                raise ValueError(
                    f"{name} is {getattr(self, name)!r}, which needs a step that depends on the"
                    " weight; leave it out, or use another device, such as SoftBounds"
                )

    def response(self, w: Array, own: Own) -> tuple[Array, Array]:
        return own["step_up"], -own["step_down"]

"""How much work one trip of each of the engine's loops does.

On a CPU a trip costs under a microsecond, and what counts is idle work and the compiler's time. On
an accelerator a loop whose length depends on the data costs a launch and a synchronisation at each
trip, so trips are large. No size changes the physics.
"""

from typing import NamedTuple

import jax


class Trips(NamedTuple):
    """The sizes for one kind of back end.

    Attributes:
        pulses: The pulses that exact replay gives each device; an even number, at most 16.
        parts: Replay gathers a tile's devices in this many parts, if all need it.
        least_devices: The smallest such part.
        slots: The slots of a line's write.
    """

    pulses: int
    parts: int
    least_devices: int
    slots: int

    def devices(self, total: int) -> int:
        """Return the size of a part."""
        return min(max(total // self.parts, self.least_devices), total)


CPU = Trips(pulses=2, parts=64, least_devices=64, slots=1)
ACCELERATOR = Trips(pulses=16, parts=8, least_devices=2**16, slots=8)


def current() -> Trips:
    """Return the sizes for JAX's default back end."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR

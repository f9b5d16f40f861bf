"""The result of a translation."""

import dataclasses
from typing import Any

import jax
import optax

from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.optim.algorithms.by_name import name_of, optimizer, settings_of
from jaxanalog._src.write.optim.algorithms.rule import Rule, check_rate
from jaxanalog._src.write.optim.hardware_aware import Constraints, constrained


@dataclasses.dataclass(frozen=True, repr=False)
class Setup:
    """A config's hardware and algorithm.

    Attributes:
        tile: The periphery, for the layers.
        device_seed: The seed that fixes the chip, if the config has one.
        memory: The memory model of an inference config. A training config has None.
    """

    tile: TileConfig
    _rule: Rule | Constraints
    device_seed: int | None = None
    memory: Memory | None = None

    @property
    def device(self) -> Device | Cell | None:
        """The device or cell that is pulsed. An inference config has None."""
        return self._rule.device if isinstance(self._rule, Rule) else None

    @property
    def algorithm(self) -> str:
        """The name of the function in `ja.optim`."""
        return name_of(self._rule) if isinstance(self._rule, Rule) else "hardware_aware"

    @property
    def settings(self) -> dict[str, Any]:
        """That function's settings, where they differ from its defaults."""
        return settings_of(self._rule)

    def optimizer(
        self, learning_rate: optax.ScalarOrSchedule, *, key: jax.Array | None = None, **options: Any
    ) -> optax.GradientTransformationExtraArgs:
        """Return the optimizer. `options`, such as `digital=` or a setting, go to its function.

        That of an inference config draws nothing, so it needs no `key`. It is around plain SGD; for
        another, use `ja.optim.hardware_aware(inner, **setup.settings)`.
        """
        if isinstance(self._rule, Constraints):
            rate = (
                learning_rate
                if callable(learning_rate)
                else check_rate("learning_rate", learning_rate)
            )
            return constrained(optax.sgd(rate), self._rule.replace(options))
        if self.device_seed is not None:
            options = {"device_key": jax.random.key(self.device_seed)} | options
        return optimizer(self._rule, learning_rate, key=key, **options)

    def __repr__(self) -> str:
        names = ("tile", "algorithm", "device", "settings", "device_seed", "memory")
        return f"Setup({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

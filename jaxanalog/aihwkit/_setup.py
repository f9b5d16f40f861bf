"""The result of a translation."""

import dataclasses
from typing import Any

import jax
import optax

from jaxanalog.cells import Cell
from jaxanalog.devices import Device
from jaxanalog.optim._algorithms import name_of, optimizer, settings_of
from jaxanalog.optim._rule import Rule
from jaxanalog.tile._settings import TileConfig


@dataclasses.dataclass(frozen=True, repr=False)
class Setup:
    """A config's hardware and algorithm.

    Attributes:
        tile: The periphery, for the layers.
        device_seed: The seed that fixes the chip, if the config has one.
        memory: The memory model of an inference config. A training config has None.
    """

    tile: TileConfig
    _rule: Rule
    device_seed: int | None = None
    memory: None = None

    @property
    def device(self) -> Device | Cell:
        """The device or cell that holds the weights."""
        return self._rule.device

    @property
    def algorithm(self) -> str:
        """The name of the function in `ja.optim`."""
        return name_of(self._rule)

    @property
    def settings(self) -> dict[str, Any]:
        """That function's settings, where they differ from its defaults."""
        return settings_of(self._rule)

    def optimizer(
        self, learning_rate: optax.ScalarOrSchedule, *, key: jax.Array, **options: Any
    ) -> optax.GradientTransformationExtraArgs:
        """Return the optimizer. `options`, such as `digital=` or a setting, go to its function."""
        if self.device_seed is not None:
            options = {"device_key": jax.random.key(self.device_seed)} | options
        return optimizer(self._rule, learning_rate, key=key, **options)

    def __repr__(self) -> str:
        names = ("tile", "algorithm", "device", "settings", "device_seed")
        return f"Setup({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

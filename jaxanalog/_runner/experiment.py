"""What a run is made of. The defaults are the demo."""

import dataclasses
from typing import Any

from jaxanalog import TileConfig, _checks, presets
from jaxanalog._config import Config, setting
from jaxanalog.optim._rule import Rule
from jaxanalog.optim._sgd import Sgd

ACTIVATIONS = ("relu", "sigmoid", "tanh")


def _sizes(default: tuple[int, ...]) -> Any:
    return setting(default, _checks.several, each=_checks.integer, at_least_one=False, at_least=1)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Data(Config):
    """Where the images are. Without a folder, they are the digits in the package."""

    folder: str | None = setting(None, _checks.instance, kind=str, example="a path in quotes")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Model(Config):
    """Convolutions, each with 2x2 max pooling, and then dense layers."""

    channels: tuple[int, ...] = _sizes(())
    kernel_size: int = setting(5, _checks.integer, at_least=1)
    hidden: tuple[int, ...] = _sizes((64,))
    activation: str = setting("tanh", _checks.choice, options=ACTIVATIONS)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_idle("kernel_size", "channels", bool(self.channels))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Training(Config):
    """The schedule on which the mean cross-entropy is minimised."""

    epochs: int = setting(20, _checks.integer, at_least=1)
    batch_size: int = setting(16, _checks.integer, at_least=1)
    learning_rate: float = setting(0.1, _checks.number, above=0)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Experiment(Config):
    """One run. Each part is a table of the config file."""

    seed: int = setting(0, _checks.integer, at_least=0, at_most=2**32 - 1)
    data: Data = Data()
    model: Model = Model()
    training: Training = Training()
    tile: TileConfig = presets.training_tile
    algorithm: Rule = Sgd(device=presets.gokmen_vlasov)

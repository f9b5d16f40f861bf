"""What the benchmark's two environments share. It imports nothing from either."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

LEARNING_RATE = 0.05
STEPS_PER_ROUND = 12
LIGHTNING = "aihwkit-lightning"
"""In a preset's place: that package, with the effects that `lightning.toml` gives jaxanalog."""
SECONDS = (1.0, 3600.0, 86400.0, 2_592_000.0, 31_536_000.0)
SWEEP_BATCH = 500


class Workload(NamedTuple):
    """A network of `configs/`, its batch size, a preset of aihwkit, and when a run is late."""

    network: str
    batch: int
    preset: str
    late: int = 2000

    def __str__(self) -> str:
        name = {"mlp": "MLP", "lenet": "LeNet"}[self.network]
        return f"{name}, {self.batch}, {self.preset.removesuffix('Preset')}"


WORKLOADS = (
    Workload("mlp", 64, "GokmenVlasovPreset"),
    Workload("mlp", 64, "TikiTakaEcRamPreset"),
    Workload("mlp", 10, "EcRamPreset"),
    Workload("lenet", 8, "GokmenVlasovPreset", 1000),
    Workload("lenet", 64, "ReRamSBPreset", 300),
    Workload("mlp", 64, "TTv2ReRamSBPreset", 300),
    Workload("lenet", 8, "AGADReRamSBPreset", 300),
    Workload("mlp", 64, "MixedPrecisionReRamSBPreset"),
    Workload("mlp", 64, "StandardHWATrainingPreset"),
    Workload("mlp", 64, LIGHTNING),
)


def time_steps(step: Callable[[Any, Any], Any], batches: Iterable[Any]) -> list[list[float]]:
    """Train on each batch in turn, and return each step's seconds and loss.

    `step` returns the loss, and its update must be complete once the loss has been read.
    """
    results = []
    for images, labels in batches:
        start = time.perf_counter()
        loss = float(step(images, labels))
        results.append([time.perf_counter() - start, loss])
    return results

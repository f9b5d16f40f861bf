"""The training runs that both simulators make. This imports nothing from either."""

import gzip
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

SEEDS = range(4)
POINTS = 8
"""A curve is the mean training loss over each of this many equal parts of a run."""
AIHWKIT_CURVES = Path(__file__).with_name("aihwkit_curves.json")
KERNELS = {
    "mlp": [(784, 256), (256, 128), (128, 10)],
    "lenet": [(5, 5, 1, 16), (5, 5, 16, 32), (512, 128), (128, 10)],
}


class Run(NamedTuple):
    network: str
    preset: str
    batch: int
    rate: float
    steps: int
    is_backward_quiet: bool = False
    """Whether both leave out the backward pass's output noise. aihwkit draws it from a fixed table,
    whose mean is not quite zero, and a convolution's patches add that up."""

    @property
    def name(self) -> str:
        return f"{self.network}/{self.preset}"


RUNS = [
    Run("mlp", "EcRamPreset", 8, 0.2, 2000),
    Run("mlp", "TikiTakaEcRamPreset", 2, 0.05, 6000),
    Run("mlp", "TTv2EcRamPreset", 16, 0.4, 800),
    Run("mlp", "MixedPrecisionReRamSBPreset", 16, 0.2, 1200),
    Run("lenet", "EcRamPreset", 8, 0.05, 800, True),
    Run("lenet", "TikiTakaEcRamPreset", 2, 0.04, 3200, True),
    Run("lenet", "TTv2EcRamPreset", 8, 0.15, 480, True),
    Run("lenet", "MixedPrecisionEcRamPreset", 8, 0.05, 800, True),
]


def kernels(run: Run, seed: int) -> list[np.ndarray]:
    """Return initial kernels in Flax's layout, from aihwkit's distribution. Biases start at 0."""
    rng = np.random.default_rng(seed)
    return [
        np.float32(rng.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[:-1])))
        for shape in KERNELS[run.network]
    ]


def batches(run: Run, seed: int, folder: str) -> tuple[np.ndarray, np.ndarray]:
    """Return Fashion-MNIST images `[steps, batch, 28, 28, 1]` and their labels."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress(Path(folder, name).read_bytes())[header:], np.uint8)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
    labels = read("train-labels-idx1-ubyte.gz", 8)
    order = np.random.default_rng(seed).integers(len(labels), size=(run.steps, run.batch))
    return np.float32(images[order] / 255), np.int32(labels[order])


def curve(losses: list[float]) -> list[float]:
    """Return the curve of a run's losses."""
    return np.reshape(losses, (POINTS, -1)).mean(1).round(4).tolist()

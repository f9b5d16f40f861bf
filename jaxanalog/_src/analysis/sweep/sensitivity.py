"""Which layers lose the most by being analog."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array
from tqdm import tqdm

from jaxanalog._src.analysis.sweep.sweep_table import SweepTable
from jaxanalog._src.analysis.sweep.sweeping import sweep
from jaxanalog._src.base import checks
from jaxanalog._src.frontends.adapters import adapter_of
from jaxanalog._src.hardware.memories.memory import Memory


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(SweepTable):
    """A row for each "layer", the worst first, with how much of the metric it loses.

    Attributes:
        baseline: The metric with every layer digital.
    """

    baseline: float

    def rules(self, worst: int) -> list[tuple[str, None]]:
        """Return rules that keep so many of the worst layers digital. Put them before your own."""
        count = checks.integer("worst", worst, at_least=0, at_most=len(self))
        return [(layer, None) for layer in self.labels["layer"][:count]]


def sensitivity(
    metric: Callable[..., Any],
    model: Any,
    memory: Memory | None = None,
    *,
    key: Array,
    higher_is_better: bool = True,
    chips: int = 4,
    seconds: float | None = None,
    data: Sequence[Any] = (),
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
) -> Sensitivity:
    """Rank a model's analog layers by what a metric loses when each alone is analog.

    The arguments are those of `ja.sweep`, with one time and one metric. Convert and calibrate the
    model first. Each layer compiles a program of its own. Stacked layers count as one, and a layer
    that makes the metric NaN counts as the worst.
    """
    sign = 1 if checks.flag("higher_is_better", higher_is_better) else -1
    seconds = checks.optional(checks.number)("seconds", seconds, at_least=0)
    adapter = adapter_of(model)
    crossbars = adapter.crossbars(model)
    layers = [path for path, crossbar in crossbars.items() if not crossbar.placement.tile.bypass]
    if not layers:
        raise ValueError("model has tile.bypass in every layer, so none is analog; switch it off")

    def measured(analog: str | None) -> np.ndarray:
        others = {
            path: crossbar.with_tile(crossbar.placement.tile.replace(bypass=True))
            for path, crossbar in crossbars.items()
            if path != analog
        }
        options = {"chips": chips, "seconds": seconds, "data": data, "batch_size": batch_size}
        options["devices"] = devices
        alone = adapter.with_crossbars(model, others)
        table = sweep(metric, alone, memory, key=key, chunk=1, progress=False, **options)  # type: ignore[arg-type]
        if len(table) > 1:
            raise ValueError(f"metric returns {len(table)} numbers; return the one to rank by")
        return table.samples[0]

    baseline, pause = measured(None), 0.1 if sys.stderr.isatty() else 2
    each = tqdm(layers, unit="layer", disable=not progress, mininterval=pause)
    lost = np.stack([sign * (baseline - measured(layer)) for layer in each])
    order = np.argsort(-np.nan_to_num(lost.mean(1), nan=np.inf), kind="stable")
    labels = {"layer": [layers[i] for i in order]}
    return Sensitivity(labels, lost[order], 0.95, float(baseline.mean()))

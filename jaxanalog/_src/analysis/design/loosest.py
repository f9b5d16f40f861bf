"""The loosest hardware that keeps a metric."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy import special

from jaxanalog._src.analysis.design import design_fields
from jaxanalog._src.analysis.design.hardware_gradients import check_chips, one_time
from jaxanalog._src.analysis.design.trials import Trials
from jaxanalog._src.analysis.sweep.chip_samples import configured
from jaxanalog._src.analysis.sweep.grid import Grid, split, times_of
from jaxanalog._src.analysis.sweep.sweep_table import SweepTable
from jaxanalog._src.analysis.sweep.sweeping import sweep
from jaxanalog._src.base import checks
from jaxanalog._src.base.text_table import as_text
from jaxanalog._src.frontends.adapters import adapter_of
from jaxanalog._src.hardware.memories.memory import Memory, check_memory

_PRECISION = 0.01
"""That of the search along one direction, in e-folds."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Specification:
    """The result of `loosest`.

    Attributes:
        values: Each field's, the same in all layers.
        check: A plain `ja.sweep` at those values, on chips that the search did not see.
        target: What the metric has to reach.
        is_confirmed: Whether the check's whole interval for the mean does.
    """

    values: dict[str, float]
    check: SweepTable
    target: float
    is_confirmed: bool

    def __repr__(self) -> str:
        cells = [["field", "value"], *([k, f"{v:.3g}"] for k, v in self.values.items())]
        mean, low, high, chips = (self.check[k][0] for k in ("mean", "low", "high", "chips"))
        verdict = "Confirmed" if self.is_confirmed else "Not confirmed"
        return (
            f"{as_text(cells, left=(0,))}\n\n{verdict} on {chips} other chips: {mean:.4g}"
            f" ({low:.4g} to {high:.4g}), against {self.target:g}."
        )


def loosest(
    metric: Callable[..., Any],
    model: Any,
    memory: Memory | None = None,
    *,
    loss: Callable[..., Any],
    target: float,
    within: Mapping[str, tuple[float, float]],
    key: Array,
    higher_is_better: bool = True,
    chips: int = 16,
    check_with: int = 64,
    rounds: int = 4,
    seconds: float | None = None,
    data: Sequence[Any] = (),
    batch_size: int | None = None,
    chunk: int = 4,
    devices: Sequence[Any] | None = None,
    confidence: float = 0.95,
) -> Specification:
    """Find the loosest values of some fields at which a metric's mean over chips reaches a target.

    Loosest means the largest product of the factors by which the fields have left their tightest
    values. There, each field that is not at an end adds as much to the loss for each e-fold. Each
    round moves towards that by `gradients`, and then loosens or tightens all fields together until
    the metric is just kept, with a margin for the scatter of both sets of chips. The search is
    local, and supposes that looser is worse. `ja.sweep` has the other arguments.

    Args:
        metric: As in a sweep. It returns one number, such as the accuracy.
        loss: Its smooth stand-in, which is lower when the metric is better.
        target: The worst mean that is allowed.
        within: Each field's tightest and loosest value, both above 0. "seconds" can be one.
        chips: Those of the search.
        check_with: The further chips of the confirmation.
        rounds: The steps along the gradients.
    """
    key, target = checks.key("key", key), checks.number("target", target)
    sign = 1 if checks.flag("higher_is_better", higher_is_better) else -1
    chips, check_with = check_chips("chips", chips), check_chips("check_with", check_with)
    rounds = checks.integer("rounds", rounds, at_least=0)
    confidence = checks.number("confidence", confidence, above=0, below=1)
    ends, memory = _ends(within), memory and check_memory("memory", memory)
    if design_fields.SECONDS in ends and seconds is not None:
        raise ValueError("seconds is given, and is also in within; keep one")
    times = ends.get(design_fields.SECONDS, [one_time(seconds, memory)])
    start, chosen = _switched_on(model, memory, ends, times[0] is not None, key)
    if times[0] is not None:
        times_of(times, [chosen])
    places = list(
        design_fields.found(list(ends), adapter_of(start).crossbars(start), chosen, times[0])
    )
    search_key, check_key = jax.random.split(key)
    options: dict[str, Any] = {"data": data, "batch_size": batch_size, "chunk": chunk}
    options["devices"] = devices
    trials = Trials(start, chosen, places, search_key, chips, times[0], **options)
    measured = trials.compiled("metric", metric, False)
    differentiated = trials.compiled("loss", loss, True)

    tight, loose = np.array(list(ends.values())).T
    way, reach = np.sign(loose - tight), np.abs(np.log(loose / tight))
    is_of = np.array([[field == name for name in ends] for field, _ in places], float)
    scatter = np.sqrt(1 / chips + 1 / check_with) + np.sqrt(1 / check_with)
    margin = special.stdtrit(chips - 1, (1 + confidence) / 2) * scatter

    def values_at(folds: np.ndarray) -> np.ndarray:
        return np.where(folds >= reach, loose, tight * np.exp(way * folds))

    def assured(folds: np.ndarray) -> float:
        samples = measured(is_of @ values_at(folds))[:, 0]
        return samples.mean() - sign * margin * samples.std(ddof=1)

    def effects(folds: np.ndarray) -> np.ndarray:
        values = values_at(folds)
        slopes = differentiated(is_of @ values)[:, 1:].mean(0) @ is_of
        if not np.isfinite(slopes).all() or not slopes.any():
            raise ValueError(
                f"loss has the derivatives {slopes.tolist()}; give a smooth one, such as the"
                " cross-entropy"
            )
        return slopes * values * way

    if not sign * ((best := assured(0 * reach)) - target) >= 0:
        raise ValueError(
            f"target is {target:g}, but the tightest values assure only {best:.4g}; ask for less,"
            " tighten within, or use more chips"
        )
    folds = _searched(lambda folds: sign * (assured(folds) - target) >= 0, effects, reach, rounds)
    values = dict(zip(ends, values_at(folds).tolist(), strict=True))
    over = {name: [value] for name, value in values.items() if name != design_fields.SECONDS}
    options |= {"seconds": values.get(design_fields.SECONDS, seconds), "confidence": confidence}
    check = sweep(
        metric, model, memory, key=check_key, chips=check_with, over=over, progress=False, **options
    )
    is_confirmed = sign * (check["low" if sign > 0 else "high"][0] - target) >= 0
    return Specification(values, check, target, bool(is_confirmed))


def _ends(within: Any) -> dict[str, tuple[float, ...]]:
    example = "a dict of (tightest, loosest), such as {'forward.out_noise': (0.01, 1)}"
    if not checks.instance("within", within, kind=Mapping, example=example):
        raise ValueError(f"within is empty; use {example}")
    ends = {
        name: checks.several(f"within[{name!r}]", pair, each=checks.number, above=0)
        for name, pair in within.items()
    }
    for name, pair in ends.items():
        if len(pair) != 2 or pair[0] == pair[1]:
            raise ValueError(f"within[{name!r}] is {pair}; give its tightest and its loosest value")
    return ends


def _switched_on(
    model: Any, memory: Memory | None, ends: Mapping[str, tuple], drifts: bool, key: Array
) -> tuple[Any, Memory | None]:
    """Return the model and the memory with each field's effect on. Both ends are checked."""
    over = {name: pair for name, pair in ends.items() if name != design_fields.SECONDS}
    tiles = {crossbar.placement.tile for crossbar in adapter_of(model).crossbars(model).values()}
    for name in over:
        design_fields.check_continuous(name, next(iter(tiles)))
        Grid({name: over[name]}, tiles, memory, drifts)
    grid = Grid({name: pair[:1] for name, pair in over.items()}, tiles, memory, drifts)
    return configured(model, split(grid.points[0])[0], key), grid.memory_at(grid.points[0])


def _searched(
    is_kept: Callable[[np.ndarray], bool],
    effects: Callable[[np.ndarray], np.ndarray],
    reach: np.ndarray,
    rounds: int,
) -> np.ndarray:
    """Return each field's e-folds, between 0 and `reach`, with the largest sum that is kept."""
    if is_kept(reach):
        return reach

    def on_the_edge(start: np.ndarray) -> np.ndarray:
        low, high = -start.max(), (reach - start).max()
        while high - low > _PRECISION:
            middle = (low + high) / 2
            is_inside = is_kept(np.clip(start + middle, 0, reach))
            low, high = (middle, high) if is_inside else (low, middle)
        return np.clip(start + low, 0, reach)

    found = [on_the_edge(reach / 2)]
    for _ in range(rounds if len(reach) > 1 else 0):
        sizes = effects(found[-1])
        logs = np.log(np.maximum(sizes, np.abs(sizes).max() * 1e-3))
        # Most losses grow as the square of a field, and this step would then even them out.
        found.append(on_the_edge(found[-1] - logs / 2))
    return max(found, key=np.sum)

"""Evaluating the points of a sweep, a chunk at a time."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxanalog._src.analysis.costs.cost_estimate import Cost
from jaxanalog._src.analysis.costs.cost_table import Table, check_table
from jaxanalog._src.analysis.costs.counted import counted
from jaxanalog._src.analysis.sweep import chip_samples as one_chip
from jaxanalog._src.analysis.sweep import idle_fields, spreading
from jaxanalog._src.analysis.sweep.grid import MEMORY, Grid, Point, split, times_of
from jaxanalog._src.analysis.sweep.sweep_table import SweepTable
from jaxanalog._src.base import checks
from jaxanalog._src.frontends.adapters import adapter_of
from jaxanalog._src.hardware.memories.memory import Memory, check_memory
from jaxanalog._src.model import adc_ranges, reconfiguration
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.read.converters.io_config import Converter, adc, dac
from jaxanalog._src.read.crossbar.tile_config import TileConfig

_COST = "\0"
"""What starts the name of a cost among the metrics."""

_MOST_RESULTS = 10_000_000


def sweep(
    metric: Callable[..., Any],
    model: Any,
    memory: Memory | None = None,
    *,
    key: Array,
    chips: int = 10,
    seconds: Sequence[float] | float | None = None,
    over: Mapping[str, Sequence[Any]] | None = None,
    data: Sequence[Any] = (),
    batch_size: int | None = None,
    calibrate: Callable[[Any], Any] | None = None,
    costs: Table | None = None,
    chunk: int = 4,
    devices: Sequence[Any] | None = None,
    confidence: float = 0.95,
    progress: bool = True,
) -> SweepTable:
    """Evaluate a metric on several chips, at several times, for each combination of settings.

    Chip number `c` has the same keys at every point, so that points differ by their settings alone:

        read_key, program_key, drift_key = jax.random.split(jax.random.fold_in(key, c), 3)
        chip = ja.inference.redraw(ja.inference.configure(model, point, key=key), key=read_key)
        chip = drift(program(chip, memory, key=program_key), seconds=t, key=drift_key)

    The model's overrides stay, but for those of the swept fields. Read noise is paired too: where a
    layer's inputs come from the chip, it has the same draws at every point, which are other bits
    than this loop's. A field on which the metric does not depend is refused.

    Chips, times and continuous fields share one compiled program. Each combination of the other
    fields, or of a continuous one that has None among its values, compiles its own.

    Args:
        metric: Returns a number, or a dict of them. It is compiled. For an NNX module it is called
            as `metric(chip, *data)`, and otherwise as `metric(chip, read_key, *data)`.
        model: An NNX module in evaluation mode, Linen's variables, or a `TileState`.
        memory: What each chip is programmed into. With None the chips differ in their periphery
            and their read noise alone.
        key: The source of everything that is drawn.
        chips: Their number.
        seconds: The times since programming. With None the chips are read as programmed.
        over: Values by dotted path: of the tiles, as "forward.adc_bits", or of the memory, as
            "memory.drift_scale".
        data: Arrays for the metric.
        batch_size: Split `data` along its first axis, and average the metric over the examples.
        calibrate: `f(model)` returns a point's model with its ranges set, before it makes chips.
            A model with calibrated ADC ranges needs it for a field that changes what they see.
        costs: A cost table. It adds the columns "energy", "latency" and "area", estimated from the
            counts of the metric's own work. The first two are for one row of `data`, along its
            first axis, or for one call if there is no data. A perfect converter beside ones
            that round has an infinite energy and area.
        chunk: The most evaluations at once on one JAX device, which bounds the memory.
        devices: The JAX devices that share out the evaluations, each with a copy of the model and
            the data. By default this process's, unless the model is sharded. With those of several
            hosts, every process must make the same call.
        confidence: That of the table's intervals.
        progress: Whether to show a progress bar.
    """
    adapter, key = adapter_of(model), checks.key("key", key)
    data = one_chip.checked("metric", metric, model, data, batch_size)
    measure = one_chip.measure_of("metric", metric)
    if costs is not None:
        measure = _priced(measure, check_table("costs", costs))
    chips, chunk = (
        checks.integer(k, v, at_least=1) for k, v in [("chips", chips), ("chunk", chunk)]
    )
    confidence = checks.number("confidence", confidence, above=0, below=1)
    crossbars = adapter.crossbars(model)
    if calibrate is not None:
        checks.function("calibrate", calibrate, arguments=("model",))
        fresh = {path: adc_ranges.uncalibrated(crossbar) for path, crossbar in crossbars.items()}
        model = adapter.with_crossbars(model, crossbars := fresh)
    tiles = {crossbar.placement.tile for crossbar in crossbars.values()}
    has_ranges = calibrate is not None or any(map(adc_ranges.is_calibrated, crossbars.values()))
    grid = Grid(
        {} if over is None else over,
        tiles,
        memory and check_memory("memory", memory),
        seconds is not None,
        unbatched=adc_ranges.FIELDS if has_ranges else (),
    )
    devices = spreading.chosen(devices, (model, data))
    times = [0.0] if seconds is None else times_of(seconds, list(map(grid.memory_at, grid.points)))

    programs, shape = grid.programs(), (len(grid.points), len(times), chips)
    if chips > (most := _MOST_RESULTS // (shape[0] * shape[1])):
        raise ValueError(
            f"chips is {chips}, and a sweep holds {_MOST_RESULTS:,} results at most; use up to"
            f" {most} with these {shape[0]} points and {shape[1]} times"
        )
    for changes in filter(None, (split(point)[0] for point, _ in programs)):
        reconfiguration.configure(crossbars, changes, key)  # So a bad point is refused at once.

    def arguments(jobs: np.ndarray, size: int) -> tuple[tuple, tuple]:
        """Return the places in the results, and the arguments, of a whole chunk."""
        where = tuple(np.resize(jobs, (size, 3)).T)
        values = {n: np.array([grid.points[i][n] for i in where[0]], "f") for n in grid.batched}
        return where, (where[2], np.array(times, "f")[where[1]], values)

    @functools.lru_cache(maxsize=1 + len(grid.axes))
    def prepared(number: int) -> tuple[Any, np.ndarray, spreading.Spread]:
        point, numbers = programs[number]
        start = one_chip.configured(model, split(point)[0], key)
        start = start if calibrate is None else calibrate(start)
        each = _evaluation(measure, grid.memory_at(point), seconds is not None, batch_size)
        jobs = np.array(list(itertools.product(numbers, range(len(times)), range(chips))))
        return start, jobs, spreading.over(devices, len(jobs), chunk, each, (start, key, data))

    def program_at(number: int) -> idle_fields.Program:
        start, jobs, spread = prepared(number)
        return idle_fields.Program(
            start, spread.trace(*arguments(jobs[: spread.size], spread.size)[1])
        )

    idle_fields.refuse_idle(grid, program_at)
    results: dict[str, np.ndarray] = {}
    pause = 0.1 if sys.stderr.isatty() else 2
    with tqdm(total=math.prod(shape), unit="chip", disable=not progress, mininterval=pause) as bar:
        for _, jobs, (size, evaluate, _) in map(prepared, range(len(programs))):
            for first in range(0, len(jobs), size):
                where, chunk_of_jobs = arguments(jobs[first : first + size], size)
                for name, result in evaluate(*chunk_of_jobs).items():
                    results.setdefault(name, np.zeros(shape))[where] = result
                bar.update(min(size, len(jobs) - first))

    prices = {k[1:]: results.pop(k).mean(2) for k in list(results) if k.startswith(_COST)}
    for name in ("energy", "area") if costs else ():
        prices[name][_lacks_a_resolution(grid, tiles, costs)] = np.inf  # type: ignore[arg-type]
    rows = list(itertools.product(grid.points, times, results))
    labels = {name: [point[name] for point, _, _ in rows] for name in grid.axes}
    labels |= {} if seconds is None else {"seconds": [time for _, time, _ in rows]}
    labels |= {} if list(results) == [""] else {"metric": [name for _, _, name in rows]}
    samples = np.stack(list(results.values()), 2).reshape(-1, chips)
    estimates = {k: np.repeat(prices[k], len(results)).tolist() for k in Cost._fields if prices}
    return SweepTable(labels, samples, confidence, costs=estimates)


def _evaluation(
    measure: one_chip.Measure, memory: Memory | None, drifts: bool, batch_size: int | None
) -> Callable[..., dict[str, Array]]:
    """Return the function that evaluates one chip, at one time, with one set of values."""

    def one(model: Any, key: Array, data: tuple, number: Array, time: Array, values: Point) -> Any:
        of_tiles, of_memory = split(values)

        def changed(crossbars: Crossbars) -> Crossbars:
            crossbars |= reconfiguration.override(crossbars, of_tiles)
            more = {MEMORY + name: value for name, value in of_memory.items()}
            return {path: crossbar.with_overrides(more) for path, crossbar in crossbars.items()}

        seconds = (lambda path: time) if drifts else None
        chip, read_key = one_chip.made(model, memory, key, number, changed, seconds)
        return one_chip.averaged(measure, batch_size, chip, read_key, data)

    return one


def _priced(measure: one_chip.Measure, table: Table) -> one_chip.Measure:
    """Return a measure that also gives the costs of its own work, for each example."""

    def with_costs(chip: Any, key: Array, data: tuple) -> dict[Any, Array]:
        results, counts = counted(measure)(chip, key, data)
        lengths = {len(a) for a in jax.tree.leaves(data) if a.ndim} or {1}
        if len(lengths) > 1:
            raise ValueError(
                f"costs are for one row of data, whose arrays have {sorted(lengths)} rows; give"
                " arrays of one length, and let the metric close over the others"
            )
        total = table.estimate(counts / lengths.pop())._total
        return results | {_COST + k: jnp.asarray(v, float) for k, v in total._asdict().items()}

    return with_costs


def _lacks_a_resolution(grid: Grid, tiles: set[TileConfig], table: Table) -> np.ndarray:
    """Return the points at which a converter that is priced by its bits elsewhere is perfect."""

    def converters(point: Point) -> list[Converter]:
        changed = (tile.replace(split(point)[0]) for tile in tiles)
        found = [f(io) for one in changed for io in (one.forward, one.backward) for f in (dac, adc)]
        return [one for one in found if getattr(table, f"{one.name}_bits")]

    found = list(map(converters, grid.points))
    rounds = np.array([[bool(one.steps) for one in own] for own in found], bool)
    is_perfect = np.array([[not (one.steps or one.function) for one in own] for own in found], bool)
    return (is_perfect & rounds.any(0)).any(1)

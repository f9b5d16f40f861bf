"""The points of a sweep, and which of their fields can share one compiled program."""

import itertools
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.base.overrides import is_continuous
from jaxanalog._src.hardware.memories.memory import Memory, check_seconds
from jaxanalog._src.read.crossbar.tile_config import TileConfig, is_perturbed

MEMORY = "memory."
_FOR_EVALUATION = ("input_range.initial", "input_range")
_FOR_DRIFT = ("compensation", "drift", "exponent", "onset", "read_", "shift", "spread")
Point = dict[str, Any]


def values_of(name: str, values: Any) -> list[Any]:
    """Return the values that are to be swept, as Python's own."""
    if isinstance(values, np.ndarray | jax.Array) and values.ndim:
        values = values.tolist()
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping) or np.isscalar(values):
        raise TypeError(f"{name} is {checks.describe(values)}; use a list of values")
    found = [v.item() if getattr(v, "shape", None) == () else v for v in values]
    if not found:
        raise ValueError(f"{name} is empty; give at least one value")
    return found


def times_of(seconds: Any, memories: list[Memory | None]) -> list[float]:
    """Return times that all memories cover."""
    times = values_of("seconds", [seconds] if np.ndim(seconds) == 0 else seconds)
    for memory, time in itertools.product(set(memories), times):
        if memory is None:
            raise ValueError("seconds is given, but memory is None; pass a memory model to drift")
        check_seconds(memory, time)
    return list(map(float, times))


def check_drifts(name: str, drifts: bool) -> None:
    """Refuse a field of the drift, if there is none."""
    if not drifts and name.startswith(tuple(MEMORY + field for field in _FOR_DRIFT)):
        raise ValueError(f"{name} acts only as chips drift; pass seconds= too")


def split(point: Point) -> tuple[Point, Point]:
    """Return a point's changes to the tiles, and to the memory."""
    tile = {k.removeprefix("tile."): v for k, v in point.items() if not k.startswith(MEMORY)}
    return tile, {k.removeprefix(MEMORY): v for k, v in point.items() if k.startswith(MEMORY)}


class Grid:
    """Every combination of some fields' values, each of which has been checked.

    The tile's fields in `unbatched` get a program for each value, though they are continuous.
    """

    def __init__(
        self,
        over: Any,
        tiles: set[TileConfig],
        memory: Memory | None,
        drifts: bool,
        unbatched: Collection[str] = (),
    ) -> None:
        example = "a dict of lists by dotted path, such as {'forward.out_noise': [0, 0.1]}"
        checks.instance("over", over, kind=Mapping, example=example)
        for name in over:
            checks.instance("a name in over", name, kind=str, example="a dotted path")
        self.axes = {name: values_of(name, values) for name, values in over.items()}
        self._tiles, self._memory = tiles, memory
        combinations = itertools.product(*self.axes.values())
        self.points = [dict(zip(self.axes, values, strict=True)) for values in combinations]
        batched = filter(self._is_batched, self.axes)
        self.batched = [name for name in batched if name.removeprefix("tile.") not in unbatched]
        for point in self.points:
            self.memory_at(point)
            for tile in tiles:
                _refuse_training(tile.replace(split(point)[0]), split(point)[0], memory is not None)
        for name in self.axes:
            check_drifts(name, drifts)

    def memory_at(self, point: Point) -> Memory | None:
        """Return the memory at a point."""
        try:
            return self._memory and self._memory.replace(split(point)[1])
        except (TypeError, ValueError) as error:
            raise type(error)(f"{MEMORY}{error}") from None

    def _is_batched(self, name: str) -> bool:
        values, is_memory = self.axes[name], name.startswith(MEMORY)
        if name == "seconds":
            raise ValueError("over has 'seconds'; pass seconds= to sweep itself")
        if is_memory and self._memory is None:
            raise ValueError(f"{name} is swept, but memory is None; pass a memory model")
        configs: Any = [self._memory] if is_memory else self._tiles
        try:
            path = name.removeprefix(MEMORY if is_memory else "tile.")
            can_be_traced = all(is_continuous(config, path) for config in configs)
        except ValueError as error:
            raise ValueError(f"{MEMORY if is_memory else ''}{error}") from None
        are_numbers = all(isinstance(v, numbers.Real) and np.isfinite(float(v)) for v in values)
        return can_be_traced and are_numbers and any(values)

    def programs(self) -> list[tuple[Point, list[int]]]:
        """Return each config to compile, with the numbers of the points that it serves.

        A batched field has one of its values that switch its effect on.
        """
        groups: dict[tuple, list[int]] = {}
        places = itertools.product(*(range(len(values)) for values in self.axes.values()))
        for number, place in enumerate(places):
            fixed = tuple(
                i for name, i in zip(self.axes, place, strict=True) if name not in self.batched
            )
            groups.setdefault(fixed, []).append(number)
        on = {name: next(filter(None, self.axes[name])) for name in self.batched}
        return [(self.points[group[0]] | on, group) for group in groups.values()]


def _refuse_training(tile: TileConfig, changes: Point, is_programmed: bool) -> None:
    is_noisy = is_perturbed(tile, training=False) and not is_programmed
    for name in changes:
        is_idle = name.startswith("input_range") and name not in _FOR_EVALUATION
        if is_idle or name == "out_scale" or (name.startswith("weight_noise.") and not is_noisy):
            raise ValueError(
                f"{name} acts only in training, and a sweep evaluates; train for each value"
            )

"""What all memories share: a range of conductances, a mapping, stuck devices and a compensation."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import root
from jaxanalog._src.base.frozen_config import Config, continuous, setting
from jaxanalog._src.base.overrides import is_on
from jaxanalog._src.hardware.memories.conductance_mappings import Mapping, Pairs

COMPENSATIONS = ("global", "exact_reference", "per_column")
_STUCK = ("stuck_low", "stuck_high", "stuck_random")


class Written(NamedTuple):
    """Devices as programming left them.

    Attributes:
        conductance: What they held then.
        target: What they were meant to hold.
        key: The same at every time, for what each device keeps, such as its drift exponent.
    """

    conductance: Array
    target: Array
    key: Array


def _compensation(name: str, value: Any) -> Any:
    if value is None or callable(value):
        return value and checks.function(name, value, arguments=("before", "now"))
    return checks.choice(name, value, options=COMPENSATIONS)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Memory(Config, abc.ABC):
    """The base of the memory models.

    On a tile with weight scaling, a device weight of 1 goes to the top of the range, or its largest
    one if that is larger. On other tiles the largest weight does.

    Attributes:
        g_min: The lowest conductance that is programmed.
        g_max: The highest.
        mapping: How a weight lies on its devices.
        fill_range: Always bring a tile's largest weight to the top, as aihwkit does.
        compensation: A digital gain that makes up for drift. It is the ratio of the mean magnitudes
            of the weights after programming and now, over each tile ("global") or each of its
            columns ("per_column"). "exact_reference" compares with the intended weights. Or a
            function of one tile's two readings `[inputs, outputs]`, `f(before, now)`, that returns
            one gain or one for each output. None for none.
        compensation_reads: With "averaged", the readings have no noise and no rounding, as the
            mean of many dithered reads. "single" reads each weight once through the periphery, as
            aihwkit does. Output noise then makes the gain too low, and a coarse ADC too high.
        stuck_low: The share of devices that are stuck at `g_min`.
        stuck_high: The share that are stuck at `g_max`.
        stuck_random: The share that are stuck anywhere between.
    """

    g_min: float = continuous(0.0, at_least=0)
    g_max: float = continuous(25.0, above=0)
    mapping: Mapping = setting(
        Pairs(), checks.instance, kind=Mapping, example="ja.memories.Pairs()"
    )
    fill_range: bool = setting(False, checks.flag)
    compensation: str | Callable[..., Any] | None = setting("global", _compensation)
    compensation_reads: Literal["averaged", "single"] = setting(
        "averaged", checks.choice, options=("averaged", "single")
    )
    stuck_low: float | None = continuous(None, at_least=0, at_most=1)
    stuck_high: float | None = continuous(None, at_least=0, at_most=1)
    stuck_random: float | None = continuous(None, at_least=0, at_most=1)

    _drifts_from_programming: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.g_min >= self.g_max:
            raise ValueError(f"g_min is {self.g_min}; use a value below g_max, {self.g_max}")
        self.mapping._check_range(self.g_min, self.g_max)
        if (total := sum(getattr(self, name) or 0 for name in _STUCK)) > 1:
            raise ValueError(f"{', '.join(_STUCK)} add up to {total}; keep their sum within 1")

    @abc.abstractmethod
    def _program(self, key: Array, target: Array) -> Array:
        """Return the conductances that programming reaches."""

    @abc.abstractmethod
    def _drift(self, key: Array, written: Written, seconds: Array) -> Array:
        """Return what they are read as, so many seconds later."""

    @property
    def _times(self) -> tuple[float, float]:
        """The first and the last time that the model covers."""
        return 0, float("inf")

    def _with_stuck(self, seed: Array, g: Array) -> Array:
        """Return `g` with the stuck devices, which `seed` picks, at their values."""
        if not any(is_on(getattr(self, name)) for name in _STUCK):
            return g
        chance, place = prng.uniform_pair(seed, prng.counters(g.shape), 0)
        start: Any = 0.0
        levels: tuple[Any, ...] = (0, 1, place)
        for name, level in zip(_STUCK, levels, strict=True):
            end = start + (0 if getattr(self, name) is None else getattr(self, name))
            value = self.g_min + (self.g_max - self.g_min) * level
            g, start = jnp.where((start <= chance) & (chance < end), value, g), end
        return g


def check_memory(name: str, value: Any) -> Memory:
    """Return `value` if it is a memory model."""
    example = "a memory model, such as ja.presets.pcm_memory"
    return checks.instance(name, value, kind=Memory, example=example)


def check_seconds(memory: Memory, seconds: Any, name: str = "seconds") -> Array:
    """Return a time that the memory's model covers. A bad traced one becomes NaN."""
    first, last = memory._times
    if checks.is_traced(seconds):
        if jnp.ndim(seconds):
            raise ValueError(f"{name} is {checks.describe(seconds)}; use one number, or jax.vmap")
        return jnp.where((first <= seconds) & (seconds <= last), jnp.float32(seconds), jnp.nan)
    seconds = checks.number(name, seconds, at_least=0, at_most=1e30)
    if not first <= seconds <= last:
        raise ValueError(
            f"{name} is {seconds:g}, but {type(memory).__name__} was measured from {first:g} to"
            f" {last:g} s; use a time between those, or a memory with a fitted law"
        )
    return jnp.float32(seconds)


def normal(key: Array, like: Array, label: int = 0) -> Array:
    """Return standard normals, for a key from `_random.as_key`."""
    return prng.normal(jax.random.key_data(key), prng.counters(like.shape), label)


def polynomial(coefficients: Sequence[Any], x: Array) -> Array:
    """Return the polynomial with these coefficients, the constant first."""
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def coefficients(default: tuple[float, ...] | None) -> Any:
    """Declare the coefficients of a polynomial."""
    return setting(default, checks.several, each=checks.number)


def flicker(seconds: Array, read_time: Any) -> Array:
    """Return the growth of 1/f noise between the length of one read and this time."""
    logarithm = jnp.log(seconds + read_time) - jnp.log(2 * read_time)
    return root(jnp.maximum(logarithm, 0))

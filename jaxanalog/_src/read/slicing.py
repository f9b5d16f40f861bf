"""Spreading each weight over several devices.

A sliced layer is a wider one: each tile becomes one tile for each slice, all of the first slice's
before the second's. A digital sum then makes its outputs of theirs.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, required, setting
from jaxanalog._src.base.layout import Axes, Layout, Split
from jaxanalog._src.base.overrides import overridden
from jaxanalog._src.base.quantization import straight_through
from jaxanalog._src.hardware.memories.conductance_mappings import FromZero, Pairs, SingleDevice
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.read.weight_scales import peaks

_MOST_BITS = 22
_FACTORS = {
    "noise_scales": ("programming_noise_scale", "noise_scale"),
    "drift_scales": ("drift_scale",),
}
"""The fields of a memory that each list multiplies."""


def _each(**limits: float) -> tuple[float, ...] | None:
    """Declare an optional factor for each slice."""
    return setting(None, checks.several, each=checks.number, **limits)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Slicing(Config):
    """Each weight is rounded to a whole number `q`, whose digits lie on tiles of their own.

        q = round(w / step),  where  step = full_scale / (2**(bits - 1) - 1)
        |q| = sum(significance digit),  or with an offset column  q + 2**(bits - 1)

    Each slice takes as much as it can, the first one first. Its highest digit is a device weight of
    1, so it spans the memory's range. It has its own converters, noise, programming, drift and
    drift compensation, and the slices' outputs are added digitally. The digits and the offset are
    those of CrossSim 3.2. Lists have an entry for each slice, the most significant first.

    Attributes:
        bits: The precision, with the sign.
        levels: The number of each slice's conductance levels.
        significances: What one level of each slice counts for in `q`. By default it is the product
            of the later slices' `levels`.
        offset_column: Give a digit one device, and each tile a first column that holds the offset
            and is subtracted after the ADC. Otherwise digits carry the sign, and lie as the
            memory's `mapping` says: by default on differential pairs.
        full_scale: The largest device weight; those beyond it clip. By default each tile's largest,
            and under weight scaling at least 1.
        adc_scales: Factors on `forward.adc_bound`. With `adc_range`, `calibrate` finds them.
        noise_scales: Factors on the memory's programming noise.
        drift_scales: Factors on the memory's `drift_scale`.

    >>> Slicing(bits=8, levels=(8, 16)).worths
    (16, 1)
    """

    bits: int = required(checks.integer, at_least=2, at_most=_MOST_BITS)
    levels: tuple[int, ...] = required(
        checks.several, each=checks.integer, at_least=2, at_most=2**_MOST_BITS
    )
    significances: tuple[int, ...] | None = setting(
        None, checks.several, each=checks.integer, at_least=1
    )
    offset_column: bool = setting(False, checks.flag)
    full_scale: float | None = setting(None, checks.number, above=0)
    adc_scales: tuple[float, ...] | None = _each(above=0)
    noise_scales: tuple[float, ...] | None = _each(at_least=0)
    drift_scales: tuple[float, ...] | None = _each(at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("significances", "adc_scales", *_FACTORS):
            if (values := getattr(self, name)) and len(values) != len(self.levels):
                raise ValueError(
                    f"{name} is {values}; give one for each of the {len(self.levels)} levels"
                )
        reach = 0
        for levels, significance in zip(self.levels[::-1], self.worths[::-1], strict=True):
            if significance > reach + 1:
                raise ValueError(
                    f"significances is {self.significances}, with which levels of {self.levels}"
                    f" cannot make {reach + 1}; put the largest first, end with 1, and keep each"
                    " within 1 of all that the later slices hold"
                )
            reach += (levels - 1) * significance
        needed = 2 ** (self.bits - (not self.offset_column)) - 1
        if reach < needed:
            raise ValueError(
                f"levels is {self.levels}, which holds numbers up to {reach}, but bits={self.bits}"
                f" needs {needed}; add a slice or more levels, or lower bits"
            )
        if self.worths[0] > needed:
            raise ValueError(
                f"levels is {self.levels}, whose first slice would stay empty at bits={self.bits};"
                " leave it out, or raise bits"
            )

    @property
    def worths(self) -> tuple[int, ...]:
        """Each slice's significance, whether it was given or is the default."""
        later = (math.prod(self.levels[i + 1 :]) for i in range(len(self.levels)))
        return self.significances or tuple(later)


def widened(slicing: Slicing, layout: Layout) -> Layout:
    """Return the layout of all slices' tiles."""
    sizes = tuple(size + slicing.offset_column for size in layout.outputs.sizes)
    outputs = Split(sizes * len(slicing.levels))
    shape = (layout.n_in, layout.groups * sum(outputs.sizes))
    return Layout(shape, Axes.usual(2), layout.groups, layout.inputs, outputs)


def by_tile(values: Sequence[float], wide: Layout, axis: int, rank: int = 5) -> np.ndarray:
    """Repeat each slice's value for all of its tiles, along `axis` of an array of this rank."""
    each = np.repeat(np.array(values, float), len(wide.outputs.sizes) // len(values))
    return each.reshape([-1 if i == axis else 1 for i in range(rank)])


def step(slicing: Slicing, w: Array, is_scaled: bool) -> Array:
    """Return the device weight that `q = 1` stands for on each tile."""
    most: int = 2 ** (slicing.bits - 1) - 1
    if slicing.full_scale:
        return jnp.full((1,) * 5, slicing.full_scale / most, w.dtype)
    return (jnp.maximum(peaks(w), 1) if is_scaled else peaks(w)) / most


def cut(slicing: Slicing, w: Array, step: Array, wide: Layout) -> Array:
    """Return the slices' device weights, by tile."""
    most = 2 ** (slicing.bits - 1) - 1
    q = jnp.clip(jnp.round(w / jnp.where(step == 0, 1, step)), -most, most)
    if slicing.offset_column:
        q = jnp.pad(q, [*[(0, 0)] * 4, (1, 0)]) + (most + 1)
    rest, parts = jnp.abs(q).astype(jnp.int32), []
    for levels, significance in zip(slicing.levels, slicing.worths, strict=True):
        digit = jnp.minimum(rest // significance, levels - 1)
        rest -= digit * significance
        parts.append(jnp.sign(q) * digit / (levels - 1))
    return jnp.where(wide.used, jnp.concatenate(parts, 3), 0)


def in_digits(w: Array, tops: np.ndarray) -> Array:
    """Return weights times their slices' highest digits, without the rounding of `cut`."""
    digits = w * tops.astype(w.dtype)
    whole = jnp.round(digits)
    is_whole = jnp.abs(digits - whole) <= 4 * jnp.finfo(w.dtype).eps * jnp.abs(whole)
    return straight_through(digits, jnp.where(is_whole, whole, digits))


def masked(slicing: Slicing, w: Array, mask: Array) -> Array:
    """Return the slices' weights, with a tiled factor on the weights that they stand for."""
    count = len(slicing.levels)
    if not slicing.offset_column:
        return w * jnp.concatenate([mask] * count, 3)
    mask = jnp.pad(mask, [*[(0, 0)] * 4, (1, 0)], constant_values=1)
    return w[..., :1] + (w - w[..., :1]) * jnp.concatenate([mask] * count, 3)


def weighed(slicing: Slicing, y: Array) -> Array:
    """Add up the slices' tiles, along the third axis, each by its significance."""
    parts = zip(jnp.split(y, len(slicing.levels), 2), slicing.worths, strict=True)
    return functools.reduce(jnp.add, (part * float(significance) for part, significance in parts))


def summed(slicing: Slicing, y: Array) -> Array:
    """Return the forward outputs of the whole numbers `q`, from the outputs of their slices."""
    return weighed(slicing, y[..., 1:] - y[..., :1] if slicing.offset_column else y)


def spread(slicing: Slicing, d: Array) -> Array:
    """Return the errors that each slice's tiles are read backward with."""
    if slicing.offset_column:
        d = jnp.concatenate([-d.sum(-1, keepdims=True), d], -1)
    return jnp.concatenate([d] * len(slicing.levels), 1)


def check_memory(slicing: Slicing, memory: Memory, name: str = "memory") -> None:
    """Refuse a memory that lacks what the slices' settings need."""
    if slicing.offset_column and memory.mapping not in (Pairs(), SingleDevice()):
        raise ValueError(
            f"{name}.mapping is {checks.describe(memory.mapping)}, but slicing.offset_column gives"
            " each digit one device; leave the mapping at its default"
        )
    for factors, fields in _FACTORS.items():
        if getattr(slicing, factors) and not any(hasattr(memory, field) for field in fields):
            raise ValueError(
                f"slicing.{factors} is given, but {type(memory).__name__} has no {fields[0]}; leave"
                " it out, or use another memory"
            )


def memory_of(slicing: Slicing | None, memory: Memory, wide: Layout) -> Memory:
    """Return the memory with the slices' mapping, and their factors on noise and drift."""
    if slicing is None:
        return memory
    changes: dict[str, object] = {"mapping": FromZero()} if slicing.offset_column else {}
    for name, fields in _FACTORS.items():
        for field in fields:
            if (factors := getattr(slicing, name)) and hasattr(memory, field):
                changes[field] = getattr(memory, field) * jnp.float32(by_tile(factors, wide, 4, 6))
    return overridden(memory, changes)

"""The digital scale between a kernel and the weights that its devices hold."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import abs_max
from jaxanalog._src.base.frozen_config import Config, setting
from jaxanalog._src.base.layout import Layout

Per = Literal["tile", "column"]
PER = ("tile", "column")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class WeightScaling(Config):
    """Devices hold `kernel / scale`, and each output is multiplied by its scale digitally.

    The layer's parameter `weight_scale` has a value for each input tile and column, and no
    gradient. Where it is 0, the scale follows the weights: it is `max|kernel| / fraction` at each
    read. A column of zeros has its tile's largest scale, and a tile of zeros 1. `ja.optim`'s
    optimizers store it at their first step. Source: Rasch et al., IEEE Des. Test (2019).

    Attributes:
        fraction: The device weight of the largest one. 1 is the top of the conductance range.
        per: Whether each "tile" has one scale, or each "column" of each tile.
        max_ratio: The most that a column's scale exceeds the smallest on its tile.
        ratio_floor: For `max_ratio`, a scale below this value counts as this value.
        initial: A scale that is stored from the start, in the kernel's units.

    >>> WeightScaling(fraction=0.6, per="tile")
    WeightScaling(fraction=0.6, per='tile')
    """

    fraction: float = setting(1.0, checks.number, above=0)
    per: Per = setting("column", checks.choice, options=PER)
    max_ratio: float | None = setting(None, checks.number, at_least=1)
    ratio_floor: float | None = setting(None, checks.number, above=0)
    initial: float | None = setting(None, checks.number, above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_idle("max_ratio", "per='column'", self.per == "column")
        self._refuse_idle("ratio_floor", "max_ratio", self.max_ratio is not None)


def peaks(tiles: Array, per: Per = "tile") -> Array:
    """Return the largest magnitude of each tile or column, broadcasting against the tiles."""
    peak = abs_max(tiles, 1)[:, None]
    return peak if per == "column" else abs_max(peak, 4)[..., None]


def fitted(scaling: WeightScaling, w: Array, layout: Layout) -> Array:
    """Return the scales that suit these weights, `[input tiles, n_out]`."""
    scale = peaks(layout.to_tiles(w), scaling.per) / scaling.fraction
    if scaling.max_ratio is not None:
        least = jnp.where(scale > 0, scale, jnp.inf).min(4, keepdims=True)
        if scaling.ratio_floor is not None:
            least = jnp.maximum(least, scaling.ratio_floor)
        scale = jnp.minimum(scale, least * scaling.max_ratio)
    largest = scale.max(4, keepdims=True)
    return layout.gather(jnp.where(scale == 0, jnp.where(largest == 0, 1, largest), scale))


def current(scaling: WeightScaling, stored: Array, w: Array, layout: Layout) -> Array:
    """Return the scales in force: the stored ones, or else those that suit the weights."""
    return jnp.where(stored == 0, fitted(scaling, w, layout), jnp.abs(stored).astype(w.dtype))


def by_weight(values: Array, layout: Layout) -> Array:
    """Return `values[..., input tiles, n_out]` for each weight, in the kernel's shape."""
    return layout.from_matrix(layout.inputs.repeat(values, -2))

"""The range of a tile's inputs, and how it is learned."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, continuous, setting
from jaxanalog._src.base.jax import replicas
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.read import tracing_modes

_MOST_HEADROOM = 4
"""An unset range wastes at most two of the DAC's bits."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class InputRange(Config):
    """Inputs are clipped at a range `a` and divided by it, and the outputs are multiplied by it.

    A layer's `input_range` has one value for each group and input tile. With `g` the gradient of
    the inputs `x`, which passes the clipping unchanged, a learned range has the gradient

        gradient_scale a (sum of min(g, 0) where x >= a  -  sum of max(g, 0) where x <= -a)
        + decay a,  if over `min_inside` of the inputs lie inside it

    Source: Rasch et al., Nat. Commun. 14, 5282 (2023), in the form that aihwkit 1.2 gives it.

    With `warm_up`, a range is unset until it has warmed up or been calibrated. An unset range never
    clips: each call moves `initial` to between 1 and 4 times its largest input, and stores nothing.

    Attributes:
        initial: The range before it is learned or calibrated, in the units of the layer's input.
        learned: Make the range a parameter, with the gradient above.
        warm_up: The number of first calls in training during which the range is the running mean
            of `sigmas` standard deviations of the inputs.
        sigmas: The standard deviations that the warm-up makes room for.
        gradient_scale: A factor on the part of the gradient that clipped inputs give.
        relative_gradient: Whether that part is also multiplied by the range `a`.
        decay: How strongly the gradient shrinks a range that few inputs reach.
        min_inside: The share of the inputs that must lie inside the range for `decay` to act.
        min_unclipped: If a smaller share `p` of a tile's outputs is within the ADC's bound, take
            `(1 - p) a` off the gradient.

    >>> InputRange(initial=3.0, learned=True, warm_up=100)
    InputRange(initial=3.0, learned=True, warm_up=100)
    """

    initial: float = setting(1.0, checks.number, above=0)
    learned: bool = setting(False, checks.flag)
    warm_up: int | None = setting(None, checks.integer, at_least=1, at_most=2**24)
    sigmas: float = setting(3.0, checks.number, above=0)
    gradient_scale: float = continuous(1.0, at_least=0)
    relative_gradient: bool = setting(True, checks.flag)
    decay: float = continuous(0.001, at_least=0)
    min_inside: float = continuous(0.95, at_least=0, at_most=1)
    min_unclipped: float | None = continuous(None, at_least=0, at_most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_idle("sigmas", "warm_up", self.warm_up is not None)
        for name in ("gradient_scale", "relative_gradient", "decay", "min_inside", "min_unclipped"):
            self._refuse_idle(name, "learned=True", self.learned)


def in_force(stored: Array, layout: Layout, has_bias: bool) -> Array:
    """Return the ranges, `[groups, input tiles]`. An analog bias needs room for its input of 1."""
    least = np.full((1, len(layout.inputs.sizes)), 1e-12, np.float32)
    least[0, -1] = 1 if has_bias else least[0, -1]
    return jnp.maximum(jnp.abs(stored).reshape(layout.groups, -1), least)


class Spread(NamedTuple):
    """The statistics of one call's inputs, each `[groups * input tiles]`."""

    mean: Array
    deviation: Array
    peak: Array

    @classmethod
    def of(cls, x: Array, layout: Layout, batch: replicas.Batch, anchor: Array | None) -> "Spread":
        """Measure `x[rows, groups, n_in]`, with the rows of the batch's other replicas.

        The lanes of a `vmap` count too, if they share `anchor`.
        """

        def pooled(reduce: Callable[..., Array], a: Array) -> Array:
            return a if anchor is None else replicas.over_lanes(reduce, a, anchor)

        def total(a: Array) -> Array:
            return batch.total(pooled(jnp.sum, a))

        def by_tile(a: Array) -> Array:
            return layout.inputs.apply(a, 1)

        x = (x if tracing_modes.differentiating.value else lax.stop_gradient(x)).astype(jnp.float32)
        peak = batch.largest(pooled(jnp.max, by_tile(jnp.abs(x).max(0)).max(2)))
        x, sums = lax.stop_gradient((x, by_tile(x.sum(0)).sum(2)))
        sizes = len(x) * np.array(layout.inputs.sizes, np.float32)[None]
        n, sums = total(jnp.stack([jnp.broadcast_to(sizes, sums.shape), sums]))
        centred = x - layout.inputs.repeat(sums / n, -1)[None]
        squares = total(by_tile((centred**2).sum(0)).sum(2))
        return cls((sums / n).ravel(), jnp.sqrt(squares / (n - 1)).ravel(), peak.ravel())


def is_unset(config: InputRange, stored: Array, count: Array) -> Array:
    """Return which ranges still wait for their warm-up, or have lost what it wrote."""
    return (count < (config.warm_up or 0)) & (stored == config.initial)


def _has_only_decayed(config: InputRange, stored: Array, count: Array, spread: Spread) -> Array:
    """Return which ranges were unset when weight decay, or an average of parameters, moved them.

    Such a range is beside its initial value, or far too small for the inputs. It has more than the
    three digits of one that is set by hand.
    """
    unit = 10 ** (jnp.floor(jnp.log10(jnp.abs(stored))) - 2)
    nearest = jnp.round(stored / unit) * unit
    is_typed = jnp.isclose(stored, nearest, 5e-7, 0) & ~jnp.isclose(nearest, config.initial)
    share = stored / config.initial
    is_small = 2 * stored < config.sigmas * jnp.hypot(spread.mean, spread.deviation)
    is_early = (count <= 1) & (count < (config.warm_up or 0))
    return is_early & ~is_typed & (share < 1.0001) & ((share > 0.99) | is_small)


def in_call(
    config: InputRange, stored: Array, count: Array, spread: Spread, is_warming: Array | bool
) -> tuple[Array, Array, Array]:
    """Return the ranges that a call reads through, and the ranges and counts to keep after it.

    An unset range gets no gradient. If what is to be kept does not get out of a transformation, the
    range is therefore still unset in the next call.
    """
    assert config.warm_up
    was_unset = is_unset(config, stored, count) | _has_only_decayed(config, stored, count, spread)
    calls, wanted = jnp.where(was_unset, 0, jnp.ceil(count)), config.sigmas * spread.deviation
    counts = is_warming & (calls < config.warm_up) & (wanted > 0) & jnp.isfinite(wanted)
    change = jnp.where(counts, (wanted - stored) / (calls + 1), 0)
    kept = stored + lax.stop_gradient(change).astype(stored.dtype)
    # The first call cannot end the warm-up: only the second shows whether its range got out.
    calls = jnp.where(was_unset, min(1, config.warm_up - 0.5), calls + counts)
    calls = jnp.where(counts | (is_warming & ~was_unset), calls, count)
    follows = ~counts & (spread.peak > 0) & jnp.isfinite(spread.peak)
    fitting = jnp.clip(config.initial, spread.peak, _MOST_HEADROOM * spread.peak)
    for_now = jnp.where(follows, fitting.astype(stored.dtype), lax.stop_gradient(kept))
    return jnp.where(was_unset, for_now, kept), kept, calls


def gradient(
    config: InputRange, limit: Array, x: Array, g: Array, clipped: Array | int, layout: Layout
) -> tuple[Array, Array]:
    """Return the two parts of the ranges' gradient: a sum over the rows, and one for the call.

    `clipped` is the share of each input tile's outputs that reached the ADC's bound.
    """
    x, g, edge = layout.inputs.apply(x, 2), layout.inputs.apply(g, 2), limit[None, :, :, None]
    pull = jnp.where(jnp.abs(x) >= edge, jnp.minimum(jnp.sign(x) * g, 0), 0).sum((0, 3))
    pull *= config.gradient_scale * (limit if config.relative_gradient else 1)
    inside = jnp.mean(jnp.abs(x) < edge, (0, 3), x.dtype, where=layout.inputs.used[None, None])
    push = jnp.where(inside > config.min_inside, config.decay * limit, 0)
    if config.min_unclipped is not None:
        push -= jnp.where(1 - clipped < config.min_unclipped, clipped * limit, 0)
    return pull.ravel(), push.ravel()

"""Arrays that are written as a model runs, and hold attention's keys and values."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.frozen_config import Config, setting
from jaxanalog._src.base.quantization import steps_of, straight_through

HIDDEN = -1e4
"""A bias below this masks its key."""


def _bits() -> int | None:
    return setting(None, checks.integer, at_least=2, at_most=24)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class GainCells(Config):
    """Attention on arrays of gain cells. `GainCells()` is ideal. Pass it to `ja.convert`.

    Each token's key and value are written once, into a line of an array that holds `array_tokens`
    tokens. Queries read the keys' arrays, and the attention weights read the values' arrays:

        stored = round(v / max|v|, cell_bits) + write_noise z,   for each key or value v
        leak = exp(-age token_time / retention)
        scores = round(round(query, input_bits) @ keys * leak, score_bits)
        result = sum over arrays of round(round(activation(scores), input_bits) * leak @ values,
                                          output_bits)

    `z` is a standard normal, and `age` counts the tokens from a key to the last one that the query
    sees. Each rounding is over the range of its vector's largest magnitude, on that array, and the
    scales are digital. Gradients pass straight through.

    Source: Leroux et al., Nature Computational Science (2025), from a summary: the paper was not
    opened. Its converters have fixed, trained ranges, and its cells are not linear.

    Attributes:
        input_bits: The resolution of the queries, and of the attention weights.
        cell_bits: The resolution with which keys and values are written.
        score_bits: The resolution of the scores. None is for scores that stay analog.
        output_bits: The resolution of each array's share of the result.
        write_noise: The standard deviation of a cell's error, as a share of its range.
        retention: The time constant of the cells' leakage, in seconds.
        token_time: The time from one token to the next, in seconds.
        array_tokens: The tokens that one array holds.
        activation: A digital "softmax", or the "clipped" line `clip(scores, 0, 1)`, which needs no
            sum over the arrays. A model must be fine-tuned for that line.

    >>> GainCells(cell_bits=3, write_noise=0.02)
    GainCells(cell_bits=3, write_noise=0.02)
    """

    input_bits: int | None = _bits()
    cell_bits: int | None = _bits()
    score_bits: int | None = _bits()
    output_bits: int | None = _bits()
    write_noise: float | None = setting(None, checks.number, at_least=0)
    retention: float | None = setting(None, checks.number, above=0)
    token_time: float = setting(1e-6, checks.number, above=0)
    array_tokens: int = setting(64, checks.integer, at_least=1)
    activation: Literal["softmax", "clipped"] = setting(
        "softmax", checks.choice, options=("softmax", "clipped")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_idle("token_time", "retention", self.retention is not None)


def _peak(a: Array) -> Array:
    """Return the largest magnitude along the last axis, or 1 for zeros."""
    peak = lax.stop_gradient(jnp.abs(a).max(-1, keepdims=True))
    return jnp.where(peak == 0, 1, peak)


def _rounded(a: Array, bits: int | None) -> Array:
    """Round each vector along the last axis, over the range of its largest magnitude."""
    if bits is None:
        return a
    step = _peak(a) * (2 / steps_of(bits))
    return straight_through(a, jnp.round(a / step) * step)


def _written(cells: GainCells, seed: Array, a: Array) -> tuple[Array, Array]:
    """Return the cells that hold vectors `[batch, heads, tokens, size]`, and each one's scale."""
    scale = _peak(a)
    stored = _rounded(a / scale, cells.cell_bits)
    if cells.write_noise:  # A token's noise is the same however many tokens follow it.
        batch, heads, tokens, size = a.shape
        token = prng.counters((1, 1, tokens, 1))
        stored += cells.write_noise * prng.normal(
            seed, prng.counters((batch, heads, 1, size)), token
        )
    return stored, scale


def softmax(scores: Array) -> Array:
    """Return the softmax along the last axis, or zeros where every score is minus infinity."""
    is_empty = jnp.isneginf(scores).all(-1, keepdims=True)
    return jnp.where(is_empty, 0, jax.nn.softmax(jnp.where(is_empty, 0, scores)))


def attended(cells: GainCells, seed: Array, q: Array, k: Array, v: Array, bias: Array) -> Array:
    """Return attention's result, `[batch, heads, group, queries, size]` as `q` is.

    `k` and `v` are `[batch, heads, tokens, size]`, and `bias` broadcasts against the scores.
    """
    tokens, per_array = k.shape[2], min(cells.array_tokens, k.shape[2])

    def by_array(a: Array, axis: int = 4) -> Array:
        a = jnp.pad(a, [(0, -tokens % per_array * (i == axis)) for i in range(a.ndim)])
        return a.reshape(*a.shape[:axis], -1, per_array, *a.shape[axis + 1 :])

    def by_token(a: Array) -> Array:
        return a[:, :, None, None, :, 0]

    keys, key_scale = _written(cells, prng.fork(seed, "keys"), k)
    values, value_scale = _written(cells, prng.fork(seed, "values"), v)
    is_seen, place = bias > HIDDEN, jnp.arange(tokens).reshape(1, 1, 1, 1, -1)
    age = jnp.maximum(jnp.where(is_seen, place, 0).max(-1, keepdims=True) - place, 0)
    leak = jnp.exp(-age * (cells.token_time / (cells.retention or jnp.inf)))

    sums = jnp.einsum("bhgqd,bhtd->bhgqt", _rounded(q, cells.input_bits), keys, precision="highest")
    sums = _rounded(by_array(jnp.where(is_seen, sums * leak, 0)), cells.score_bits)
    scores = lax.collapse(sums, 4)[..., :tokens] * by_token(key_scale) + bias
    weights = softmax(scores) if cells.activation == "softmax" else scores.clip(0, 1)
    pulses = _rounded(by_array(weights * by_token(value_scale)), cells.input_bits) * by_array(leak)
    shares = jnp.einsum("bhgqat,bhatd->bhgqad", pulses, by_array(values, 2), precision="highest")
    return _rounded(shares, cells.output_bits).sum(4)

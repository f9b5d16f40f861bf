"""One direction of reading, through the converters and the noise of every tile."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxanalog import _random
from jaxanalog._arrays import SetBits, abs_max, pack_flags
from jaxanalog._layout import Layout, Split
from jaxanalog._quantize import level, straight_through
from jaxanalog._reads.config import IO, Converter, adc, dac, rereads

_DAC, _INPUT, _OUTPUT, _ADC, _STREAMS = range(5)


@functools.partial(jax.jit, static_argnames=("io", "layout", "transposed", "precision"))
def read(
    seed: Array,
    x: Array,
    w: Array,
    *,
    io: IO,
    layout: Layout,
    transposed: bool,
    precision: lax.PrecisionLike,
) -> Array:
    """Return the analog `x @ w`, or `x @ w.T`. `x` and the result are `[rows, groups, lines]`."""
    if io == IO() or not len(x):
        matrix = w.reshape(layout.n_in, layout.groups, -1)
        equation = "rgo,igo->rgi" if transposed else "rgi,igo->rgo"
        return jnp.einsum(equation, x, matrix, precision=precision)

    source, target = (layout.inputs, layout.outputs)[:: -1 if transposed else 1]
    x = source.apply(x, 2).transpose(1, 2, 0, 3)[:, :, None]
    w = layout.to_tiles(w).transpose((2, 3, 0, 4, 1) if transposed else (2, 0, 3, 1, 4))
    y = read_tiles(seed, x, w, io, target, precision)
    return target.undo(y.sum(1).transpose(2, 0, 1, 3), 2)


def read_tiles(
    seed: Array, x: Array, w: Array, io: IO, target: Split, precision: lax.PrecisionLike
) -> Array:
    """Return each tile's own outputs.

    Arrays are `[groups, source tiles, target tiles, rows, lines]`, and `target` splits the outputs.
    """
    scale: Array | int = 1
    if io.input_scaling:
        x, scale = _fill_range(x, io.dac_bound or 1)

    def attempt(x: Array, count: Array | int) -> tuple[Array, Array]:
        y, clipped = _read_once(seed, count, x, w, io, precision)
        if target.is_padded:
            clipped &= target.used[None, None, :, None]
        return y, clipped.any(-1)

    y, clipped = attempt(x, 0)
    if rereads(io):
        size = min(x.shape[3], max(32, x.shape[3] // 8))

        def reread(state: tuple) -> tuple:
            """Repeat some of the reads that clipped last time and may be repeated."""
            y, due, halvings, count = state
            rows, _ = SetBits.of(pack_flags(due.any((0, 1, 2)))).take(0, size)

            def take(a: Array) -> Array:
                return jnp.take(a, rows, axis=3, mode="clip")

            def put(a: Array, part: Array) -> Array:
                return a.at[:, :, :, rows].set(part, mode="drop")

            again, halved = take(due), take(halvings) + 1
            factor = (1 << halved).astype(x.dtype)[..., None]
            new, clipped = attempt(take(x) / factor, count)
            return (
                put(y, jnp.where(again[..., None], new * factor, take(y))),
                put(due, again & clipped & (halved < rereads(io))),
                put(halvings, halved),
                count + 1,
            )

        start = (y, clipped, jnp.zeros_like(clipped, jnp.int32), jnp.int32(1))
        y = lax.while_loop(lambda state: state[1].any(), reread, start)[0]
    return y * scale


def _fill_range(x: Array, bound: float) -> tuple[Array, Array]:
    """Scale each row to a largest magnitude of `bound`. Return it, and what undoes that."""
    peak = abs_max(lax.stop_gradient(x), -1)[..., None]
    unit = x / jnp.where(peak == 0, 1, peak)
    # XLA may divide by way of a reciprocal, which misses 1 by a bit. Once halved, the largest input
    # lies exactly between two DAC levels, so that bit would decide between them.
    exact = jnp.where(jnp.abs(x) - peak == 0, jnp.sign(x), unit)
    return straight_through(unit, exact) * bound, peak / bound


def _read_once(
    seed: Array,
    count: Array | int,
    x: Array,
    w: Array,
    io: IO,
    precision: lax.PrecisionLike,
) -> tuple[Array, Array]:
    """Return each tile's outputs, and which of them clipped."""

    def draw(stream: int, lines: int) -> Array:
        sample = _random.uniform if stream in (_DAC, _ADC) else _random.normal
        index = _random.counters((*w.shape[:3], x.shape[3], lines))
        return sample(seed, index, count * _STREAMS + stream)

    n_in, n_out = w.shape[3:]
    x, _ = _convert(x, dac(io), draw(_DAC, n_in) if dac(io).is_stochastic else None)
    if io.in_noise:
        x = x + io.in_noise * draw(_INPUT, n_in)
    y = jnp.matmul(x, w, precision=precision)
    if io.out_noise:
        y = y + io.out_noise * draw(_OUTPUT, n_out)
    return _convert(y, adc(io), draw(_ADC, n_out) if adc(io).is_stochastic else None)


def _convert(x: Array, converter: Converter, uniform: Array | None) -> tuple[Array, Array]:
    """Round and clip. Return the values, and which of them clipped."""
    steps, bound, _ = converter
    if bound is None:
        return x, jnp.zeros_like(x, bool)
    if steps is None:
        clipped = jnp.abs(x) > bound
    else:
        step = 2 * bound / steps
        levels = level(x * (steps / (2 * bound)), uniform)  # Unlike x / step, this keeps ties.
        # Whole levels are compared: the top one times the step can exceed the bound by rounding.
        clipped = jnp.abs(levels) > steps / 2
        x = straight_through(jnp.broadcast_to(x, levels.shape), levels * step)
    return jnp.clip(x, -bound, bound), clipped

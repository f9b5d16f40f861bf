"""One direction of reading, through the periphery of each tile. `IO` has the equations.

`read_tiles` scales each row, sends it through a `Read` from the DAC to the ADC, and reads it again
if it clips. Arrays are `[groups, source tiles, target tiles, rows or sources, lines]`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import SetBits, abs_max, pack_flags, root
from jaxanalog._src.base.jax import loops
from jaxanalog._src.base.layout import Split
from jaxanalog._src.base.overrides import is_on, overridden
from jaxanalog._src.base.quantization import level, straight_through
from jaxanalog._src.read import bit_serial, tracing_modes
from jaxanalog._src.read.io_config import (
    IO,
    Converter,
    adc,
    dac,
    full_input,
    most_reduction,
    rereads,
)

FORWARD, BACKWARD = (2, 0, 3, 1, 4), (2, 3, 0, 4, 1)
"""The transpositions from `Layout.to_tiles` to `[groups, source tiles, target tiles, ...]`."""
_DAC, _INPUT, _OUTPUT, _ADC, _STREAMS = range(5)
"""The numbers of the random streams of one read, and how many there are."""
_FEW = 128
"""Up to so many rows are all read again if any clips, which makes a far smaller program."""
_SMALL = 2**30
"""Up to so many multiply-adds, an accelerator makes all of a read's possible repeats at once.

They then take about as long as a GPU waits for the host to learn that none is needed.
"""

Factor = Array | np.ndarray | float
"""A number or an array of them, which is NumPy's where it is known before the program runs."""
_Attempt = Callable[["_Rows", Array | int, Array | int], tuple[Array, Array]]
_AllState = tuple[Array, Array, Array, Array | None]
_SomeState = tuple[Array, Array, Array, Array]


class _Rows(NamedTuple):
    """The rows to read, with their peaks if they are scaled.

    Under "worst_case" bound management, the first repeat divides them by `first`.
    """

    x: Array
    peak: Array | None
    first: Array | None


class Reading(NamedTuple):
    """The result of reading rows, as arrays `[groups, source tiles, target tiles, rows, lines]`.

    Attributes:
        y: Each tile's own outputs.
        clipped: Which outputs clipped, if reads are never repeated.
        repeats: How often each row was read again, without the last axis, while costs are counted.
    """

    y: Array
    clipped: Array | None = None
    repeats: Array | None = None


class Wiring(NamedTuple):
    """The tiles that a read goes through.

    Attributes:
        source: How the inputs are split.
        target: How the outputs are split.
        precision: The precision of the matrix products.
        periphery: The seed of the tiles' fixed variations, if they have any.
        adc_range: Each ADC's bound as a share of the nominal one, if they differ.
        factor: A factor on each tile's outputs. It is applied in double precision to the ADC's
            step, so that a step that stands for a whole number gives whole numbers.
        circuit: What the wires add to `v @ w`, from `v`, if that has to be solved for each input.
        is_gated: Whether an input of 0 disconnects its line, from its noise too.
    """

    source: Split
    target: Split
    precision: lax.PrecisionLike = lax.Precision.HIGHEST
    periphery: Array | None = None
    adc_range: Array | np.ndarray | None = None
    factor: np.ndarray | None = None
    circuit: Callable[[Array], Array] | None = None
    is_gated: bool = False


class Read(NamedTuple):
    """One attempt at reading rows, from the DAC to the ADC. The first `attempt` is number 0.

    The stages are `currents` (the DAC and the input lines), `_sum` (the array), `shaped` (what
    reaches the ADC, which calibration measures) and `_finish` (output noise and the ADC). Smaller
    tiles are padded, so an effect that mixes lines must first mask them with `Split.used`.
    """

    seed: Array
    attempt: Array | int
    io: IO
    wiring: Wiring

    def __call__(self, x: Array, w: Array) -> tuple[Array, Array]:
        """Return each tile's outputs, and which of them clipped."""
        results = [read._finish(u) for read, u in self.currents(x, w)]
        y, clipped = results[0]
        if len(results) > 1:
            y, clipped = y + results[1][0], clipped | results[1][1]
        if self.io.bit_serial == "digital":
            return bit_serial.summed(y, self.io), bit_serial.by_pass(clipped, self.io).any(3)
        return y, clipped

    def currents(self, x: Array, w: Array) -> list[tuple["Read", Array]]:
        """Return the sums that each get a conversion, with the read that is to make it."""
        io, shape = self.io, (*w.shape[:3], *x.shape[3:])
        v, _ = self._convert(x, dac(io), _DAC, shape)
        if io.bit_serial:
            v = bit_serial.cut(v, io)
        if is_on(io.in_noise):
            noisy = v + io.in_noise * self._draw(_INPUT, (*shape[:3], *v.shape[3:]))
            v = jnp.where(v == 0, v, noisy) if self.wiring.is_gated else noisy
        if self.wiring.source.is_padded and (is_on(io.in_noise) or io.dac_function):
            v = jnp.where(self.wiring.source.used[None, :, None, None], v, 0)
        v = _lopsided(v, io.in_asymmetry)
        if not io.two_pass:
            return [(self, self._sum(v, w))]
        other, reversed_w = self._replace(seed=prng.fork(self.seed, "negative")), w
        if is_on(io.polarity_variation):
            reversed_w = w * (1 + io.polarity_variation * self._fixed("polarity", w.shape))
        up, down = self._sum(jnp.maximum(v, 0), w), other._sum(jnp.minimum(v, 0), reversed_w)
        return [(self, up + down)] if io.two_pass == "analog" else [(self, up), (other, down)]

    def _draw(self, stream: int, shape: tuple[int, ...]) -> Array:
        sample = prng.uniform if stream in (_DAC, _ADC) else prng.noise
        return sample(self.seed, prng.counters(shape), self.attempt * _STREAMS + stream)

    def _fixed(self, name: str, shape: tuple[int, ...]) -> Array:
        assert self.wiring.periphery is not None
        return prng.normal(prng.fork(self.wiring.periphery, name), prng.counters(shape), 0)

    def _varied(self, name: str, u: Array) -> Array | float:
        """Return the setting `name` with its fixed variation from line to line."""
        mean: float = getattr(self.io, name)
        variation: float | None = getattr(self.io, f"{name}_variation")
        if not is_on(variation):
            return mean
        return mean * jnp.abs(1 + variation * self._fixed(name, _lines(u)))

    def _sum(self, v: Array, w: Array) -> Array:
        """Return the current that each output line collects from the voltages `v`."""
        io = self.io

        def times(a: Array, b: Array) -> Array:
            return jnp.matmul(a, b, precision=self.wiring.precision)

        u = times(v, w)
        if self.wiring.circuit:
            u += self.wiring.circuit(v)
        if is_on(io.ir_drop):
            n = np.array(self.wiring.source.sizes, v.dtype)[None, :, None, None, None]
            place = 1 - (1 - np.arange(v.shape[-1], dtype=v.dtype) / n) ** 2
            a = times(jnp.abs(v), jnp.abs(w)) * (n / io.wire_conductance)
            loss, share = _line_loss(a, io.ir_drop)
            u = share * (u - loss * times(v, w * place.swapaxes(3, 4)))
        if is_on(io.offset_variation) or is_on(io.series_resistance):
            u = self._loaded(u, io.reference_weight * v.sum(-1, keepdims=True))
        if is_on(io.read_noise):
            is_pcm = io.read_noise_kind == "pcm"
            power = times(v * v, jnp.abs(w)) if is_pcm else (v * v).sum(-1, keepdims=True)
            z = prng.noise(prng.fork(self.seed, "weights"), prng.counters(u.shape), self.attempt)
            u += io.read_noise * root(power) * z
        return (
            bit_serial.summed(u, io) * bit_serial.first_pass_share(io)
            if io.bit_serial == "analog"
            else u
        )

    def _loaded(self, u: Array, reference: Array) -> Array:
        """Apply the voltage offsets and the series resistance to a line and to its reference."""
        io, offset = self.io, jnp.zeros((), u.dtype)
        if is_on(io.offset_variation):
            offset = jnp.maximum(io.offset_variation * self._fixed("offset", _lines(u)), 0)
        if not is_on(io.series_resistance):
            return (1 - offset) * u - 2 * offset * reference
        line, other = (
            a / (1 + io.series_resistance * jnp.abs(a)) for a in (u + reference, reference)
        )
        return (1 - offset) * line - (1 + offset) * other

    def shaped(self, u: Array) -> Array:
        """Return what reaches the ADC, before the output noise."""
        io = self.io
        bound = 1.0 if io.adc_bound is None else io.adc_bound
        bend = jnp.zeros(_lines(u), u.dtype)
        if is_on(io.out_nonlinearity):
            bend += self._varied("out_nonlinearity", u) / bound
            u = u / (1 + bend * jnp.abs(u))
        if is_on(io.slope_calibration):
            loss = bend.mean(-1, keepdims=True, where=self.wiring.target.used[None, None, :, None])
            loss += 0 if io.series_resistance is None else io.series_resistance
            u = u * (1 + loss * io.slope_calibration * bound) ** 2
        return _lopsided(u, io.out_asymmetry)

    def _finish(self, u: Array) -> tuple[Array, Array]:
        u, converter = self.shaped(u), adc(self.io)
        if is_on(self.io.out_noise):
            u = u + self._varied("out_noise", u) * self._draw(_OUTPUT, u.shape)
        if self.wiring.adc_range is not None:
            assert converter.bound is not None
            converter = converter._replace(bound=converter.bound * self.wiring.adc_range)
        factor: Factor | None = self.wiring.factor
        if self.io.bit_serial == "digital":
            factor = bit_serial.first_pass_share(self.io) * (1 if factor is None else factor)
        y, clipped = self._convert(u, converter, _ADC, u.shape, factor)
        return y, clipped if self.io.reread_negative else clipped & (y > 0)

    def _convert(
        self,
        x: Array,
        converter: Converter,
        stream: int,
        shape: tuple[int, ...],
        factor: Factor | None = None,
    ) -> tuple[Array, Array]:
        """Round and clip. Return the values, times any `factor`, and which of them clipped.

        For derivatives the rounding error is a fixed share of the step, as noise would be.
        """
        name, steps, bound, is_stochastic, function = converter

        def scaled(a: Factor) -> Factor:
            return a if factor is None else a * factor

        def typed(a: Factor) -> Factor:
            return a.astype(x.dtype) if isinstance(a, np.ndarray) else a

        if function:
            key = prng.as_key(prng.fork(self.seed, name, self.attempt))
            x = jnp.broadcast_to(x, shape)
            converted = checks.result(f"{name}_function", function(key, x), shape)
            x = straight_through(x, converted.astype(x.dtype))
        if steps is None:
            clipped = jnp.zeros_like(x, bool) if bound is None else jnp.abs(x) > typed(bound)
            x = x if factor is None else x * typed(factor)
        else:
            assert bound is not None
            uniform = self._draw(stream, shape) if is_stochastic else None
            position = x * typed(steps / (2 * bound))  # Unlike x / step, this keeps ties.
            levels = level(position, uniform)
            # Whole levels are compared: the top one times the step can round past the bound.
            clipped = jnp.abs(levels) > steps / 2
            levels = straight_through(jnp.broadcast_to(position, levels.shape), levels)
            x = levels * typed(scaled(2 * bound / steps))
        if bound is None:
            return x, clipped
        return jnp.clip(x, -typed(scaled(bound)), typed(scaled(bound))), clipped


def _line_loss(a: Array, factor: float) -> tuple[Array, Array]:
    """Return what the farthest input loses on a line with the load `a`, and a factor on the rest.

    An evenly loaded line passes `tanh(sqrt(a)) / sqrt(a)` of its current. The cubic follows that up
    to a load of 1.5, where the two cross. No input loses more than all of its current.
    """
    length = jnp.sqrt(jnp.maximum(a, 1))
    loss = jnp.minimum(a * (a * (0.05 * a - 0.2) + 0.5), 1.5 * (1 - jnp.tanh(length) / length))
    share = jnp.minimum(3 - 2 * jnp.minimum(factor, 1) * loss, 1)
    return jnp.minimum(factor * loss, 1), share / jnp.maximum(factor * jnp.minimum(loss, 1), 1)


def _lines(u: Array) -> tuple[int, ...]:
    """Return the shape of one value for each output line."""
    return (*u.shape[:3], 1, u.shape[4])


def _lopsided(a: Array, asymmetry: float | None) -> Array:
    """Shrink the negative values by the share `asymmetry`."""
    return jnp.where(a < 0, a * (1 - asymmetry), a) if is_on(asymmetry) else a


def read_tiles(seed: Array, x: Array, w: Array, io: IO, wiring: Wiring) -> Reading:
    """Read rows, with `w` as `[groups, source tiles, target tiles, sources, lines]`."""
    chex.assert_rank([x, w], 5)
    rows, scale = _scaled(x, io)

    def attempt(rows: _Rows, halvings: Array | int, count: Array | int) -> tuple[Array, Array]:
        y, clipped = _read(Read(seed, count, io, wiring), w, rows, halvings)
        return y, clipped.any(-1)

    if not rereads(io):
        reading = Reading(*_read(Read(seed, 0, io, wiring), w, rows, 0))
    elif tracing_modes.differentiating.value:
        reading = _repeat_all(attempt, rows, rereads(io))
    else:
        repeat = _repeat_all if x.shape[3] <= _FEW else _repeat_some
        in_turn, at_once = (
            functools.partial(way, attempt, rows, rereads(io)) for way in (repeat, _repeat_at_once)
        )
        is_small = w.size * x.shape[3] * (rereads(io) + 1) <= _SMALL and not wiring.circuit
        reading = lax.platform_dependent(cpu=in_turn, default=at_once) if is_small else in_turn()
    return reading._replace(y=reading.y * (scale if io.out_gain is None else scale * io.out_gain))


def still_clipped(seed: Array, x: Array, w: Array, io: IO, wiring: Wiring) -> Array:
    """Return which outputs clip, at either bound, in the last read that their row gets."""
    rows, either = _scaled(x, io)[0], overridden(io, {"reread_negative": True})

    def attempt(rows: _Rows, halvings: Array | int, count: Array | int) -> tuple[Array, Array]:
        found, due = (
            _read(Read(seed, count, one, wiring), w, rows, halvings)[1] for one in (either, io)
        )
        return found, due.any(-1)

    return _repeat_all(attempt, rows, rereads(io)).y


def _scaled(x: Array, io: IO) -> tuple[_Rows, Array | float]:
    peak, first = input_peaks(x, io), None
    scale = 1.0 if peak is None else peak / full_input(io)
    if io.bound_management == "worst_case":
        first = worst_case(x, io) / jnp.where(scale == 0, jnp.inf, scale)
        first = jnp.where(first == 0, 1, first)
    return _Rows(x, peak, first), scale


def _read(read: Read, w: Array, rows: _Rows, halvings: Array | int) -> tuple[Array, Array]:
    factor = jnp.asarray(1 << halvings, rows.x.dtype)
    if rows.first is not None:
        factor = jnp.where(halvings > 0, factor * rows.first / 2, 1)
    y, clipped = read(to_dac(rows.x, rows.peak, read.io) / factor, w)
    if read.wiring.target.is_padded:
        clipped &= read.wiring.target.used[None, None, :, None]
    return y * factor, clipped


def _repeat_all(attempt: _Attempt, rows: _Rows, most: int) -> Reading:
    """Read until no row clips, and keep each row's first read that does not."""

    def read(state: _AllState) -> _AllState:
        y, due, count, repeats = state
        new, clipped = attempt(rows, count, count)
        repeats = None if repeats is None else jnp.where(due, count, repeats)
        return jnp.where(due[..., None], new, y), due & clipped & (count < most), count + 1, repeats

    y, due = jax.eval_shape(attempt, rows, 0, 0)
    repeats = jnp.zeros_like(due, jnp.int32) if tracing_modes.counting.value else None
    start = (jnp.zeros_like(y), jnp.ones_like(due), jnp.int32(0), repeats)
    trips = most + 1 if tracing_modes.differentiating.value else None
    y, _, _, repeats = loops.while_loop(lambda state: state[1].any(), read, start, trips)
    return Reading(y, repeats=repeats)


def _repeat_at_once(attempt: _Attempt, rows: _Rows, most: int) -> Reading:
    """Return what `_repeat_all` does, without a loop: every row gets all its possible reads."""
    counts = jnp.arange(most + 1, dtype=jnp.int32)
    y, clipped = jax.vmap(lambda count: attempt(rows, count, count))(counts)
    repeats = jnp.argmin(clipped.at[-1].set(False), 0).astype(jnp.int32)
    y = jnp.take_along_axis(y, repeats[None, ..., None], 0, mode="clip")[0]
    return Reading(y, repeats=repeats if tracing_modes.counting.value else None)


def _repeat_some(attempt: _Attempt, rows: _Rows, most: int) -> Reading:
    """Read until no row clips, gathering only the rows that clipped, a part at a time."""

    def reread(state: _SomeState) -> _SomeState:
        y, due, halvings, count = state
        part, _ = SetBits.of(pack_flags(due.any((0, 1, 2)))).take(0, max(32, y.shape[3] // 8))

        def take(a: Array) -> Array:
            return jnp.take(a, part, axis=3, mode="clip")

        def put(a: Array, new: Array) -> Array:
            return a.at[:, :, :, part].set(new, mode="drop")

        again, halved = take(due), take(halvings) + 1
        new, clipped = attempt(jax.tree.map(take, rows), halved[..., None], count)
        return (
            put(y, jnp.where(again[..., None], new, take(y))),
            put(due, again & clipped & (halved < most)),
            put(halvings, halved - ~again if tracing_modes.counting.value else halved),
            count + 1,
        )

    y, clipped = attempt(rows, 0, 0)
    start = (y, clipped, jnp.zeros_like(clipped, jnp.int32), jnp.int32(1))
    y, _, halvings, _ = loops.while_loop(lambda state: state[1].any(), reread, start)
    return Reading(y, repeats=halvings if tracing_modes.counting.value else None)


def input_peaks(x: Array, io: IO) -> Array | None:
    """Return each row's magnitude that goes to the DAC's bound, if rows are scaled."""
    return _peak(x, io) if io.input_scaling else None


def to_dac(x: Array, peak: Array | None, io: IO) -> Array:
    """Return rows as the DAC gets them."""
    if peak is None:
        return x
    unit = x / jnp.where(peak == 0, 1, peak)
    # XLA may divide by way of a reciprocal, which misses 1 by a bit. Once halved, the largest input
    # lies exactly between two DAC levels, so that bit would decide between them.
    exact = jnp.where(jnp.abs(x) - peak == 0, jnp.sign(x), unit)
    return straight_through(unit, exact) * full_input(io)


def _peak(x: Array, io: IO) -> Array:
    if io.input_scaling == "constant":
        return _capped(jnp.full((*x.shape[:-1], 1), jnp.inf, x.dtype), io)
    if io.input_scaling == "worst_case":
        return worst_case(x, io) * full_input(io)
    peak = _largest(jnp.maximum(x, 0) if io.input_scaling == "max" else x)
    if io.input_scaling == "mean_abs_max":  # A row that is zero or not finite keeps to itself.
        counts = jnp.isfinite(peak) & (peak > 0)
        mean = jnp.mean(peak, -2, keepdims=True, where=counts)
        peak = jnp.where(counts, mean, peak)
    return _capped(peak, io)


def _largest(x: Array) -> Array:
    peak = abs_max(x, -1)[..., None]
    if not tracing_modes.differentiating.value:
        return peak
    return straight_through(jnp.abs(x).max(-1, keepdims=True), peak)


def _capped(peak: Array, io: IO) -> Array:
    return peak if io.max_input is None else jnp.minimum(peak, io.max_input)


def worst_case(x: Array, io: IO) -> Array:
    """Return the scale at which all inputs of one sign, on large weights, just fit the ADC."""
    assert io.adc_bound is not None
    least = _capped(_largest(x), io) / full_input(io)
    sums = (jnp.maximum(part, 0).sum(-1, keepdims=True) for part in (x, -x))
    wanted = jnp.maximum(*sums) * io.assumed_max_weight / io.adc_bound
    if dac(io).steps:
        wanted = jnp.minimum(wanted, least * most_reduction(io))
    return jnp.maximum(least, wanted)

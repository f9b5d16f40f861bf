"""One read, from the DAC to the ADC. `IO` has the equations.

Arrays are `[groups, source tiles, target tiles, rows or sources, lines]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import root
from jaxanalog._src.base.layout import Split
from jaxanalog._src.base.overrides import is_on
from jaxanalog._src.base.quantization import level, straight_through
from jaxanalog._src.read.converters import bit_serial
from jaxanalog._src.read.converters.io_config import IO, Converter, adc, dac

_DAC, _INPUT, _OUTPUT, _ADC, _STREAMS = range(5)


class Wiring(NamedTuple):
    """The tiles that a read goes through.

    Attributes:
        source: How the inputs are split.
        target: How the outputs are split.
        precision: That of the matrix products.
        periphery: The seed of their fixed variations, if they have any.
        adc_range: Each ADC's bound as a share of the nominal one, if they differ.
        worth: A factor on each tile's outputs. It is applied in double precision to the ADC's
            step, so that a step that is worth a whole number gives whole numbers.
        circuit: What the wires add to `v @ w`, from `v`, if that has to be solved for each input.
        is_gated: Whether an input of 0 disconnects its line, from its noise too.
    """

    source: Split
    target: Split
    precision: lax.PrecisionLike = lax.Precision.HIGHEST
    periphery: Array | None = None
    adc_range: Any = None
    worth: Any = None
    circuit: Callable[[Array], Array] | None = None
    is_gated: bool = False


class Read(NamedTuple):
    """One attempt at reading rows. The first is number 0."""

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
        sample = prng.uniform if stream in (_DAC, _ADC) else prng.normal
        return sample(self.seed, prng.counters(shape), self.attempt * _STREAMS + stream)

    def _fixed(self, name: str, shape: tuple[int, ...]) -> Array:
        assert self.wiring.periphery is not None
        return prng.normal(prng.fork(self.wiring.periphery, name), prng.counters(shape), 0)

    def _varied(self, name: str, u: Array) -> Any:
        """Return a setting as each line has it."""
        mean, variation = getattr(self.io, name), getattr(self.io, f"{name}_variation")
        if not is_on(variation):
            return mean
        return mean * jnp.abs(1 + variation * self._fixed(name, _lines(u)))

    def _sum(self, v: Array, w: Array) -> Array:
        """Return what each line collects."""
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
            z = prng.normal(prng.fork(self.seed, "weights"), prng.counters(u.shape), self.attempt)
            u += io.read_noise * root(power) * z
        return (
            bit_serial.summed(u, io) * bit_serial.first_worth(io)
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
        bound: Any = 1.0 if io.adc_bound is None else io.adc_bound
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
            converter = converter._replace(bound=converter.bound * self.wiring.adc_range)
        worth = self.wiring.worth
        if self.io.bit_serial == "digital":
            worth = bit_serial.first_worth(self.io) * (1 if worth is None else worth)
        y, clipped = self._convert(u, converter, _ADC, u.shape, worth)
        return y, clipped if self.io.reread_negative else clipped & (y > 0)

    def _convert(
        self, x: Array, converter: Converter, stream: int, shape: tuple[int, ...], worth: Any = None
    ) -> tuple[Array, Array]:
        """Round and clip. Return the values, times any `worth`, and which of them clipped.

        For derivatives the rounding error is a fixed share of the step, as noise would be.
        """
        name, steps, bound, is_stochastic, function = converter

        def scaled(a: Any) -> Any:
            return a if worth is None else a * worth

        def typed(a: Any) -> Any:
            return a.astype(x.dtype) if isinstance(a, np.ndarray) else a

        if function:
            key = prng.as_key(prng.fork(self.seed, name, self.attempt))
            x = jnp.broadcast_to(x, shape)
            converted = checks.result(f"{name}_function", function(key, x), shape)
            x = straight_through(x, converted.astype(x.dtype))
        if steps is None:
            clipped = jnp.zeros_like(x, bool) if bound is None else jnp.abs(x) > typed(bound)
            x = x if worth is None else x * typed(worth)
        else:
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


def _line_loss(a: Array, factor: Any) -> tuple[Array, Array]:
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


def _lopsided(a: Array, asymmetry: Any) -> Array:
    return jnp.where(a < 0, a * (1 - asymmetry), a) if is_on(asymmetry) else a

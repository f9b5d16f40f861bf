"""One read, from the DAC to the ADC. `IO` has the equations.

Arrays are `[groups, source tiles, target tiles, rows or sources, lines]`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog import _checks, _random
from jaxanalog._layout import Split
from jaxanalog._overrides import is_on
from jaxanalog._quantize import level, straight_through
from jaxanalog._reads.config import IO, Converter, adc, dac

_DAC, _INPUT, _OUTPUT, _ADC, _STREAMS = range(5)


class Wiring(NamedTuple):
    """The tiles that a read goes through.

    Attributes:
        source: How the inputs are split.
        target: How the outputs are split.
        precision: That of the matrix products.
        periphery: The seed of their fixed variations, if they have any.
        adc_range: Each ADC's bound as a share of the nominal one, if they differ.
    """

    source: Split
    target: Split
    precision: lax.PrecisionLike = lax.Precision.HIGHEST
    periphery: Array | None = None
    adc_range: Array | None = None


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
        return (y, clipped) if len(results) == 1 else (y + results[1][0], clipped | results[1][1])

    def currents(self, x: Array, w: Array) -> list[tuple["Read", Array]]:
        """Return the sums that each get a conversion, with the read that is to make it."""
        io, shape = self.io, (*w.shape[:3], *x.shape[3:])
        v, _ = self._convert(x, dac(io), _DAC, shape)
        if is_on(io.in_noise):
            v = v + io.in_noise * self._draw(_INPUT, shape)
        if self.wiring.source.is_padded and (is_on(io.in_noise) or io.dac_function):
            v = jnp.where(self.wiring.source.used[None, :, None, None], v, 0)
        v = _lopsided(v, io.in_asymmetry)
        if not io.two_pass:
            return [(self, self._sum(v, w))]
        other, reversed_w = self._replace(seed=_random.fork(self.seed, "negative")), w
        if is_on(io.polarity_variation):
            reversed_w = w * (1 + io.polarity_variation * self._fixed("polarity", w.shape))
        up, down = self._sum(jnp.maximum(v, 0), w), other._sum(jnp.minimum(v, 0), reversed_w)
        return [(self, up + down)] if io.two_pass == "analog" else [(self, up), (other, down)]

    def _draw(self, stream: int, shape: tuple[int, ...]) -> Array:
        sample = _random.uniform if stream in (_DAC, _ADC) else _random.normal
        return sample(self.seed, _random.counters(shape), self.attempt * _STREAMS + stream)

    def _fixed(self, name: str, shape: tuple[int, ...]) -> Array:
        assert self.wiring.periphery is not None
        return _random.normal(_random.fork(self.wiring.periphery, name), _random.counters(shape), 0)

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
        if is_on(io.ir_drop):
            n = np.array(self.wiring.source.sizes, v.dtype)[None, :, None, None, None]
            place = 1 - (1 - np.arange(v.shape[-1], dtype=v.dtype) / n) ** 2
            a = times(jnp.abs(v), jnp.abs(w)) * (n / io.wire_conductance)
            u -= io.ir_drop * a * (a * (0.05 * a - 0.2) + 0.5) * times(v, w * place.swapaxes(3, 4))
        if is_on(io.offset_variation) or is_on(io.series_resistance):
            u = self._loaded(u, io.reference_weight * v.sum(-1, keepdims=True))
        if is_on(io.read_noise):
            is_pcm = io.read_noise_kind == "pcm"
            power = times(v * v, jnp.abs(w)) if is_pcm else (v * v).sum(-1, keepdims=True)
            z = _random.normal(
                _random.fork(self.seed, "weights"), _random.counters(u.shape), self.attempt
            )
            u += io.read_noise * jnp.sqrt(power) * z
        return u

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
        y, clipped = self._convert(u, converter, _ADC, u.shape)
        return y, clipped if self.io.reread_negative else clipped & (y > 0)

    def _convert(
        self, x: Array, converter: Converter, stream: int, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """Round and clip. Return the values, and which of them clipped."""
        name, steps, bound, is_stochastic, function = converter
        if function:
            key = _random.as_key(_random.fork(self.seed, name, self.attempt))
            x = jnp.broadcast_to(x, shape)
            converted = _checks.result(f"{name}_function", function(key, x), shape)
            x = straight_through(x, converted.astype(x.dtype))
        if bound is None:
            return x, jnp.zeros_like(x, bool)
        if steps is None:
            clipped = jnp.abs(x) > bound
        else:
            uniform = self._draw(stream, shape) if is_stochastic else None
            levels = level(x * (steps / (2 * bound)), uniform)  # Unlike x / step, this keeps ties.
            # Whole levels are compared: the top one times the step can round past the bound.
            clipped = jnp.abs(levels) > steps / 2
            x = straight_through(jnp.broadcast_to(x, levels.shape), levels * (2 * bound / steps))
        return jnp.clip(x, -bound, bound), clipped


def _lines(u: Array) -> tuple[int, ...]:
    """Return the shape of one value for each output line."""
    return (*u.shape[:3], 1, u.shape[4])


def _lopsided(a: Array, asymmetry: Any) -> Array:
    return jnp.where(a < 0, a * (1 - asymmetry), a) if is_on(asymmetry) else a

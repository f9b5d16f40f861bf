"""The settings of one direction of reading."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

from jaxanalog import _checks
from jaxanalog._config import Config, setting
from jaxanalog._quantize import MAX_BITS, ROUNDINGS, Rounding, steps_of

_DEFAULT_REREADS = 10


class Converter(NamedTuple):
    """A DAC or an ADC: `steps` span `2 * bound`."""

    steps: int | None
    bound: float | None
    is_stochastic: bool


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class IO(Config):
    """The periphery of one direction of reading. `IO()` is ideal.

    Each tile reads each row as

        y = s ADC((DAC(x / s) + in_noise z) @ w + out_noise z')

    where `z` and `z'` are fresh standard normals, and `s` is 1 unless inputs are scaled or the
    read is repeated. A converter rounds, then clips. Sources: Gokmen, Onen and Haensch,
    Front. Neurosci. 11, 538 (2017); the order of the effects is that of aihwkit 1.2.

    Attributes:
        dac_bits: The DAC's resolution, as `2**dac_bits - 2` steps.
        dac_steps: The same, as the number of steps that span `2 * dac_bound`.
        dac_bound: The largest input. Infinity means None.
        dac_rounding: "nearest" or "stochastic".
        adc_bits: As `dac_bits`, for the outputs.
        adc_steps: As `dac_steps`.
        adc_bound: The largest output, in units of a DAC output of 1 times a weight of 1.
        adc_rounding: As `dac_rounding`.
        in_noise: Standard deviation added to each DAC output, in its units, at every read.
        out_noise: Standard deviation added to each ADC input, in its units, at every read.
        input_scaling: "abs_max" scales each row so that its largest magnitude is `dac_bound`,
            or 1 if there is none. A row of zeros then gives exactly zero.
        bound_management: "iterative" repeats a read that clipped at the ADC, with `s` doubled.
        max_rereads: The most repeats of one read. By default they stop after 10, or once the
            largest input is down to fewer than 4 DAC steps.
    """

    dac_bits: int | None = setting(None, _checks.integer, at_least=2, at_most=MAX_BITS)
    dac_steps: int | None = setting(None, _checks.integer, at_least=1)
    dac_bound: float | None = setting(None, _checks.bound)
    dac_rounding: Rounding = setting("nearest", _checks.choice, options=ROUNDINGS)
    adc_bits: int | None = setting(None, _checks.integer, at_least=2, at_most=MAX_BITS)
    adc_steps: int | None = setting(None, _checks.integer, at_least=1)
    adc_bound: float | None = setting(None, _checks.bound)
    adc_rounding: Rounding = setting("nearest", _checks.choice, options=ROUNDINGS)
    in_noise: float | None = setting(None, _checks.number, at_least=0)
    out_noise: float | None = setting(None, _checks.number, at_least=0)
    input_scaling: Literal["abs_max"] | None = setting(None, _checks.choice, options=("abs_max",))
    bound_management: Literal["iterative"] | None = setting(
        None, _checks.choice, options=("iterative",)
    )
    max_rereads: int | None = setting(None, _checks.integer, at_least=1, at_most=30)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, converter in (("dac", dac(self)), ("adc", adc(self))):
            bits, steps = f"{name}_bits", f"{name}_steps"
            if getattr(self, bits) and getattr(self, steps):
                raise ValueError(
                    f"{steps} is {getattr(self, steps)}, but {bits} is {getattr(self, bits)};"
                    " set one of them to None"
                )
            for resolution in (bits, steps):
                self._refuse_idle(resolution, f"a finite {name}_bound", bool(converter.bound))
            self._refuse_idle(f"{name}_rounding", f"{bits} or {steps}", bool(converter.steps))
        self._refuse_idle("bound_management", "a finite adc_bound", bool(self.adc_bound))
        self._refuse_idle("max_rereads", "bound_management", bool(self.bound_management))


def _converter(bits: int | None, steps: int | None, bound: float | None, mode: str) -> Converter:
    return Converter(steps_of(bits) if bits else steps, bound, mode == "stochastic")


def dac(io: IO) -> Converter:
    """Return the input converter."""
    bound = io.dac_bound or (1.0 if io.input_scaling else None)
    return _converter(io.dac_bits, io.dac_steps, bound, io.dac_rounding)


def adc(io: IO) -> Converter:
    """Return the output converter."""
    return _converter(io.adc_bits, io.adc_steps, io.adc_bound, io.adc_rounding)


def rereads(io: IO) -> int:
    """Return how often a read that clips may be repeated."""
    if not io.bound_management:
        return 0
    if io.max_rereads:
        return io.max_rereads
    steps = dac(io).steps
    # After k halvings the largest input is steps / 2**(k + 1) steps.
    return min(max(int(math.log2(steps)) - 2, 0), _DEFAULT_REREADS) if steps else _DEFAULT_REREADS


def is_random(io: IO) -> bool:
    """Return whether a read draws random numbers."""
    return bool(io.in_noise or io.out_noise) or "stochastic" in (io.dac_rounding, io.adc_rounding)


def couples_lines(io: IO) -> bool:
    """Return whether the read of one line depends on the weights of the others."""
    return bool(io.in_noise)


def check_io(name: str, value: Any) -> IO:
    """Return `value` if it is an `IO`."""
    return _checks.instance(name, value, kind=IO, example="ja.IO(...)")

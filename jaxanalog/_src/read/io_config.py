"""The settings of one direction of reading."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, changed_fields, continuous, setting
from jaxanalog._src.base.overrides import is_on
from jaxanalog._src.base.quantization import MAX_BITS, ROUNDINGS, Rounding, steps_of

_DEFAULT_REREADS = 10
_MOST_SERIAL_BITS = 22

ConverterFunction = Callable[[Array, Array], Array]
"""A user's own conversion, `f(key, values)`."""


class Converter(NamedTuple):
    """A DAC or an ADC, whose `steps` span `2 * bound`. Without a bound it does not clip."""

    name: str
    steps: int | None
    bound: float | np.ndarray | Array | None
    is_stochastic: bool
    function: ConverterFunction | None


SCALINGS = ("abs_max", "max", "mean_abs_max", "constant", "worst_case")
Scaling = Literal["abs_max", "max", "mean_abs_max", "constant", "worst_case"]


def _amount() -> float | None:
    """Declare the size of an effect that is absent by default."""
    return continuous(None, at_least=0)


def _bound() -> float | None:
    """Declare a converter's bound, which can be traced, and for which infinity means None."""
    metadata = {"check": checks.optional(checks.bound), "limits": {"above": 0}}
    return dataclasses.field(default=None, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class IO(Config):
    """The periphery of one direction of reading. `IO()` is ideal, and each effect acts alone.

    Each tile reads each row in these steps, where each `z` is a fresh standard normal:

        v = DAC(x / s) + in_noise z,  times 1 - in_asymmetry where that is negative
        u = v @ w,  with IR drop, then voltage offsets and series resistance, then read noise
        u = c u / (1 + out_nonlinearity |u| / adc_bound),  times 1 - out_asymmetry where negative
        y = out_gain s ADC(u + out_noise z)

    `s` is 1 unless inputs are scaled or the read is repeated. A converter rounds, then clips. Where
    there is no `adc_bound`, 1 stands in for it. A variation is drawn once for each tile's lines or
    devices. Sources: Gokmen, Onen and Haensch, Front. Neurosci. 11, 538 (2017); Rasch et al., Nat.
    Commun. 14, 5282 (2023); the equations and their order are those of aihwkit 1.2.

    Attributes:
        dac_bits: The DAC's resolution, as `2**dac_bits - 2` steps.
        dac_steps: The DAC's resolution, as the number of steps that span `2 * dac_bound`.
        dac_bound: The largest input. Infinity means None.
        dac_rounding: How the DAC rounds: "nearest" or "stochastic".
        dac_function: Your own conversion in place of the DAC's rounding, as `f(key, values)`.
        adc_bits: The ADC's resolution, as `2**adc_bits - 2` steps.
        adc_steps: The ADC's resolution, as the number of steps that span `2 * adc_bound`.
        adc_bound: The largest output, in units of a DAC output of 1 times a weight of 1.
        adc_rounding: How the ADC rounds: "nearest" or "stochastic".
        adc_function: Your own conversion in place of the ADC's rounding, as `f(key, values)`.
        in_noise: Standard deviation added to each DAC output, in its units, at every read.
        in_asymmetry: The share by which negative inputs are smaller.
        out_noise: Standard deviation added to each ADC input, in its units, at every read.
        out_noise_variation: Line-to-line standard deviation of `out_noise`, as a share of it.
        out_asymmetry: The share by which negative outputs are smaller.
        out_nonlinearity: How strongly outputs saturate. At 1, an output of `adc_bound` is halved.
        out_nonlinearity_variation: Line-to-line standard deviation of `out_nonlinearity`, as a
            share of it.
        slope_calibration: The share of `adc_bound` at which `c` makes the mean slope 1, against the
            non-linearity and the series resistance. Without it `c` is 1.
        out_gain: A digital factor on the outputs.
        read_noise: Standard deviation of each weight at each read, in device units.
        read_noise_kind: "additive", or "pcm" for `read_noise sqrt(|w|)`.
        ir_drop: A factor on the approximate loss along the wires; 1 is the physical one. On a tile
            of `n` inputs it takes off `(a/2 - a^2/5 + a^3/20) sum_j w_j v_j (1 - (1 - j/n)^2)`,
            where `a = n |v| @ |w| / wire_conductance`. Beyond `a = 1.5`, where that series fails,
            it follows an evenly loaded line, which passes `tanh(sqrt(a)) / sqrt(a)`.
        wire_conductance: The conductance of the wire between two cells, in units of the conductance
            of a weight of 1.
        offset_variation: Standard deviation of each line's voltage offset `o`, as a share of the
            read voltage. Negative draws count as 0.
        series_resistance: `r`, in 1 over output units. With `f(u) = u / (1 + r |u|)` and
            `b = reference_weight sum(v)`, a line gives `(1 - o) f(u + b) - (1 + o) f(b)`.
        reference_weight: The conductance, in device units, that each line's reference cells have.
        two_pass: Read the positive and the negative inputs apart, and add the results before the
            ADC ("analog") or after it ("digital").
        bit_serial: Apply the magnitude of the DAC's code a few bits at a time, with its sign. Each
            pass is a read whose top digit is `dac_bound`. The passes are shifted and added before
            the ADC ("analog"), or each has a conversion of its own ("digital").
        bits_per_pass: The bits that each pass of `bit_serial` applies.
        polarity_variation: Device-to-device standard deviation of the weight under a negative
            input, as a share of it.
        input_scaling: What `s` brings to `dac_bound`, or to 1 if there is none: each row's largest
            magnitude ("abs_max"), its largest value ("max"), the mean of "abs_max" over the rows of
            a call ("mean_abs_max"), or `max_input` ("constant"). "worst_case" goes beyond "abs_max"
            until weights of `assumed_max_weight` could not clip. Where `s` is 0, so is `y`.
        max_input: The largest magnitude that scaling makes room for. Larger inputs clip.
        assumed_max_weight: The weight that "worst_case" scaling allows for, in device units.
        min_input_steps: Scaling down for the ADC's sake stops when the largest input has fewer than
            so many DAC steps.
        bound_management: "iterative" repeats a read that clipped at the ADC, with `s` doubled.
            "worst_case" makes its first repeat with that scaling.
        max_rereads: The most repeats of one read. By default `s` is doubled up to 10 times, or as
            often as `min_input_steps` allows.
        reread_negative: Whether a clip at the negative bound repeats the read too.

    >>> IO(adc_bits=8, adc_bound=10.0).replace(out_noise=0.04)
    IO(adc_bits=8, adc_bound=10.0, out_noise=0.04)
    """

    dac_bits: int | None = setting(None, checks.integer, at_least=2, at_most=MAX_BITS)
    dac_steps: int | None = setting(None, checks.integer, at_least=1)
    dac_bound: float | None = _bound()
    dac_rounding: Rounding = setting("nearest", checks.choice, options=ROUNDINGS)
    dac_function: ConverterFunction | None = setting(
        None, checks.function, arguments=("key", "values")
    )
    adc_bits: int | None = setting(None, checks.integer, at_least=2, at_most=MAX_BITS)
    adc_steps: int | None = setting(None, checks.integer, at_least=1)
    adc_bound: float | None = _bound()
    adc_rounding: Rounding = setting("nearest", checks.choice, options=ROUNDINGS)
    adc_function: ConverterFunction | None = setting(
        None, checks.function, arguments=("key", "values")
    )
    in_noise: float | None = _amount()
    in_asymmetry: float | None = continuous(None, at_most=1)
    out_noise: float | None = _amount()
    out_noise_variation: float | None = _amount()
    out_asymmetry: float | None = continuous(None, at_most=1)
    out_nonlinearity: float | None = _amount()
    out_nonlinearity_variation: float | None = _amount()
    slope_calibration: float | None = _amount()
    out_gain: float | None = continuous(None)
    read_noise: float | None = _amount()
    read_noise_kind: Literal["additive", "pcm"] = setting(
        "additive", checks.choice, options=("additive", "pcm")
    )
    ir_drop: float | None = _amount()
    wire_conductance: float = continuous(1 / 0.35 / 5e-6, above=0)  # 0.35 ohms, and 5 uS.
    offset_variation: float | None = _amount()
    series_resistance: float | None = _amount()
    reference_weight: float = continuous(0.0)
    two_pass: Literal["analog", "digital"] | None = setting(
        None, checks.choice, options=("analog", "digital")
    )
    bit_serial: Literal["analog", "digital"] | None = setting(
        None, checks.choice, options=("analog", "digital")
    )
    bits_per_pass: int = setting(1, checks.integer, at_least=1)
    polarity_variation: float | None = _amount()
    input_scaling: Scaling | None = setting(None, checks.choice, options=SCALINGS)
    max_input: float | None = continuous(None, above=0)
    assumed_max_weight: float = continuous(0.6, above=0)
    min_input_steps: float = setting(4.0, checks.number, above=0)
    bound_management: Literal["iterative", "worst_case"] | None = setting(
        None, checks.choice, options=("iterative", "worst_case")
    )
    max_rereads: int | None = setting(None, checks.integer, at_least=1, at_most=30)
    reread_negative: bool = setting(True, checks.flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, converter in (("dac", dac(self)), ("adc", adc(self))):
            ways = [f"{name}_{way}" for way in ("bits", "steps", "function")]
            first, second, *_ = [way for way in ways if getattr(self, way)] + ["", ""]
            if second:
                raise ValueError(
                    f"{second} is {getattr(self, second)}, but {first} is {getattr(self, first)};"
                    " set one of them to None"
                )
            for resolution in ways[:2]:
                self._refuse_idle(resolution, f"a finite {name}_bound", bool(converter.bound))
            self._refuse_idle(f"{name}_rounding", " or ".join(ways[:2]), bool(converter.steps))
        for name, needs in _NEEDS.items():
            is_present = any(getattr(self, other) is not None for other in needs)
            self._refuse_idle(name, " or ".join(needs), is_present)
        if self.bit_serial and not self.bits_per_pass < (self.dac_bits or 0) <= _MOST_SERIAL_BITS:
            raise ValueError(
                f"dac_bits is {self.dac_bits}, with its sign; for bit_serial use more than"
                f" bits_per_pass, {self.bits_per_pass}, and at most {_MOST_SERIAL_BITS}"
            )
        is_worst = "worst_case" in (self.input_scaling, self.bound_management)
        is_reduced = is_worst or bool(self.bound_management and not self.max_rereads)
        self._refuse_idle("bound_management", "a finite adc_bound", bool(self.adc_bound))
        self._refuse_idle("assumed_max_weight", "a 'worst_case' scaling or management", is_worst)
        self._refuse_idle(
            "min_input_steps",
            "DAC steps, and bound_management or a 'worst_case' scaling",
            is_reduced and bool(dac(self).steps),
        )
        if self.input_scaling == "worst_case":
            self._refuse_idle("input_scaling", "a finite adc_bound", bool(self.adc_bound))
        if self.input_scaling == "constant":
            self._refuse_idle("input_scaling", "max_input", bool(self.max_input))


_NEEDS = {
    "out_noise_variation": ["out_noise"],
    "out_nonlinearity_variation": ["out_nonlinearity"],
    "slope_calibration": ["out_nonlinearity", "series_resistance"],
    "read_noise_kind": ["read_noise"],
    "wire_conductance": ["ir_drop"],
    "reference_weight": ["offset_variation", "series_resistance"],
    "polarity_variation": ["two_pass"],
    "bit_serial": ["dac_bits"],
    "bits_per_pass": ["bit_serial"],
    "max_input": ["input_scaling"],
    "max_rereads": ["bound_management"],
    "reread_negative": ["bound_management"],
}
"""The fields that do nothing without one of some others, and are then refused."""
VARIATIONS = tuple(
    f"{name}_variation" for name in ("out_noise", "out_nonlinearity", "offset", "polarity")
)
"""The effects that are drawn once for each line or device, and so need a stored seed."""

# A new field is in neither of the next two lists, which is the safe choice.
_SIZE_KEEPING = (
    *("dac_bits", "dac_steps", "dac_rounding", "in_noise", "read_noise", "read_noise_kind"),
    *("adc_bits", "adc_steps", "adc_rounding", "adc_function", "out_noise", "out_noise_variation"),
    *("out_gain", "min_input_steps", "bound_management", "max_rereads", "reread_negative"),
)
"""The fields that leave the size of an ADC's mean input as it is."""
_PROPORTIONAL = (
    *_SIZE_KEEPING,
    *("input_scaling", "max_input", "assumed_max_weight", "dac_bound", "dac_function", "adc_bound"),
    *("two_pass", "bit_serial", "bits_per_pass", "ir_drop", "wire_conductance"),
)
"""The fields under which the mean reading of one driven line stays proportional to each weight.

IR drop counts among them, since one line's current is too small a load to matter.
"""
BEFORE_THE_ADC = tuple(f.name for f in dataclasses.fields(IO) if f.name not in _SIZE_KEEPING)
"""The fields whose change makes calibrated ADC ranges wrong."""


def dac(io: IO) -> Converter:
    """Return the input converter."""
    bound = 1.0 if io.dac_bound is None and io.input_scaling else io.dac_bound
    steps = steps_of(io.dac_bits) if io.dac_bits else io.dac_steps
    return Converter("dac", steps, bound, io.dac_rounding == "stochastic", io.dac_function)


def full_input(io: IO) -> float | np.ndarray | Array:
    """Return the DAC's bound, or 1 if it has none."""
    bound = dac(io).bound
    return 1 if bound is None else bound


def adc(io: IO) -> Converter:
    """Return the output converter."""
    steps = steps_of(io.adc_bits) if io.adc_bits else io.adc_steps
    return Converter("adc", steps, io.adc_bound, io.adc_rounding == "stochastic", io.adc_function)


def serial_passes(io: IO) -> int:
    """Return the bit-serial passes of one input, which is 1 without them."""
    return -(-(io.dac_bits - 1) // io.bits_per_pass) if io.bit_serial and io.dac_bits else 1


def most_reduction(io: IO) -> float:
    """Return the factor by which a full input can shrink before it is down to `min_input_steps`."""
    return (dac(io).steps or math.inf) / (2 * io.min_input_steps)


def rereads(io: IO) -> int:
    """Return how often a read that clips may be repeated."""
    if not io.bound_management:
        return 0
    if io.max_rereads:
        return io.max_rereads
    if most_reduction(io) < 1:
        return 0
    doublings = int(min(math.log2(most_reduction(io)) + 1, _DEFAULT_REREADS))
    return doublings + (io.bound_management == "worst_case")


def is_random(io: IO) -> bool:
    """Return whether a read draws random numbers."""
    is_drawn = any(c.is_stochastic or c.function for c in (dac(io), adc(io)))
    return is_drawn or bool(io.in_noise or io.out_noise or io.read_noise)


def is_varied(io: IO) -> bool:
    """Return whether the periphery has fixed variations from line to line, or device to device."""
    return any(is_on(getattr(io, name)) for name in VARIATIONS)


def distorts(io: IO) -> bool:
    """Return whether reading one driven line can give other than a multiple of its weights."""
    return not changed_fields(io).keys() <= set(_PROPORTIONAL)


def couples_lines(io: IO) -> bool:
    """Return whether a driven line's reading depends on the undriven lines, or on its place."""
    return is_on(io.in_noise) or is_on(io.ir_drop) or is_varied(io) or bool(io.dac_function)


def check_io(name: str, value: object) -> IO:
    """Return `value` if it is an `IO`."""
    return checks.instance(name, value, kind=IO, example="ja.IO(...)")

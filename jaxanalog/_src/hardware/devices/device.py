"""The settings that all devices share, and the methods that make a family of them."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, setting
from jaxanalog._src.hardware.devices.device_drift import Drift
from jaxanalog._src.hardware.devices.signatures import check_methods

Own = dict[str, Array]
"""Each device's own parameters and hidden states, by name."""

Shortcut = Literal["constant", "linear", "smooth"]


def amount(**limits: float) -> Any:
    """Declare a size that is off by default."""
    return setting(None, checks.number, at_least=0, **limits)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Device(Config, abc.ABC):
    """A kind of device. It has no variation or noise unless asked for.

    A family defines `response`, and if it needs them `parameters`, `hidden_states`, `advance`
    and `noise`. Each device draws its own parameters once, from standard normals `z1` to `z4`:

        step_up   = step |1 + step_variation z1 + asymmetry_variation z2 + min(asymmetry, 0)|
        step_down = step |1 + step_variation z1 - asymmetry_variation z2 - max(asymmetry, 0)|
        w_min     = w_min |1 + w_min_variation z3|
        w_max     = w_max |1 + w_max_variation z4|

    A pulse adds the response and its noise, and clips the result to the bounds. The model is that
    of Gokmen and Vlasov, Front. Neurosci. 10, 333 (2016), with the conventions of aihwkit 1.2.

    Attributes:
        step: The scale of one pulse's change, in weight units.
        w_min: The nominal lower bound, in weight units.
        w_max: The nominal upper bound, in weight units.
        asymmetry: The share by which down steps (if positive) or up steps (if negative) are
            smaller than `step`.
        step_variation: Device-to-device standard deviation of both steps, as a share of `step`.
        step_distribution: "log_normal" uses `exp(step_variation z1)` for `1 + step_variation z1`.
        asymmetry_variation: As `step_variation`, for the part that is opposite in the two steps.
        w_min_variation: Device-to-device standard deviation of `w_min`, as a share of it.
        w_max_variation: The same for `w_max`.
        allow_inverted: Drop the absolute values above, so that some devices step the wrong way.
            One whose bounds cross is stuck between them.
        cycle_noise: Pulse-to-pulse standard deviation of a step, as a share.
        cycle_noise_kind: A share of that pulse's own step if "proportional", and of `step_up` or
            `step_down` if "additive".
        write_noise: Standard deviation, in multiples of `step`, of an error that each write leaves
            on what is read. The next write replaces it, so it does not build up.
        write_noise_on_set: Whether setting the weights directly leaves that error too.
        stuck_fraction: The probability that a device is stuck at a value that no pulse changes.
        stuck_range: Stuck values are uniform within the device's bounds, and within
            `+-stuck_range` weight units if it is given.
        reference_offset: The mean of a fixed reference, in weight units. The weight is the
            device's value less its reference; the response and the bounds apply to the value.
        reference_variation: Device-to-device standard deviation of the reference, in weight units.
        subtract_symmetry_point: Add to the reference the value at which up and down steps cancel.
            A device that has none between its bounds is left as it is.
        symmetry_pairs: Estimate that value by this many pairs of pulses from 0, not exactly.
        reset_value: The weight that a reset gives, and towards which it decays.
        reset_variation: Its device-to-device standard deviation, in weight units.
        reset_adds_symmetry_point: Add a subtracted symmetry point to it, as aihwkit 1.2 does.
        reset_noise: Its reset-to-reset standard deviation, in weight units.
        lifetime: Each optimizer step takes `1 / lifetime` of the way to the reset value.
        lifetime_variation: Device-to-device standard deviation of `lifetime`, as a share of it.
        diffusion: Standard deviation added at each optimizer step, in weight units.
        diffusion_variation: Device-to-device standard deviation of `diffusion`, as a share of it.
        drift: How weights drift when `ja.probe.age` lets time pass.
    """

    step: float = setting(0.001, checks.number, above=0)
    w_min: float = setting(-1.0, checks.number)
    w_max: float = setting(1.0, checks.number)
    asymmetry: float = setting(0.0, checks.number, at_least=-1, at_most=1)
    step_variation: float | None = amount()
    step_distribution: Literal["normal", "log_normal"] = setting(
        "normal", checks.choice, options=("normal", "log_normal")
    )
    asymmetry_variation: float | None = amount()
    w_min_variation: float | None = amount()
    w_max_variation: float | None = amount()
    allow_inverted: bool = setting(False, checks.flag)
    cycle_noise: float | None = amount()
    cycle_noise_kind: Literal["proportional", "additive"] = setting(
        "proportional", checks.choice, options=("proportional", "additive")
    )
    write_noise: float | None = amount()
    write_noise_on_set: bool = setting(True, checks.flag)
    stuck_fraction: float | None = amount(at_most=1)
    stuck_range: float | None = amount()
    reference_offset: float = setting(0.0, checks.number)
    reference_variation: float | None = amount()
    subtract_symmetry_point: bool = setting(False, checks.flag)
    symmetry_pairs: int | None = setting(None, checks.integer, at_least=1, at_most=2**30)
    reset_value: float = setting(0.0, checks.number)
    reset_variation: float | None = amount()
    reset_adds_symmetry_point: bool = setting(False, checks.flag)
    reset_noise: float | None = amount()
    lifetime: float | None = setting(None, checks.number, above=0)
    lifetime_variation: float | None = amount()
    diffusion: float | None = amount()
    diffusion_variation: float | None = amount()
    drift: Drift | None = setting(None, checks.instance, kind=Drift, example="ja.devices.Drift()")

    shortcut: ClassVar[Shortcut | None] = None
    """A promise about how `response` and `noise` depend on `w`, which lets the fast engine take
    many pulses at once. Without one, or with hidden states, every pulse is replayed."""

    def __init_subclass__(cls) -> None:
        nearest = next(k for k in cls.__mro__ if {"shortcut", "response", "noise"} & vars(k).keys())
        if "shortcut" not in vars(nearest):
            cls.shortcut = None  # A parent's promise does not cover new equations.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.w_min >= self.w_max:
            raise ValueError(f"w_min is {self.w_min}; use a value below w_max, {self.w_max}")
        if self.w_min > 0 or self.w_max < 0:
            raise ValueError(
                f"w_min is {self.w_min} and w_max is {self.w_max}; weights are measured from a"
                " reference, so use a range that includes 0"
            )
        for name, needs in _NEEDS.items():
            self._refuse_idle(name, needs, getattr(self, needs) is not None)
        for name in ("symmetry_pairs", "reset_adds_symmetry_point"):
            self._refuse_idle(name, "subtract_symmetry_point", self.subtract_symmetry_point)
        spans_zero = self.w_min < 0 < self.w_max
        self._refuse_idle("subtract_symmetry_point", "w_min < 0 < w_max", spans_zero)
        if not type(self).__module__.startswith(f"{__package__}."):
            check_methods(self)
            checks.number(f"{type(self).__name__}.nominal_step", self.nominal_step, above=0)

    @abc.abstractmethod
    def response(self, w: Array, own: Own) -> tuple[Array, Array]:
        """Return the mean change of `w` under one up pulse, and under one down pulse.

        `own` holds `step_up`, `step_down`, `w_min`, `w_max`, and the family's parameters and
        hidden states. All arrays have one shape, and each element is a device.
        """

    def parameters(self, key: Array, shape: tuple[int, ...]) -> Own:
        """Draw the family's own fixed parameters, each an array of this shape."""
        return {}

    def hidden_states(self) -> dict[str, float]:
        """Return the initial value of each state that a device has besides its weight."""
        return {}

    def advance(self, w: Array, own: Own, is_up: Array) -> Own:
        """Return the hidden states after a pulse. `w` and `own` are those before it."""
        return {}

    def noise(self, w: Array, own: Own, step: Array, is_up: Array) -> Array:
        """Return the standard deviation of a pulse whose mean is `step`, over `cycle_noise`."""
        if self.cycle_noise_kind == "additive":
            return jnp.where(is_up, own["step_up"], own["step_down"])
        return step

    def _scattered(self, w: Array, own: Own, is_up: Array, normal: Array) -> Array:
        """Return a pulse's noise, with a variance of 1, for a standard normal draw."""
        return normal

    @property
    def nominal_step(self) -> float:
        """The change that algorithms expect of one pulse, when they work out how many to send."""
        return self.step


_NEEDS = {
    "step_distribution": "step_variation",
    "cycle_noise_kind": "cycle_noise",
    "write_noise_on_set": "write_noise",
    "stuck_range": "stuck_fraction",
    "lifetime_variation": "lifetime",
    "diffusion_variation": "diffusion",
}


def check_device(name: str, value: Any) -> Device:
    """Return `value` if it is a device."""
    example = "a device, such as ja.presets.gokmen_vlasov or ja.devices.SoftBounds()"
    return checks.instance(name, value, kind=Device, example=example)

"""Translating aihwkit's pulsed devices."""

import math
from collections.abc import Callable

from jaxanalog._src.hardware.devices.constant_step import ConstantStep
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.devices.device_drift import Drift
from jaxanalog._src.hardware.devices.exponential_step import ExponentialStep
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.hardware.devices.linear_step import LinearStep
from jaxanalog._src.hardware.devices.piecewise_step import PiecewiseStep
from jaxanalog._src.hardware.devices.power_step import PowerStep
from jaxanalog._src.hardware.devices.soft_bounds import SoftBounds
from jaxanalog._src.storage.aihwkit.section import Section, Settings

_MOST_PAIRS = 10_000
"""The most pairs of pulses by which aihwkit estimates a symmetry point."""
_EFFECT_SIZES = {
    "dw_min_dtod": "step_variation",
    "up_down_dtod": "asymmetry_variation",
    "w_min_dtod": "w_min_variation",
    "w_max_dtod": "w_max_variation",
    "dw_min_std": "cycle_noise",
    "write_noise_std": "write_noise",
    "corrupt_devices_prob": "stuck_fraction",
    "reference_std": "reference_variation",
    "reset_dtod": "reset_variation",
    "reset_std": "reset_noise",
    "lifetime": "lifetime",
    "diffusion": "diffusion",
}
"""aihwkit's name and jaxanalog's for each effect that a size of 0 switches off."""


def make_device(device: Section) -> Device:
    """Return the device of a section whose class is one of `DEVICES`."""
    device.ignore("construction_seed", "count_pulses")  # These belong to the algorithm.
    return DEVICES[device.kind](device)


def make_ideal(device: Section) -> Device:
    """Return a device that keeps only what aihwkit's floating-point weights have."""
    lifetime = device.number("lifetime", 0)
    return device.build(
        Ideal,
        diffusion=device.size("diffusion"),
        lifetime=lifetime if lifetime > 1 else None,
        reset_noise=device.size("reset_std"),
        drift=_drift(device) if "drift" in device else None,
    )


def _drift(device: Section) -> Drift | None:
    drift = device.inner("drift", "DriftParameter", "SimpleDriftParameter")
    if drift.number("nu") <= 0:
        return None
    ratio, w_offset = drift.number("wg_ratio", 1), drift.number("w_offset", 0)
    g_offset, log_unit = drift.number("g_offset", 0), drift.number("log_g0", 0)
    settings = {}
    if drift.size("nu_k"):
        settings["zero_conductance"] = w_offset - g_offset * ratio
        settings["unit_conductance"] = ratio * math.exp(min(log_unit, 700))
    return drift.build(
        Drift,
        exponent=drift["nu"],
        onset=drift["t_0"],
        rest=0.0 - g_offset * ratio - w_offset,
        exponent_variation=drift.size("nu_dtod"),
        exponent_noise=drift.size("nu_std"),
        exponent_slope=drift.size("nu_k"),
        noise=drift.size("w_noise_std"),
        tolerance=drift["reset_tol"],
        **settings,
    )


def _subtracts_symmetry_point(device: Section) -> bool:
    """Return whether aihwkit does so, which it does only if the range has 0 inside it."""
    is_asked = device.flag("subtract_symmetry_point", False)
    return is_asked and device.number("w_min") < 0 < device.number("w_max")


def _common_settings(device: Section) -> Settings:
    """Return the settings that every pulsed device has, but for its step and its range."""
    if device["perfect_bias"]:
        device.refuse("perfect_bias", "give the bias a device of its own with optax.partition")
    sizes = {ours: device.size(theirs) for theirs, ours in _EFFECT_SIZES.items()}
    distribution = "log_normal" if device["dw_min_dtod_log_normal"] else "normal"
    noise_kind = "proportional" if device.flag("mult_noise", True) else "additive"
    # A device refuses a setting that refines an effect which is off.
    refinements: dict[str, Settings] = {
        "step_variation": {"step_distribution": distribution},
        "cycle_noise": {"cycle_noise_kind": noise_kind},
        "write_noise": {"write_noise_on_set": device.get("apply_write_noise_on_set")},
        "stuck_fraction": {"stuck_range": abs(device.number("corrupt_devices_range"))},
        "lifetime": {"lifetime_variation": device.size("lifetime_dtod")},
        "diffusion": {"diffusion_variation": device.size("diffusion_dtod")},
    }
    settings: Settings = {
        **sizes,
        "allow_inverted": not device["enforce_consistency"],
        "reference_offset": device.get("reference_mean", 0.0),
        "subtract_symmetry_point": _subtracts_symmetry_point(device),
        "reset_adds_symmetry_point": _subtracts_symmetry_point(device),
        "reset_value": device["reset"],
        "drift": _drift(device),
    }
    for effect, refinement in refinements.items():
        if sizes[effect]:
            settings |= refinement
    return settings


def _step_and_range(device: Section) -> Settings:
    names = {"step": "dw_min", "w_min": "w_min", "w_max": "w_max", "asymmetry": "up_down"}
    if "p_max" not in device:
        return {ours: device[theirs] for ours, theirs in names.items()}
    device.ignore_all()  # Only these four are still unread, and aihwkit works them out too.
    ramp = device.build(
        SoftBounds.from_pulse_count,
        pulses=device["p_max"],
        rate=device["alpha"],
        low=device["range_min"],
        high=device["range_max"],
    )
    return {name: getattr(ramp, name) for name in names}


def _make(family: type[Device], device: Section, **settings: object) -> Device:
    """Return a device from the settings of its family, and those that all families have."""
    return device.build(family, **_common_settings(device), **_step_and_range(device), **settings)


def _reversal(device: Section) -> Settings:
    """Return the settings of a step that grows towards its bound, or none if neither does."""
    settings = {name: device[name] for name in ("reverse_up", "reverse_down")}
    margin = device["reverse_offset"]
    return settings | {"reverse_margin": margin} if any(settings.values()) else {}


def _linear(device: Section) -> Device:
    may_grow = device["allow_increasing"]
    up, down = device.number("gamma_up"), device.number("gamma_down")
    return _make(
        LinearStep,
        device,
        slope_up=up if may_grow else abs(up),
        slope_down=down if may_grow else abs(down),
        slope_up_variation=device.size("gamma_up_dtod"),
        slope_down_variation=device.size("gamma_down_dtod"),
        allow_growing=may_grow,
        slope_bounds="nominal" if device["mean_bound_reference"] else "own",
        **_reversal(device),
    )


def _soft_bounds(device: Section) -> Device:
    reversal = _reversal(device)
    if not reversal and device["enforce_consistency"]:
        return _make(SoftBounds, device)
    # Where a bound has the wrong sign, aihwkit behaves as `LinearStep` does, not as `SoftBounds`.
    slopes = {"slope_up": 1.0, "slope_down": 1.0, "slope_bounds": "own"}
    return _make(LinearStep, device, **slopes, **reversal)


def _soft_bounds_reference(device: Section) -> Device:
    slopes = {f"slope_{way}_variation": device.size(f"slope_{way}_dtod") for way in ("up", "down")}
    return _make(SoftBounds, device, **slopes)


def _exponential(device: Section) -> Device:
    noise = {
        "noise_floor": device.size("dw_min_std_add"),
        "noise_slope": device.size("dw_min_std_slope"),
    }
    return _make(
        ExponentialStep,
        device,
        amplitude_up=device["A_up"],
        amplitude_down=device["A_down"],
        steepness_up=device["gamma_up"],
        steepness_down=device["gamma_down"],
        stretch=device["a"],
        shift=device["b"],
        **noise if device["dw_min_std"] else {},
    )


def _power(device: Section) -> Device:
    pairs = device.integer("n_estimation_steps", 0)
    span = device.number("w_max") - device.number("w_min")
    if pairs <= 0 and 10 * span > _MOST_PAIRS * device.number("dw_min"):
        pairs = _MOST_PAIRS  # Below this limit aihwkit's own estimate converges.
    return _make(
        PowerStep,
        device,
        power=device["pow_gamma"],
        power_asymmetry=device["pow_up_down"],
        power_variation=device.size("pow_gamma_dtod"),
        power_asymmetry_variation=device.size("pow_up_down_dtod"),
        symmetry_pairs=pairs if pairs > 0 and _subtracts_symmetry_point(device) else None,
    )


def _piecewise(device: Section) -> Device:
    tables = {"table_up": device["piecewise_up"], "table_down": device["piecewise_down"]}
    return _make(PiecewiseStep, device, **tables)


DEVICES: dict[str, Callable[[Section], Device]] = {
    "IdealDevice": make_ideal,
    "FloatingPointDevice": make_ideal,
    "ConstantStepDevice": lambda device: _make(ConstantStep, device),
    "LinearStepDevice": _linear,
    "SoftBoundsDevice": _soft_bounds,
    "SoftBoundsPmaxDevice": _soft_bounds,
    "SoftBoundsReferenceDevice": _soft_bounds_reference,
    "ExpStepDevice": _exponential,
    "PowStepDevice": _power,
    "PowStepReferenceDevice": _power,
    "PiecewiseStepDevice": _piecewise,
}
"""The function that translates each of aihwkit's device classes."""

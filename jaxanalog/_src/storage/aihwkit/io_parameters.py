"""Translating the periphery and the pulse trains."""

import math
from typing import Any

from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read.converters.io_config import IO, rereads
from jaxanalog._src.storage.aihwkit.section import Section
from jaxanalog._src.write.pulses.pulse_config import WITHOUT_PULSES, Pulses

_SCHEMES = {
    # The two stochastic kinds differ only in how aihwkit stores the same pulses.
    "STOCHASTIC_COMPRESSED": "stochastic",
    "STOCHASTIC": "stochastic",
    "MEAN_COUNT": "mean_count",
    "DETERMINISTIC_IMPLICIT": "implicit",
    "NONE_WITH_DEVICE": "none",
    "NONE": "floating_point",
}
_SCALINGS = {
    "NONE": None,
    "ABS_MAX": "abs_max",
    "MAX": "max",
    "AVERAGE_ABS_MAX": "mean_abs_max",
    "CONSTANT": "constant",
    "ABS_MAX_NP_SUM": "worst_case",
}
_MANAGEMENTS = {"NONE": None, "ITERATIVE": "iterative", "ITERATIVE_WORST_CASE": "worst_case"}
_PASSES = {
    "ONE_PASS": None,
    "IDEAL": None,
    "POS_NEG_SEPARATE": "analog",
    "POS_NEG_SEPARATE_DIGITAL_SUM": "digital",
}
_READ_NOISES = {"NONE": None, "ADDITIVE_CONSTANT": "additive", "PCM_READ": "pcm"}


def make_io(
    parent: Section, field: str, *, rereads_apply: bool = True, scaling_applies: bool = True
) -> IO:
    """Return one direction of reading. aihwkit switches the management off for some reads."""
    io = parent.inner(field, "IOParameters")
    io.ignore_all()  # Each field below applies only under some of the others.
    settings = {"out_gain": None if io["out_scale"] == 1 else io["out_scale"]}
    if io["is_perfect"] or io["mv_type"] == "IDEAL":
        return io.build(IO, **settings)
    settings |= _converter(io, "inp", "dac") | _converter(io, "out", "adc") | _analog(io)
    scaling = io.option("noise_management", _SCALINGS) if scaling_applies else None
    management = None
    if rereads_apply and "adc_bound" in settings:
        management = io.option("bound_management", _MANAGEMENTS)
    if management == "worst_case" and scaling in (None, "worst_case"):
        management = "iterative"  # aihwkit then has no new scale to try.

    # The input is halved again while the factor so far is within both limits.
    steps = _steps(io, "inp") if "dac_bound" in settings else None
    limit = min(io["max_bm_factor"], io["max_bm_res"] * (steps or math.inf) / 2)
    management = management if limit >= 1 else None
    if management:
        settings |= {
            "bound_management": management,
            "reread_negative": io["bm_test_negative_bound"],
        }
    largest = io["nm_thres"] if io["nm_thres"] > 0 else None
    if scaling == "constant":
        largest = largest or 1.0
        scaling = None if largest == 1 and management != "worst_case" else scaling
    if scaling:
        settings |= {
            "input_scaling": scaling,
            "max_input": None if scaling == "mean_abs_max" else largest,
        }
    if "worst_case" in (scaling, management) and steps and io["max_bm_res"] > 0:
        settings["min_input_steps"] = 1 / io["max_bm_res"]
    result = io.build(IO, **settings)
    count = management and min(int(math.log2(limit)) + 1 + (management == "worst_case"), 30)
    return result if rereads(result) == (count or 0) else result.replace(max_rereads=count)


def _analog(io: Section) -> dict[str, Any]:
    """Return the effects between the converters."""
    if io["out_asymmetry"] < 0:
        io.refuse("out_asymmetry", "aihwkit ignores a negative one; set tile.forward's afterwards")
    settings: dict[str, Any] = {ours: io.size(theirs) for theirs, ours in _SIZES.items()}
    settings["two_pass"], kind = (
        io.option("mv_type", _PASSES),
        io.option("w_noise_type", _READ_NOISES),
    )
    if kind and io["w_noise"]:
        settings |= {"read_noise": io["w_noise"], "read_noise_kind": kind}
    dependent = {  # Ours, what it needs, and its value.
        "out_noise_variation": (["out_noise"], io.size("out_noise_std")),
        "out_nonlinearity_variation": (["out_nonlinearity"], io.size("out_nonlinearity_std")),
        "slope_calibration": (
            ["out_nonlinearity", "series_resistance"],
            io.size("slope_calibration"),
        ),
        "wire_conductance": (["ir_drop"], io["ir_drop_g_ratio"]),
        "reference_weight": (["offset_variation", "series_resistance"], 0.0 - io["v_offset_w_min"]),
        "polarity_variation": (["two_pass"], io.size("w_read_asymmetry_dtod")),
    }
    return settings | {
        name: value for name, (needs, value) in dependent.items() if any(map(settings.get, needs))
    }


_SIZES = {
    "inp_noise": "in_noise",
    "inp_asymmetry": "in_asymmetry",
    "v_offset_std": "offset_variation",
    "r_series": "series_resistance",
    **{name: name for name in ("out_noise", "out_asymmetry", "out_nonlinearity", "ir_drop")},
}


def _steps(io: Section, side: str) -> int | None:
    resolution = io[f"{side}_res"]
    if resolution <= 0:
        return None
    steps = max(resolution, 1 / resolution)
    if not math.isclose(steps, round(steps), rel_tol=1e-3):
        io.refuse(f"{side}_res", f"use a whole number of steps, such as {round(steps)}")
    return round(steps)


def _converter(io: Section, side: str, ours: str) -> dict[str, Any]:
    if io[f"{side}_bound"] <= 0:  # The step is a share of the bound, so it is off too.
        return {}
    settings = {f"{ours}_bound": io[f"{side}_bound"]}
    if steps := _steps(io, side):
        bits = (steps + 2).bit_length() - 1
        settings |= {f"{ours}_bits": bits} if 2**bits == steps + 2 else {f"{ours}_steps": steps}
        settings[f"{ours}_rounding"] = "stochastic" if io[f"{side}_sto_round"] else "nearest"
    return settings


def is_plain(device: Any) -> bool:
    """Return whether aihwkit keeps nothing but the weights for a device or cell."""
    return isinstance(device, Device) and not device.write_noise


def make_pulses(
    parent: Section, field: str, *, always_managed: bool = False, is_plain: bool = True
) -> Pulses:
    """Return the settings of an update. `is_plain` describes what it writes."""
    update = parent.inner(field, "UpdateParameters")
    scheme = update.option("pulse_type", _SCHEMES)
    update.ignore_all()  # Each field below applies only under some of the others.
    if scheme in WITHOUT_PULSES:
        if not is_plain:
            update.refuse("pulse_type", "aihwkit then bypasses this device; use a type with pulses")
        return update.build(Pulses, scheme=scheme, max_length=update["desired_bl"])
    shortens = always_managed or update["update_bl_management"]
    rescales = shortens or update["update_management"]
    fields = ("x_res_implicit", "d_res_implicit") if scheme == "implicit" else ("res", "res")
    x_step, d_step = (update[name] if update[name] > 0 else None for name in fields)
    return update.build(
        Pulses,
        scheme=scheme,
        max_length=update["desired_bl"],
        update_management=rescales,
        length_management=shortens,
        error_weight=update["um_grad_scale"] if rescales else 1.0,
        grow_length=not update["fixed_bl"] and not shortens,
        input_resolution=x_step,
        error_resolution=d_step,
        rounding="stochastic" if update["sto_round"] and (x_step or d_step) else "nearest",
    )

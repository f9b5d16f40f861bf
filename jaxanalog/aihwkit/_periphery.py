"""Translating the periphery, the mapping onto tiles, and the pulse trains."""

import math
from typing import Any

from jaxanalog._pulses.config import WITHOUT_PULSES, Pulses
from jaxanalog._reads.config import IO, rereads
from jaxanalog.aihwkit._section import Section
from jaxanalog.devices import Device
from jaxanalog.tile._settings import TileConfig

_SCHEMES = {
    # The two stochastic kinds differ only in how aihwkit stores the same pulses.
    "STOCHASTIC_COMPRESSED": "stochastic",
    "STOCHASTIC": "stochastic",
    "MEAN_COUNT": "mean_count",
    "DETERMINISTIC_IMPLICIT": "implicit",
    "NONE_WITH_DEVICE": "none",
    "NONE": "floating_point",
}


def make_tile(config: Section) -> TileConfig:
    """Return the tile of a whole config."""
    pre_post = config.inner("pre_post", "PrePostProcessingParameter")
    input_range = pre_post.inner("input_range", "InputRangeParameter")
    input_range.ignore_all(but=["enable"])
    input_range.build(dict)
    mapping = config.inner("mapping", "MappingParameter")
    mapping.ignore(
        "weight_scaling_columnwise", "weight_scaling_lr_compensation", "out_scaling_columnwise"
    )
    reads = {}
    if "forward" in config:
        reads["forward"] = make_io(config, "forward")
        reads["backward"] = make_io(config, "backward", rereads_apply=False)
    return mapping.build(
        TileConfig,
        max_inputs=mapping.size("max_input_size"),
        max_outputs=mapping.size("max_output_size"),
        analog_bias=not mapping["digital_bias"],
        **reads,
    )


def make_io(
    parent: Section, field: str, *, rereads_apply: bool = True, scaling_applies: bool = True
) -> IO:
    """Return one direction of reading. aihwkit switches the management off for some reads."""
    io = parent.inner(field, "IOParameters")
    if io["is_perfect"] or io.option("mv_type", {"ONE_PASS": False, "IDEAL": True}):
        io.ignore_all(but=["out_scale"])
        return io.build(IO)
    io.ignore("ir_drop_g_ratio", "v_offset_w_min")
    if not io.option("w_noise_type", {"NONE": False} if io["w_noise"] else {io["w_noise_type"]: 0}):
        io.ignore("w_noise")
    settings = _converter(io, "inp", "dac") | _converter(io, "out", "adc")
    settings |= {"in_noise": io.size("inp_noise"), "out_noise": io.size("out_noise")}
    if scaling_applies and io.option("noise_management", {"NONE": False, "ABS_MAX": True}):
        settings["input_scaling"] = "abs_max"
    else:
        io.ignore("noise_management", "nm_thres")
    may_reread = rereads_apply and "adc_bound" in settings
    if not (may_reread and io.option("bound_management", {"NONE": False, "ITERATIVE": True})):
        io.ignore("bound_management", "max_bm_factor", "max_bm_res", "bm_test_negative_bound")
        return io.build(IO, **settings)

    # The input is halved again while the factor so far is within both limits.
    steps = _steps(io, "inp") if "dac_bound" in settings else None
    limit = min(io["max_bm_factor"], io["max_bm_res"] * (steps or math.inf) / 2)
    count = min(int(math.log2(limit)) + 1, 30) if limit >= 1 else 0
    if not count:
        return io.build(IO, **settings)
    result = io.build(IO, bound_management="iterative", **settings)
    return result if rereads(result) == count else result.replace(max_rereads=count)


def _steps(io: Section, side: str) -> int | None:
    resolution = io[f"{side}_res"]
    if resolution <= 0:
        return None
    steps = max(resolution, 1 / resolution)
    if not math.isclose(steps, round(steps), rel_tol=1e-3):
        io.refuse(f"{side}_res", f"use a whole number of steps, such as {round(steps)}")
    return round(steps)


def _converter(io: Section, side: str, ours: str) -> dict[str, Any]:
    io.ignore(f"{side}_sto_round")
    if io[f"{side}_bound"] <= 0:  # The step is a share of the bound, so it is off too.
        io.ignore(f"{side}_res")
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

"""Translating the parameters of aihwkit's tiles: the mapping, the periphery and the pulses."""

import math

from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.read.input_ranges import InputRange
from jaxanalog._src.read.io_config import IO, rereads
from jaxanalog._src.read.tile_config import TileConfig
from jaxanalog._src.read.weight_scales import WeightScaling
from jaxanalog._src.storage.aihwkit.section import Section, Settings
from jaxanalog._src.write.cells.cell import Cell
from jaxanalog._src.write.pulses.pulse_config import WITHOUT_PULSES, Pulses

# Each table has aihwkit's name on the left, and jaxanalog's on the right.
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
_EFFECT_SIZES = {
    "inp_noise": "in_noise",
    "inp_asymmetry": "in_asymmetry",
    "v_offset_std": "offset_variation",
    "r_series": "series_resistance",
    **{name: name for name in ("out_noise", "out_asymmetry", "out_nonlinearity", "ir_drop")},
}


def make_tile(config: Section) -> TileConfig:
    """Return the `TileConfig` of a whole aihwkit config."""
    mapping, forward, backward = config.inner("mapping", "MappingParameter"), IO(), IO()
    if "forward" in config:
        forward = make_io(config, "forward")
        backward = make_io(config, "backward", rereads_apply=False)
    is_managed = bool(forward.input_scaling or forward.bound_management)
    clips_outputs = bool(forward.adc_bound) and not is_managed
    pre_post = config.inner("pre_post", "PrePostProcessingParameter")
    weight_scale_per = "column" if mapping.flag("weight_scaling_columnwise") else "tile"
    out_scale_per = "column" if mapping.flag("out_scaling_columnwise") else "tile"
    scaling = None
    if (omega := mapping.number("weight_scaling_omega")) > 0:
        scaling = WeightScaling().replace(fraction=omega, per=weight_scale_per)
    # The compensation moves a factor from the errors to the rate. SGD's managed pulse trains
    # depend only on their product.
    if not scaling or _is_managed_sgd(config):
        mapping.ignore("weight_scaling_lr_compensation")
    input_range = pre_post.inner("input_range", "InputRangeParameter")
    return mapping.build(
        TileConfig,
        forward=forward,
        backward=backward,
        max_inputs=mapping.size("max_input_size"),
        max_outputs=mapping.size("max_output_size"),
        analog_bias=not mapping["digital_bias"],
        weight_scaling=scaling,
        out_scale=out_scale_per if mapping["learn_out_scaling"] else None,
        input_range=_input_range(input_range, clips_outputs),
        block_clipped_errors=clips_outputs,
    )


def _is_managed_sgd(config: Section) -> bool:
    if config.kind != "SingleRPUConfig":
        return False
    update = config.inner("update", "UpdateParameters")
    return update.flag("update_management") or update.flag("update_bl_management")


def _input_range(limits: Section, clips_outputs: bool) -> InputRange | None:
    """Translate an `InputRangeParameter`. `clips_outputs` means an unmanaged ADC bound."""
    limits.ignore_all()
    if not limits["enable"]:
        return None
    settings: Settings = {"initial": abs(limits.number("init_value"))}
    if limits.number("init_from_data") > 0:
        settings |= {"warm_up": limits["init_from_data"], "sigmas": limits["init_std_alpha"]}
    if limits["manage_output_clipping"] and not clips_outputs:
        limits.refuse("manage_output_clipping", "switch noise and bound management off")
    if limits["learn_input_range"]:
        settings |= {
            "learned": True,
            "relative_gradient": limits["gradient_relative"],
            "gradient_scale": limits["gradient_scale"] if limits["gradient_relative"] else 1.0,
            "decay": max(limits.number("decay"), 0),
            "min_inside": limits["input_min_percentage"],
        }
        if limits["manage_output_clipping"]:
            settings["min_unclipped"] = limits["output_min_percentage"]
    return limits.build(InputRange, **settings)


def make_io(
    parent: Section, field: str, *, rereads_apply: bool = True, scaling_applies: bool = True
) -> IO:
    """Translate the `IOParameters` in `parent[field]`: the periphery of one direction of reading.

    Args:
        parent: The section that holds the parameters.
        field: Their name in it.
        rereads_apply: False for the reads in which aihwkit switches bound management off.
        scaling_applies: False for the reads in which aihwkit switches noise management off.
    """
    io = parent.inner(field, "IOParameters")
    io.ignore_all()
    settings: Settings = {"out_gain": None if io["out_scale"] == 1 else io["out_scale"]}
    if io["is_perfect"] or io["mv_type"] == "IDEAL":
        return io.build(IO, **settings)
    settings |= _converter(io, "inp", "dac") | _converter(io, "out", "adc") | _analog_effects(io)
    scaling = io.option("noise_management", _SCALINGS) if scaling_applies else None
    management = None
    if rereads_apply and "adc_bound" in settings:
        management = io.option("bound_management", _MANAGEMENTS)
    if management == "worst_case" and scaling in (None, "worst_case"):
        management = "iterative"  # aihwkit then has no new scale to try.

    # aihwkit halves the input again while the factor so far is within both of its limits.
    steps = _steps(io, "inp") if "dac_bound" in settings else None
    resolution = io.number("max_bm_res")
    max_factor = min(io.number("max_bm_factor"), resolution * (steps or math.inf) / 2)
    management = management if max_factor >= 1 else None
    n_rereads = 0
    if management:
        settings["bound_management"] = management
        settings["reread_negative"] = io["bm_test_negative_bound"]
        n_rereads = min(int(math.log2(max_factor)) + 1 + (management == "worst_case"), 30)

    max_input = io.positive("nm_thres")
    if scaling == "constant":
        max_input = max_input or 1.0
        scaling = None if max_input == 1 and management != "worst_case" else scaling
    if scaling:
        settings["input_scaling"] = scaling
        settings["max_input"] = None if scaling == "mean_abs_max" else max_input
    if "worst_case" in (scaling, management) and steps and resolution > 0:
        settings["min_input_steps"] = 1 / resolution
    result = io.build(IO, **settings)
    if rereads(result) == n_rereads:
        return result
    return result.replace(max_rereads=n_rereads or None)


def _analog_effects(io: Section) -> Settings:
    """Return the settings of the effects between the DAC and the ADC."""
    if io.number("out_asymmetry") < 0:
        io.refuse("out_asymmetry", "aihwkit ignores a negative one; set tile.forward's afterwards")
    settings: Settings = {ours: io.size(theirs) for theirs, ours in _EFFECT_SIZES.items()}
    settings["two_pass"] = io.option("mv_type", _PASSES)
    if (kind := io.option("w_noise_type", _READ_NOISES)) and io["w_noise"]:
        settings |= {"read_noise": io["w_noise"], "read_noise_kind": kind}

    # `IO` refuses a setting that refines an effect which is off, so each of these waits for it.
    if settings["out_noise"]:
        settings["out_noise_variation"] = io.size("out_noise_std")
    if settings["out_nonlinearity"]:
        settings["out_nonlinearity_variation"] = io.size("out_nonlinearity_std")
    if settings["out_nonlinearity"] or settings["series_resistance"]:
        settings["slope_calibration"] = io.size("slope_calibration")
    if settings["ir_drop"]:
        settings["wire_conductance"] = io["ir_drop_g_ratio"]
    if settings["offset_variation"] or settings["series_resistance"]:
        settings["reference_weight"] = 0.0 - io.number("v_offset_w_min")
    if settings["two_pass"]:
        settings["polarity_variation"] = io.size("w_read_asymmetry_dtod")
    return settings


def _steps(io: Section, side: str) -> int | None:
    """Return the steps of the converter on the "inp" or "out" side, or None if it is exact."""
    if (resolution := io.positive(f"{side}_res")) is None:
        return None
    steps = max(resolution, 1 / resolution)  # aihwkit takes the number of steps, or its inverse.
    if not math.isclose(steps, round(steps), rel_tol=1e-3):
        io.refuse(f"{side}_res", f"use a whole number of steps, such as {round(steps)}")
    return round(steps)


def _converter(io: Section, side: str, name: str) -> Settings:
    """Return the settings of the "dac" or "adc", from aihwkit's "inp" or "out" side."""
    if (bound := io.positive(f"{side}_bound")) is None:
        return {}  # The step is a share of the bound, so the rounding is off too.
    settings: Settings = {f"{name}_bound": bound}
    if steps := _steps(io, side):
        bits = (steps + 2).bit_length() - 1
        settings |= {f"{name}_bits": bits} if 2**bits == steps + 2 else {f"{name}_steps": steps}
        settings[f"{name}_rounding"] = "stochastic" if io[f"{side}_sto_round"] else "nearest"
    return settings


def has_only_weights(device: Device | Cell) -> bool:
    """Return whether aihwkit keeps nothing but the weights for a device or cell."""
    return isinstance(device, Device) and not device.write_noise


def make_pulses(
    parent: Section, field: str, *, always_managed: bool = False, needs_pulses: bool = False
) -> Pulses:
    """Translate the `UpdateParameters` in `parent[field]`.

    Args:
        parent: The section that holds the parameters.
        field: Their name in it.
        always_managed: Whether aihwkit manages the trains' length here, whatever the fields say.
        needs_pulses: Whether the target has state besides its weights. An update without pulses
            bypasses that state in aihwkit, and is then refused.
    """
    update = parent.inner(field, "UpdateParameters")
    scheme = update.option("pulse_type", _SCHEMES)
    update.ignore_all()
    if scheme in WITHOUT_PULSES:
        if needs_pulses:
            update.refuse("pulse_type", "aihwkit then bypasses this device; use a type with pulses")
        return update.build(Pulses, scheme=scheme, max_length=update["desired_bl"])
    shortens = always_managed or update.flag("update_bl_management")
    rescales = shortens or update.flag("update_management")
    fields = ("x_res_implicit", "d_res_implicit") if scheme == "implicit" else ("res", "res")
    input_step, error_step = (update.positive(name) for name in fields)
    return update.build(
        Pulses,
        scheme=scheme,
        max_length=update["desired_bl"],
        update_management=rescales,
        length_management=shortens,
        error_weight=update["um_grad_scale"] if rescales else 1.0,
        grow_length=not update["fixed_bl"] and not shortens,
        input_resolution=input_step,
        error_resolution=error_step,
        rounding="stochastic" if update["sto_round"] and (input_step or error_step) else "nearest",
    )

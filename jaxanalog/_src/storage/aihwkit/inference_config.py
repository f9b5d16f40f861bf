"""Translating what aihwkit's `InferenceRPUConfig` adds to a tile.

Its weight modifier, clipping and remapping become hardware-aware training. Its noise model,
conductance converter and drift compensation become a memory.
"""

import math
from collections.abc import Callable, Mapping

from jaxanalog._src.base import checks
from jaxanalog._src.hardware.memories.cmo import PROGRAMMING_NOISE, CMOReRAM
from jaxanalog._src.hardware.memories.conductance_mappings import Pairs, Table
from jaxanalog._src.hardware.memories.hermes import FITS, Hermes
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.hardware.memories.pcm import PCM, DriftTable
from jaxanalog._src.hardware.memories.state_independent import StateIndependent
from jaxanalog._src.hardware.memories.wan import WanReRAM
from jaxanalog._src.read.tile_config import TileConfig
from jaxanalog._src.read.weight_noise import WeightNoise
from jaxanalog._src.read.weight_scales import WeightScaling
from jaxanalog._src.storage.aihwkit.section import Section, Settings
from jaxanalog._src.write.optim.hardware_aware import Constraints

_MODIFIERS = {
    "NONE": (),
    "COPY": (),
    "DROP_CONNECT": (),
    "DISCRETIZE": ("step",),
    "DOREFA": ("step", "dorefa"),
    "ADD_NORMAL": ("additive",),
    "DISCRETIZE_ADD_NORMAL": ("step", "additive"),
    "MULT_NORMAL": ("multiplicative",),
    "POLY": ("polynomial",),
    "PROG_NOISE": ("polynomial", "keep_sign"),
}
"""The settings of `WeightNoise` that each type of weight modifier uses, besides `drop`."""
_REMAPS = {"NONE": None, "LAYERWISE_SYMMETRIC": "tile", "CHANNELWISE_SYMMETRIC": "column"}
_CLIPS = {
    "NONE": None,
    "FIXED_VALUE": "fixed",
    "LAYER_GAUSSIAN": "sigmas",
    "AVERAGE_CHANNEL_MAX": "mean",
}
_COMPENSATIONS = {
    "GlobalDriftCompensation": "global",
    "GlobalDriftCompensationWithExactReference": "exact_reference",
    "PerColumnDriftCompensation": "per_column",
}
_CONVERTERS = tuple(f"{kind}PairConductanceConverter" for kind in ("Single", "Dual", "N", "Custom"))


def make_inference(config: Section, tile: TileConfig) -> tuple[TileConfig, Constraints, Memory]:
    """Return an inference config's tile, with its weight noise, its constraints and its memory."""
    scaling, remapping = tile.weight_scaling, _remapping(config, tile)
    remap: bool | WeightScaling = remapping or not scaling
    if remapping and scaling in (None, remapping):
        scaling, remap = scaling or remapping.replace(initial=1.0), True
    noise = _weight_noise(config.inner("modifier", "WeightModifierParameter"), tile)
    tile = tile.replace(weight_scaling=scaling, weight_noise=noise)
    # aihwkit programs the largest weight at the top of the range, whatever its scale.
    fills_anyway = not scaling or (scaling == WeightScaling(per=scaling.per) and remap is True)
    memory = _memory(config, fill_range=not fills_anyway)
    if scaling and memory.mapping.is_centred:
        memory = memory.replace(fill_range=True)
    return tile, _constraints(config.inner("clip", "WeightClipParameter"), remap), memory


def _remapping(config: Section, tile: TileConfig) -> WeightScaling | None:
    """Return the weight scales that aihwkit sets after each step, or None if it keeps them."""
    remap = config.inner("remap", "WeightRemapParameter")
    remap.ignore_all()
    if (per := remap.option("type", _REMAPS)) is None:
        return None
    if per == "tile" and tile.weight_scaling and tile.weight_scaling.per == "column":
        remap.refuse("type", "it would keep the columns' first scales; use CHANNELWISE_SYMMETRIC")
    settings = {"fraction": remap["remapped_wmax"], "per": per}
    if per == "column" and (max_ratio := remap.positive("max_scale_range")):
        settings |= {"max_ratio": max_ratio, "ratio_floor": remap.size("max_scale_ref")}
    return remap.build(WeightScaling, **settings)


def _constraints(clip: Section, remap: bool | WeightScaling) -> Constraints:
    clip.ignore_all()
    kind = clip.option("type", _CLIPS)
    settings: Settings = {"max_weight": clip.positive("fixed_value")} if kind else {}
    if kind == "mean":
        settings |= {"mean_column_max": True, "per": "tile"}
    if kind == "sigmas":
        settings |= {"sigmas": clip["sigma"], "per": "tile"}
    return clip.build(Constraints, remap=remap, **settings)


def _weight_noise(modifier: Section, tile: TileConfig) -> WeightNoise | None:
    used = modifier.option("type", _MODIFIERS)
    modifier.ignore_all()
    std, step = max(modifier.number("std_dev"), 0), max(modifier.number("res"), 0)
    full_scale = None if modifier["rel_to_actual_wmax"] else modifier.number("assumed_wmax")
    unit = modifier.number("g_max") if "keep_sign" in used else 1
    if unit <= 0:
        modifier.refuse("g_max", "use a positive value")
    values = {
        "step": step,
        "dorefa": step and abs(modifier.number("dorefa_clip")),
        "additive": std,
        "multiplicative": std * (full_scale or 1),
        "polynomial": std and [std * value / unit for value in modifier.numbers("coeffs")],
        "keep_sign": bool(std and modifier["coeffs"]),
    }
    settings: Settings = {name: values[name] for name in used if values[name]}
    if settings.keys() & {"step", "additive", "polynomial"}:
        settings["full_scale"] = full_scale
    if "step" in settings and modifier["sto_round"]:
        settings["rounding"] = "stochastic"
    if modifier.number("pdrop") > 0 and modifier["type"] != "NONE":
        settings["drop"] = modifier["pdrop"]
    if not settings:
        return None
    if modifier["copy_last_column"] and not tile.analog_bias:
        remedy = "it spares an analog bias; set mapping.digital_bias=False"
        modifier.refuse("copy_last_column", remedy)
    is_random = bool(settings.keys() - {"step", "dorefa", "full_scale"})
    return modifier.build(
        WeightNoise,
        per_sample=modifier["per_batch_sample"] and is_random,
        in_evaluation=modifier["enable_during_test"],
        spare_bias=modifier["copy_last_column"],
        **settings,
    )


def _memory(config: Section, *, fill_range: bool) -> Memory:
    compensation = None
    if config["drift_compensation"] is not None:
        compensation = _COMPENSATIONS[config.inner("drift_compensation", *_COMPENSATIONS).kind]
    model = config.inner("noise_model", *_NOISE_MODELS)
    kind, settings = _NOISE_MODELS[model.kind](model)
    if compensation:
        settings["compensation_reads"] = "single"
    return model.build(kind, **settings, compensation=compensation, fill_range=fill_range)


# The noise models' fields mostly default to None, so `Section` has not checked their types.


def _number_or(section: Section, field: str, otherwise: float) -> float:
    value = section[field]
    return otherwise if value is None else checks.number(section.path + field, value)


def _check_numbers(section: Section, field: str, value: object) -> tuple[float, ...]:
    return checks.several(section.path + field, value, each=checks.number)


def _dict(section: Section, field: str, *keys: str) -> Mapping[str, object] | None:
    """Return a field that is None or a dict. If keys are given, the dict must have just those."""
    table = section[field]
    if table is not None and (not isinstance(table, Mapping) or set(keys or table) != set(table)):
        section.refuse(field, f"give a dict{' of ' if keys else ''}{', '.join(keys)}")
    return table


def _polynomials(section: Section, field: str) -> dict[float, tuple[float, ...]] | None:
    """Return a dict of polynomials, sorted by its keys: numbers, which JSON may have made text."""
    if (table := _dict(section, field)) is None:
        return None
    try:
        rows = sorted((float(key), value) for key, value in table.items())
    except ValueError:
        rows = []
    if not rows:
        section.refuse(field, "give at least one entry, each under a number")
    return {key: _check_numbers(section, field, value) for key, value in rows}


def _conductances(model: Section, usual_g_max: float = 25.0) -> tuple[float, Settings]:
    """Return a noise model's `g_max` in µS, and the settings of its range and its mapping.

    A conductance converter's range overrules the noise model's.
    """
    g_max = _number_or(model, "g_max", usual_g_max)
    if model["g_converter"] is None:
        return g_max, {"g_max": g_max}
    converter = model.inner("g_converter", *_CONVERTERS)
    converter.ignore("invertibility_test")
    g_min, g_max = _number_or(converter, "g_min", 0), _number_or(converter, "g_max", 25)
    gains = converter.get("f_lst", [1])
    if converter.kind.startswith("Dual") and len(_check_numbers(converter, "f_lst", gains)) != 2:
        converter.refuse("f_lst", "give two factors")
    mapping = (
        converter.build(Table, conductances=converter["g_lst"], gains=gains)
        if "g_lst" in converter
        else converter.build(Pairs, gains=gains)
    )
    return g_max, {"g_min": g_min, "g_max": g_max, "mapping": mapping}


def _noise_scales(model: Section) -> Settings:
    return {
        "programming_noise_scale": model["prog_noise_scale"],
        "read_noise_scale": model["read_noise_scale"],
        "drift_scale": model["drift_scale"],
    }


def _power_law(model: Section) -> Settings:
    """Return the settings of every memory that drifts by a power law."""
    return _noise_scales(model) | {"onset": model["t_0"], "read_time": model["t_read"]}


def _programming_noise(model: Section, g_max: float, our_reference: float) -> Settings:
    """Return the polynomial, rescaled from aihwkit's reference range to ours. Both are in µS."""
    their_reference = _number_or(model, "prog_coeff_g_max_reference", g_max)
    if model["prog_coeff"] is None:
        return {}
    if their_reference <= 0:
        model.refuse("prog_coeff_g_max_reference", "use a positive value")
    given = _check_numbers(model, "prog_coeff", model["prog_coeff"])
    return {"programming_noise": [value * (our_reference / their_reference) for value in given]}


def _pcm(model: Section) -> tuple[type[Memory], Settings]:
    g_max, settings = _conductances(model)
    settings |= _power_law(model) | _programming_noise(model, g_max, 25)
    if "custom_drift_model" in model:
        names = {"g_lst": "conductances", "nu_mean_lst": "means", "nu_std_lst": "deviations"}
        if (table := _dict(model, "custom_drift_model", *names)) is None:
            model.refuse("custom_drift_model", f"give a dict of {', '.join(names)}")
        make_table: Callable[..., DriftTable] = DriftTable  # It checks the values itself.
        settings["drift_table"] = make_table(**{names[key]: table[key] for key in table})
    return PCM, settings


def _hermes(model: Section) -> tuple[type[Memory], Settings]:
    if (fit := FITS.get(model.integer("num_devices"))) is None:
        model.refuse("num_devices", "use 1 or 2")
    g_max, settings = _conductances(model, fit.g_max)
    settings |= _power_law(model) | _programming_noise(model, g_max, fit.g_max)
    return Hermes, settings | {"devices": model["num_devices"]}


def _state_independent(model: Section) -> tuple[type[Memory], Settings]:
    settings = _conductances(model)[1] | _power_law(model)
    settings |= {"exponent": model["drift_nu_mean"], "exponent_deviation": model["drift_nu_std"]}
    if model["prog_coeff"] is not None:
        settings["programming_noise"] = model["prog_coeff"]
    return StateIndependent, settings


def _wan(model: Section) -> tuple[type[Memory], Settings]:
    g_max, settings = _conductances(model)
    reference = _number_or(model, "coeff_g_max_reference", g_max)
    if reference <= 0:
        model.refuse("coeff_g_max_reference", "use a positive value")
    settings["noise_scale"] = model.number("noise_scale") * g_max / reference
    if by_time := _polynomials(model, "coeff_dic"):
        settings |= {"times": list(by_time), "noise": list(by_time.values())}
    return WanReRAM, settings


def _cmo(model: Section) -> tuple[type[Memory], Settings]:
    fits = _polynomials(model, "coeff_dict") or PROGRAMMING_NOISE
    acceptance = model.number("acceptance_range")
    # aihwkit's default of 0.02 has no fit of its own, and gets that of the narrowest range.
    if acceptance not in fits and not math.isclose(acceptance, 0.02):
        model.refuse("acceptance_range", f"use one of {', '.join(map(str, fits))}")
    settings = _noise_scales(model) | {
        "g_min": _number_or(model, "g_min", 9),
        "g_max": _number_or(model, "g_max", 88.2),
        "programming_noise": fits.get(acceptance, fits[min(fits)]),
    }
    if decay := _dict(model, "decay_dict", "mean", "std"):
        mean, std = (_check_numbers(model, "decay_dict", decay[name]) for name in ("mean", "std"))
        if (len(mean), len(std)) != (1, 2):
            model.refuse("decay_dict", "give one number for 'mean', and two for 'std'")
        settings |= {"shift": mean[0], "spread_growth": std[0], "spread": std[1]}
    if read := _dict(model, "read_dict", "K", "t_read"):
        settings |= {"read_noise": read["K"], "read_time": read["t_read"]}
    return CMOReRAM, settings


_NOISE_MODELS: dict[str, Callable[[Section], tuple[type[Memory], Settings]]] = {
    "PCMLikeNoiseModel": _pcm,
    "CustomDriftPCMLikeNoiseModel": _pcm,
    "HermesNoiseModel": _hermes,
    "StateIndependentNoiseModel": _state_independent,
    "ReRamWan2022NoiseModel": _wan,
    "ReRamCMONoiseModel": _cmo,
}

"""Translating noise models, conductance converters and drift compensations."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxanalog._src.base import checks
from jaxanalog._src.hardware.memories.cmo import PROGRAMMING_NOISE, CMOReRAM
from jaxanalog._src.hardware.memories.conductance_mappings import Pairs, Table
from jaxanalog._src.hardware.memories.hermes import FITS, Hermes
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.hardware.memories.pcm import PCM, DriftTable
from jaxanalog._src.hardware.memories.state_independent import StateIndependent
from jaxanalog._src.hardware.memories.wan import WanReRAM
from jaxanalog._src.storage.aihwkit.section import Section

Settings = dict[str, Any]

_COMPENSATIONS = {
    "GlobalDriftCompensation": "global",
    "GlobalDriftCompensationWithExactReference": "exact_reference",
    "PerColumnDriftCompensation": "per_column",
}
_CONVERTERS = tuple(f"{kind}PairConductanceConverter" for kind in ("Single", "Dual", "N", "Custom"))


def make_memory(config: Section, *, fill_range: bool) -> Memory:
    """Return the memory of an inference config."""
    compensation = None
    if config["drift_compensation"] is not None:
        compensation = _COMPENSATIONS[config.inner("drift_compensation", *_COMPENSATIONS).kind]
    model = config.inner("noise_model", *_MODELS)
    kind, settings = _MODELS[model.kind](model)
    settings |= {"compensation_reads": "single"} if compensation else {}
    return model.build(kind, **settings, compensation=compensation, fill_range=fill_range)


def _given(section: Section, field: str, otherwise: float) -> float:
    value = section[field]
    return otherwise if value is None else checks.number(section.path + field, value)


def _numbers(section: Section, field: str, value: Any) -> tuple[float, ...]:
    return checks.several(section.path + field, value, each=checks.number)


def _table(section: Section, field: str, *names: str) -> Any:
    """Return a field that is None or a dict. If names are given, it has exactly those."""
    table = section[field]
    if table is not None and (not isinstance(table, Mapping) or set(names or table) != set(table)):
        section.refuse(field, f"give a dict{' of ' if names else ''}{', '.join(names)}")
    return table


def _by_number(section: Section, field: str) -> dict[float, tuple[float, ...]] | None:
    """Return a dict of polynomials, in the order of its keys. JSON turns those into text."""
    if (table := _table(section, field)) is None:
        return None
    try:
        rows = sorted((float(key), value) for key, value in table.items())
    except ValueError:
        rows = []
    if not rows:
        section.refuse(field, "give at least one entry, each under a number")
    return {key: _numbers(section, field, value) for key, value in rows}


def _range(model: Section, g_max: float = 25.0) -> Settings:
    """Return the range and the mapping. A converter's range overrules its model's."""
    g_max = _given(model, "g_max", g_max)
    if model["g_converter"] is None:
        return {"g_max": g_max}
    converter = model.inner("g_converter", *_CONVERTERS)
    converter.ignore("invertibility_test")
    ends = {"g_min": _given(converter, "g_min", 0), "g_max": _given(converter, "g_max", 25)}
    gains = converter.get("f_lst", [1])
    if converter.kind.startswith("Dual") and len(_numbers(converter, "f_lst", gains)) != 2:
        converter.refuse("f_lst", "give two factors")
    if "g_lst" not in converter:
        return ends | {"mapping": converter.build(Pairs, gains=gains)}
    table = {"conductances": converter["g_lst"], "gains": gains}
    return ends | {"mapping": converter.build(Table, **table)}


def _power_law(model: Section) -> Settings:
    names = {"prog_noise_scale": "programming_noise_scale", "t_0": "onset", "t_read": "read_time"}
    names |= {name: name for name in ("read_noise_scale", "drift_scale")}
    return {ours: model[theirs] for theirs, ours in names.items()}


def _programming_noise(model: Section, g_max: float, ours: float) -> Settings:
    """Return the polynomial, at the range to which our model refers it."""
    reference = _given(model, "prog_coeff_g_max_reference", g_max)
    if model["prog_coeff"] is None:
        return {}
    if reference <= 0:
        model.refuse("prog_coeff_g_max_reference", "use a positive value")
    given = _numbers(model, "prog_coeff", model["prog_coeff"])
    return {"programming_noise": [value * (ours / reference) for value in given]}


def _pcm(model: Section) -> tuple[type, Settings]:
    settings = _range(model) | _power_law(model)
    settings |= _programming_noise(model, settings["g_max"], 25)
    if "custom_drift_model" in model:
        names = {"g_lst": "conductances", "nu_mean_lst": "means", "nu_std_lst": "deviations"}
        if (table := _table(model, "custom_drift_model", *names)) is None:
            model.refuse("custom_drift_model", f"give a dict of {', '.join(names)}")
        settings["drift_table"] = DriftTable(**{names[k]: v for k, v in table.items()})
    return PCM, settings


def _hermes(model: Section) -> tuple[type, Settings]:
    if (fit := FITS.get(model["num_devices"])) is None:
        model.refuse("num_devices", "use 1 or 2")
    settings = _range(model, fit.g_max) | _power_law(model) | {"devices": model["num_devices"]}
    return Hermes, settings | _programming_noise(model, settings["g_max"], fit.g_max)


def _state_independent(model: Section) -> tuple[type, Settings]:
    settings = _range(model) | _power_law(model)
    settings |= {"exponent": model["drift_nu_mean"], "exponent_deviation": model["drift_nu_std"]}
    if model["prog_coeff"] is not None:
        settings["programming_noise"] = model["prog_coeff"]
    return StateIndependent, settings


def _wan(model: Section) -> tuple[type, Settings]:
    settings = _range(model)
    reference = _given(model, "coeff_g_max_reference", settings["g_max"])
    if reference <= 0:
        model.refuse("coeff_g_max_reference", "use a positive value")
    settings["noise_scale"] = model["noise_scale"] * settings["g_max"] / reference
    if table := _by_number(model, "coeff_dic"):
        settings |= {"times": list(table), "noise": list(table.values())}
    return WanReRAM, settings


def _cmo(model: Section) -> tuple[type, Settings]:
    fits, wanted = _by_number(model, "coeff_dict") or PROGRAMMING_NOISE, model["acceptance_range"]
    if wanted not in fits and not math.isclose(wanted, 0.02):  # That default has no fit of its own.
        model.refuse("acceptance_range", f"use one of {', '.join(map(str, fits))}")
    settings = {
        "g_min": _given(model, "g_min", 9),
        "g_max": _given(model, "g_max", 88.2),
        "programming_noise": fits.get(wanted, fits[min(fits)]),
        "programming_noise_scale": model["prog_noise_scale"],
        **{name: model[name] for name in ("read_noise_scale", "drift_scale")},
    }
    if decay := _table(model, "decay_dict", "mean", "std"):
        mean, std = (_numbers(model, "decay_dict", decay[name]) for name in ("mean", "std"))
        if (len(mean), len(std)) != (1, 2):
            model.refuse("decay_dict", "give one number for 'mean', and two for 'std'")
        settings |= {"shift": mean[0], "spread_growth": std[0], "spread": std[1]}
    if read := _table(model, "read_dict", "K", "t_read"):
        settings |= {"read_noise": read["K"], "read_time": read["t_read"]}
    return CMOReRAM, settings


_MODELS: dict[str, Callable[[Section], tuple[type, Settings]]] = {
    "PCMLikeNoiseModel": _pcm,
    "CustomDriftPCMLikeNoiseModel": _pcm,
    "HermesNoiseModel": _hermes,
    "StateIndependentNoiseModel": _state_independent,
    "ReRamWan2022NoiseModel": _wan,
    "ReRamCMONoiseModel": _cmo,
}

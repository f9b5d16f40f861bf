"""Translating what an inference config adds: weight modifiers, clipping and remapping."""

from typing import Any

from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.read.crossbar.weight_noise import WeightNoise
from jaxanalog._src.read.crossbar.weight_scales import WeightScaling
from jaxanalog._src.storage.aihwkit.noise_models import make_memory
from jaxanalog._src.storage.aihwkit.section import Section
from jaxanalog._src.storage.aihwkit.setup import Setup
from jaxanalog._src.write.optim.hardware_aware import Constraints

_MODIFIERS = {  # What each type uses, besides `pdrop`.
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
_REMAPS = {"NONE": None, "LAYERWISE_SYMMETRIC": "tile", "CHANNELWISE_SYMMETRIC": "column"}
_CLIPS = {
    "NONE": None,
    "FIXED_VALUE": "",
    "LAYER_GAUSSIAN": "sigmas",
    "AVERAGE_CHANNEL_MAX": "mean",
}


def make_inference(config: Section, tile: TileConfig) -> Setup:
    """Return the setup of an inference config, given its periphery and mapping."""
    scaling, wanted = tile.weight_scaling, _remapping(config, tile)
    remap: Any = wanted or not scaling
    if wanted and scaling in (None, wanted):
        scaling, remap = scaling or wanted.replace(initial=1.0), True
    noise = _weight_noise(config.inner("modifier", "WeightModifierParameter"), tile)
    tile = tile.replace(weight_scaling=scaling, weight_noise=noise)
    # aihwkit programs the largest weight at the top of the range, whatever its scale.
    is_full = not scaling or (scaling == WeightScaling(per=scaling.per) and remap is True)
    memory = make_memory(config, fill_range=not is_full)
    memory = memory.replace(fill_range=True) if scaling and memory.mapping.is_centred else memory
    return Setup(
        tile, _constraints(config.inner("clip", "WeightClipParameter"), remap), None, memory
    )


def _remapping(config: Section, tile: TileConfig) -> WeightScaling | None:
    remap = config.inner("remap", "WeightRemapParameter")
    remap.ignore_all()  # Each field below applies only under some of the others.
    if (per := remap.option("type", _REMAPS)) is None:
        return None
    if per == "tile" and tile.weight_scaling and tile.weight_scaling.per == "column":
        remap.refuse("type", "it would keep the columns' first scales; use CHANNELWISE_SYMMETRIC")
    settings = {"fraction": remap["remapped_wmax"], "per": per}
    if per == "column" and remap["max_scale_range"] > 0:
        settings |= {
            "max_ratio": remap["max_scale_range"],
            "ratio_floor": remap.size("max_scale_ref"),
        }
    return remap.build(WeightScaling, **settings)


def _constraints(clip: Section, remap: bool | WeightScaling) -> Constraints:
    clip.ignore_all()
    kind, settings = clip.option("type", _CLIPS), dict[str, Any]()
    if kind is not None and clip["fixed_value"] > 0:
        settings["max_weight"] = clip["fixed_value"]
    if kind == "mean":
        settings |= {"mean_column_max": True, "per": "tile"}
    if kind == "sigmas":
        settings |= {"sigmas": clip["sigma"], "per": "tile"}
    return clip.build(Constraints, remap=remap, **settings)


def _weight_noise(modifier: Section, tile: TileConfig) -> WeightNoise | None:
    uses = modifier.option("type", _MODIFIERS)
    modifier.ignore_all()
    std, step = max(modifier["std_dev"], 0), max(modifier["res"], 0)
    full_scale = None if modifier["rel_to_actual_wmax"] else modifier["assumed_wmax"]
    unit = modifier["g_max"] if "keep_sign" in uses else 1
    if unit <= 0:
        modifier.refuse("g_max", "use a positive value")
    values = {
        "step": step,
        "dorefa": step and abs(modifier["dorefa_clip"]),
        "additive": std,
        "multiplicative": std * (full_scale or 1),
        "polynomial": std and [std * value / unit for value in modifier["coeffs"]],
        "keep_sign": bool(std and modifier["coeffs"]),
    }
    settings = {name: values[name] for name in uses if values[name]}
    if settings.keys() & {"step", "additive", "polynomial"}:
        settings["full_scale"] = full_scale
    if "step" in settings and modifier["sto_round"]:
        settings["rounding"] = "stochastic"
    if modifier["pdrop"] > 0 and modifier["type"] != "NONE":
        settings["drop"] = modifier["pdrop"]
    if not settings:
        return None
    if modifier["copy_last_column"] and not tile.analog_bias:
        modifier.refuse(
            "copy_last_column", "it spares an analog bias; set mapping.digital_bias=False"
        )
    is_drawn = bool(settings.keys() - {"step", "dorefa", "full_scale"})
    return modifier.build(
        WeightNoise,
        per_sample=modifier["per_batch_sample"] and is_drawn,
        in_evaluation=modifier["enable_during_test"],
        spare_bias=modifier["copy_last_column"],
        **settings,
    )

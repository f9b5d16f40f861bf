"""Translating the mapping onto tiles, and their scales and ranges."""

from typing import Any

from jaxanalog._src.read.converters.io_config import IO
from jaxanalog._src.read.crossbar.input_ranges import InputRange
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.read.crossbar.weight_scales import WeightScaling
from jaxanalog._src.storage.aihwkit.io_parameters import make_io
from jaxanalog._src.storage.aihwkit.section import Section


def make_tile(config: Section) -> TileConfig:
    """Return the tile of a whole config."""
    mapping, forward, backward = config.inner("mapping", "MappingParameter"), IO(), IO()
    if "forward" in config:
        forward, backward = (
            make_io(config, "forward"),
            make_io(config, "backward", rereads_apply=False),
        )
    is_direct = bool(forward.adc_bound) and not (forward.input_scaling or forward.bound_management)
    limits = config.inner("pre_post", "PrePostProcessingParameter")
    omega, scaling = mapping["weight_scaling_omega"], None
    per = {
        name: "column" if mapping[f"{name}_scaling_columnwise"] else "tile"
        for name in ("weight", "out")
    }
    if omega > 0:
        scaling = WeightScaling().replace(fraction=omega, per=per["weight"])
    # This moves a factor from the errors to the rate, which managed trains for SGD cannot tell.
    if not scaling or _is_managed_sgd(config):
        mapping.ignore("weight_scaling_lr_compensation")
    return mapping.build(
        TileConfig,
        forward=forward,
        backward=backward,
        max_inputs=mapping.size("max_input_size"),
        max_outputs=mapping.size("max_output_size"),
        analog_bias=not mapping["digital_bias"],
        weight_scaling=scaling,
        out_scale=per["out"] if mapping["learn_out_scaling"] else None,
        input_range=_input_range(limits.inner("input_range", "InputRangeParameter"), is_direct),
        block_clipped_errors=is_direct,
    )


def _is_managed_sgd(config: Section) -> bool:
    if config.kind != "SingleRPUConfig":
        return False
    update = config.inner("update", "UpdateParameters")
    return update["update_management"] or update["update_bl_management"]


def _input_range(limits: Section, is_direct: bool) -> InputRange | None:
    limits.ignore_all()  # Each field below applies only under some of the others.
    if not limits["enable"]:
        return None
    settings: dict[str, Any] = {"initial": abs(limits["init_value"])}
    if limits["init_from_data"] > 0:
        settings |= {"warm_up": limits["init_from_data"], "sigmas": limits["init_std_alpha"]}
    if limits["manage_output_clipping"] and not is_direct:
        limits.refuse("manage_output_clipping", "switch noise and bound management off")
    if limits["learn_input_range"]:
        settings |= {
            "learned": True,
            "relative_gradient": limits["gradient_relative"],
            "gradient_scale": limits["gradient_scale"] if limits["gradient_relative"] else 1.0,
            "decay": max(limits["decay"], 0),
            "min_inside": limits["input_min_percentage"],
        }
        if limits["manage_output_clipping"]:
            settings["min_unclipped"] = limits["output_min_percentage"]
    return limits.build(InputRange, **settings)

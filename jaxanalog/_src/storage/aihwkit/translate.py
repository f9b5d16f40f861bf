"""Translating a whole config."""

from collections.abc import Mapping
from typing import Any

from jaxanalog._src.storage.aihwkit.compounds import COMPOUNDS, make_rule
from jaxanalog._src.storage.aihwkit.inference_config import make_inference
from jaxanalog._src.storage.aihwkit.io_parameters import is_plain, make_pulses
from jaxanalog._src.storage.aihwkit.mapping_parameters import make_tile
from jaxanalog._src.storage.aihwkit.pulsed_devices import DEVICES, make_ideal
from jaxanalog._src.storage.aihwkit.section import Section
from jaxanalog._src.storage.aihwkit.setup import Setup
from jaxanalog._src.storage.aihwkit.unit_cells import CELLS
from jaxanalog._src.write.optim.algorithms.sgd import Sgd
from jaxanalog._src.write.pulses.pulse_config import Pulses

_CONFIGS = (
    "SingleRPUConfig",
    "UnitCellRPUConfig",
    "DigitalRankUpdateRPUConfig",
    "FloatingPointRPUConfig",
    "InferenceRPUConfig",
)


def from_dict(config: Mapping[str, Any]) -> Setup:
    """Translate a config that is given as nested dicts.

    Each level names its aihwkit base class under "class", and holds the fields that differ from
    that class's defaults. Enums are given by name. A field that cannot be honoured raises, and one
    that aihwkit would ignore, given the others, is ignored.

    >>> device = {"class": "SoftBoundsDevice", "dw_min": 0.01}
    >>> from_dict({"class": "SingleRPUConfig", "device": device}).device.step
    0.01
    """
    section = Section("", config, _CONFIGS)
    if section.kind == "InferenceRPUConfig":
        return make_inference(section, make_tile(section))
    device = section.inner("device", *DEVICES, *CELLS, *COMPOUNDS)
    tile, is_mixed = make_tile(section), device.kind == "MixedPrecisionCompound"
    pulses = Pulses()
    if "update" in section:
        pulses = make_pulses(section, "update", always_managed=is_mixed)
    seed = device.get("construction_seed", 0) % 2**32 or None
    if pulses.scheme == "floating_point":  # aihwkit then drops the device, and any algorithm.
        device.ignore_all()
        return Setup(tile, Sgd(device=make_ideal(device)), seed)
    rule = make_rule(device, pulses=pulses, count_pulses=_counts_pulses(section["device"]))
    if "update" in section and not (is_plain(rule.device) and len(rule.stages) == 1):
        make_pulses(section, "update", is_plain=False)
    return Setup(tile, rule.replace(rule.acting_pulses()), seed)


def _counts_pulses(device: Mapping[str, Any]) -> bool:
    inner = [*device.get("unit_cell_devices", ()), *filter(None, [device.get("device")])]
    return bool(device.get("count_pulses")) or any(map(_counts_pulses, inner))

"""aihwkit's presets: its devices, each with its algorithms."""

import functools
from collections.abc import Iterator
from typing import Any

from jaxanalog._src.base import checks
from jaxanalog._src.storage.aihwkit.setup import Setup
from jaxanalog._src.tile import presets
from jaxanalog._src.write.cells.parallel import Parallel
from jaxanalog._src.write.optim.algorithms.by_name import RULES
from jaxanalog._src.write.optim.algorithms.rule import Rule
from jaxanalog._src.write.optim.hardware_aware import Constraints
from jaxanalog._src.write.pulses.pulse_config import Pulses

_DEVICES: dict[str, Any] = {
    "ReRamES": presets.reram_es,
    "ReRamSB": presets.reram_sb,
    "Capacitor": presets.capacitor,
    "EcRam": presets.ecram,
    "EcRamMO": presets.ecram_mo,
    "Idealized": presets.idealized,
}
_WITHOUT_TRANSFERS = {"GokmenVlasov": presets.gokmen_vlasov, "PCM": presets.pcm_pair}

# For each device: the fast rate, the threshold's rows, the length of a train, the chance of a
# flip in chopped TTv2, and AGAD's period and turnover.
_TUNING = {
    "ReRamES": (0.5, 1000, 31, 0.01, 50, 5),
    "ReRamSB": (0.5, 1000, 31, 0.01, 50, 5),
    "Capacitor": (0.1, 1000, 31, 0.01, 100, 20),
    "EcRam": (0.1, 500, 100, 0.01, 200, 50),
    "EcRamMO": (0.1, 500, 100, 0.001, 200, 50),
    "Idealized": (0.1, 500, 100, 0.001, 200, 50),
}
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "ChoppedTTv2EcRam": {"fast_rate": 1.0},
    "AGADEcRam": {"threshold_rows": 750, "pulses": Pulses()},
}


def _rules() -> Iterator[tuple[str, Rule]]:
    for name, device in (_DEVICES | _WITHOUT_TRANSFERS).items():
        yield name, RULES["sgd"](device=device)
        yield f"MixedPrecision{name}", RULES["mixed_precision"](device=device)
    read = presets.training_tile.backward.replace(input_scaling=None)
    for name, device in _DEVICES.items():
        for count in (2, 4):
            cell = Parallel(devices=(device,) * count, choice="random")
            yield f"{name}{count}", RULES["sgd"](device=cell)
        shared: dict = {"device": device, "transfer_io": read}
        if name == "ReRamSB":
            shared["device"] = device.replace(
                subtract_symmetry_point=True, reset_adds_symmetry_point=True
            )
        yield f"TikiTaka{name}", RULES["tiki_taka"](**shared)
        rate, rows, length, chance, period, turnover = _TUNING[name]
        shared |= {"fast_rate": rate, "threshold_rows": rows, "pulses": Pulses(max_length=length)}
        yield f"TTv2{name}", RULES["ttv2"](**shared)
        chopped = shared | {"chop_probability": chance}
        yield f"ChoppedTTv2{name}", RULES["chopped_ttv2"](**chopped)
        agad = shared | {"chop_period": period, "mean_turnover": turnover}
        yield f"AGAD{name}", RULES["agad"](**agad)


@functools.cache
def _presets() -> dict[str, Setup]:
    in_memory = {
        f"{name}Preset": Setup(presets.training_tile, rule.replace(_EXCEPTIONS.get(name)))
        for name, rule in _rules()
    }
    memory = presets.pcm_memory.replace(compensation_reads="single")
    standard = Setup(presets.inference_tile, Constraints(max_weight=1), memory=memory)
    return in_memory | {"StandardHWATrainingPreset": standard}


def preset_names() -> list[str]:
    """Return the names that `preset` takes."""
    return sorted(_presets())


def preset(name: str) -> Setup:
    """Return one of aihwkit 1.2's presets, such as "TikiTakaEcRamPreset"."""
    return _presets()[checks.choice("name", name, options=preset_names())]

"""How `flax.serialization` stores the analog boxes and the state of the optimizers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax.serialization import from_state_dict, register_serialization_state, to_state_dict

from jaxanalog._src.read.crossbar.layer_state import PROGRAMMING, Programming
from jaxanalog._src.traces.analog_weight import AnalogWeight
from jaxanalog._src.write.optim.hardware_aware import HardwareAwareState
from jaxanalog._src.write.optim.pulsed_state import PulsedState


def _save_weight(weight: AnalogWeight) -> Any:
    """The mark is not stored, so that an analog kernel is stored as a digital one is."""
    programming = (weight._held or {}).get(PROGRAMMING)
    value = to_state_dict(weight.value)
    return (
        value if programming is None else {"value": value, PROGRAMMING: to_state_dict(programming)}
    )


def _load_weight(weight: AnalogWeight, stored: Any) -> AnalogWeight:
    held = dict(weight._held or {})
    if isinstance(stored, Mapping) and PROGRAMMING in stored:
        if PROGRAMMING not in held:
            raise ValueError(
                "the stored variables are programmed; program the target into the same memory,"
                " and load them into that"
            )
        held[PROGRAMMING], stored = (
            from_state_dict(held[PROGRAMMING], stored[PROGRAMMING]),
            stored["value"],
        )
    elif PROGRAMMING in held:
        raise ValueError(
            "the target is programmed, and the stored variables are not; load them into those that"
            " were passed to program, and program them again"
        )
    value = from_state_dict(weight.value, stored)
    return dataclasses.replace(weight, value=value, _held=held or None)


def _arrays(state: Any) -> dict[str, Any]:
    fields = dataclasses.fields(state)
    return {f.name: getattr(state, f.name) for f in fields if not f.metadata.get("static")}


def register() -> None:
    """Tell Flax about them."""
    register_serialization_state(AnalogWeight, _save_weight, _load_weight)
    for kind in (PulsedState, HardwareAwareState, Programming):
        register_serialization_state(
            kind,
            lambda state: to_state_dict(_arrays(state)),
            lambda state, new: dataclasses.replace(state, **from_state_dict(_arrays(state), new)),
        )

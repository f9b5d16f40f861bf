"""How `flax.serialization` stores analog kernels, programmings and the optimizers' states."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import jax
from flax.serialization import from_state_dict, register_serialization_state, to_state_dict
from jax.tree_util import keystr

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.read.analog_weight import AnalogWeight, attachments_of, with_attachments
from jaxanalog._src.read.crossbar import PROGRAMMING
from jaxanalog._src.write.device_state import AlgorithmState, CellState, DeviceState, PulseCounts
from jaxanalog._src.write.optim.hardware_aware import HardwareAwareState
from jaxanalog._src.write.optim.pulsed_state import PulsedState

T = TypeVar("T")
_STATES = (
    PulsedState,
    HardwareAwareState,
    DeviceState,
    AlgorithmState,
    CellState,
    PulseCounts,
)


def register() -> None:
    """Teach `flax.serialization` the package's pytrees."""
    register_serialization_state(AnalogWeight, _save_weight, _load_weight)
    for kind in _STATES:
        register_serialization_state(kind, lambda s: to_state_dict(_children(s)), _load_state)


def _save_weight(weight: AnalogWeight) -> PyTree:
    """Store an analog kernel as a digital one is stored, unless it has a programming."""
    value, programming = to_state_dict(weight.value), attachments_of(weight).get(PROGRAMMING)
    if programming is None:
        return value
    return {"value": value, PROGRAMMING: to_state_dict(programming)}


def _load_weight(weight: AnalogWeight, stored: PyTree) -> AnalogWeight:
    """Load an analog kernel, which must be programmed if and only if the stored one is."""
    variables = dict(attachments_of(weight))
    if isinstance(stored, Mapping) and PROGRAMMING in stored:
        if PROGRAMMING not in variables:
            raise ValueError(
                "the stored variables are programmed; program the target into the same memory,"
                " and load them into that"
            )
        variables[PROGRAMMING] = from_state_dict(variables[PROGRAMMING], stored[PROGRAMMING])
        stored = stored["value"]
    elif PROGRAMMING in variables:
        raise ValueError(
            "the target is programmed, and the stored variables are not; load them into those that"
            " were passed to program, and program them again"
        )
    value = from_state_dict(weight.value, stored)
    return with_attachments(dataclasses.replace(weight, value=value), variables)


def _children(state: object) -> dict[str, PyTree]:
    """Return a pytree node's own children, by the names of their keys."""
    children = jax.tree.leaves_with_path(state, is_leaf=lambda node: node is not state)
    return {keystr(keys, simple=True): child for keys, child in children}


def _load_state(state: T, stored: dict[str, PyTree]) -> T:
    """Return a pytree node with each of its children loaded from the entry of that name."""
    children = _children(state)
    loaded = from_state_dict(children, stored)
    structure = jax.tree.structure(state, is_leaf=lambda node: node is not state)
    new: T = jax.tree.unflatten(structure, [loaded[name] for name in children])
    return new

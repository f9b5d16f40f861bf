"""Loading an optimizer, or a bare tile, whose devices or algorithm are not the saved ones."""

import dataclasses
import functools

import jax
from jax.sharding import NamedSharding

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax.meshes import partition
from jaxanalog._src.storage.checkpoint import array_store, hardware_record, leaf_names
from jaxanalog._src.storage.checkpoint.filling import Exceptions
from jaxanalog._src.storage.checkpoint.hardware_record import HOLDERS, SavedHardware, rule_of
from jaxanalog._src.storage.checkpoint.own_code import UnknownCodeError
from jaxanalog._src.tile.tile_state import TileState
from jaxanalog._src.traces.paths import content, is_wrapper, with_content
from jaxanalog._src.write.device_state import DeviceState, KernelCounts
from jaxanalog._src.write.optim.algorithms.mixed_precision import MixedPrecision
from jaxanalog._src.write.optim.algorithms.rule import Rule
from jaxanalog._src.write.optim.pulsed_state import PulsedState


def on_chosen(
    part: str, tree: PyTree, hardware: SavedHardware, choice: str | None, exceptions: Exceptions
) -> PyTree:
    """Return a part of a checkpoint's target, ready for the devices that the user has chosen.

    With the `choice` "saved", each state that differs gets the saved algorithm and abstract arrays
    to load into. With "own", `exceptions` learns which saved arrays may be missing or do not apply.
    """
    new = {}
    for name, holder in leaf_names.nodes(part, tree, HOLDERS).items():
        saved, rule = hardware.holders.get(name), rule_of(holder)
        if not saved or not (differences := hardware.differences(name, saved, {"algorithm": rule})):
            continue
        hardware_record.choose(choice, differences)
        arrays = [f"{name}/hidden", f"{name}/pulses"]
        if choice == "saved":
            new[name] = _with_saved_rule(name, holder, hardware.built(saved, name)["algorithm"])
        elif _has_same_devices(hardware, name, rule):
            exceptions.optional.append(functools.partial(leaf_names.is_within, prefixes=arrays))
        else:
            exceptions.aside += arrays
    return leaf_names.with_nodes(part, tree, HOLDERS, new)


def _has_same_devices(hardware: SavedHardware, name: str, rule: Rule | None) -> bool:
    """Return whether the saved state `name` has the algorithm and the cells of `rule`."""
    try:
        saved = hardware.built(hardware.holders[name], name)["algorithm"]
    except UnknownCodeError:
        return False
    if rule is None or type(saved) is not type(rule):
        return False
    return [s.cell for s in saved.stages.values()] == [s.cell for s in rule.stages.values()]


def _with_saved_rule(
    name: str, holder: PulsedState | TileState, rule: Rule | None
) -> PulsedState | TileState:
    """Return a state with the saved algorithm, and abstract arrays for its devices."""
    if isinstance(holder, TileState):
        if rule is None:
            return dataclasses.replace(holder, device=None, hidden=None)
        devices, _ = _abstract_state(rule, holder.weights, None)
        return dataclasses.replace(holder, device=rule.device, hidden=devices)
    assert rule is not None
    if isinstance(rule, MixedPrecision) != isinstance(holder.rule, MixedPrecision):
        raise ValueError(
            f"hardware is 'saved', but {name} is mixed_precision on one side only, which loading"
            " cannot change; build the optimizer with the saved algorithm, or pass hardware='own'"
        )
    states = {
        path: _abstract_state(rule, jax.tree.leaves(old.fixed, is_leaf=is_wrapper)[0], holder.count)
        for path, old in holder.hidden.items()
    }
    return dataclasses.replace(
        holder,
        hidden={path: devices for path, (devices, _) in states.items()},
        pulses={path: counts for path, (_, counts) in states.items() if rule.count_pulses},
        rule=rule,
        instead_of=holder.instead_of or holder.rule,
    )


def _abstract_state(
    rule: Rule, kernel: PyTree, counter: PyTree
) -> tuple[DeviceState, KernelCounts]:
    """Return a kernel's device state and pulse counts as shapes to load into.

    Arrays of the kernel's shape get the wrappers and the sharding of `kernel`. All others get the
    wrappers of `counter`, and are replicated.
    """
    w, sharding = content(kernel), array_store.sharding_of(content(kernel))
    whole = sharding.update(spec=partition(())) if isinstance(sharding, NamedSharding) else sharding

    def like(a: jax.ShapeDtypeStruct) -> PyTree:
        wrapper, place = (kernel, sharding) if a.shape == w.shape else (counter, whole)
        a = jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place)  # type: ignore[no-untyped-call]
        return a if wrapper is None else with_content(wrapper, a)

    shapes = rule.abstract_state(w.shape, w.dtype)
    devices, counts = jax.tree.map(like, shapes)
    return devices, counts

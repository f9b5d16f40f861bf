"""Loading an optimizer, or a bare tile, whose devices or algorithm are not the saved ones."""

import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxanalog._src.storage.checkpoint import array_store, hardware_record, leaf_names
from jaxanalog._src.storage.checkpoint.filling import Exceptions
from jaxanalog._src.storage.checkpoint.hardware_record import HOLDERS, SavedHardware, rule_of
from jaxanalog._src.storage.checkpoint.own_code import UnknownCodeError
from jaxanalog._src.tile.tile_state import TileState
from jaxanalog._src.traces.paths import content, is_wrapper, with_content
from jaxanalog._src.write.optim.algorithms.mixed_precision import MixedPrecision
from jaxanalog._src.write.optim.algorithms.rule import Rule


def on_chosen(
    part: str, tree: Any, hardware: SavedHardware, choice: str | None, exceptions: Exceptions
) -> Any:
    """Return a part with room for the chosen devices, and note which saved arrays do not apply."""
    new = {}
    for name, holder in leaf_names.nodes(part, tree, HOLDERS).items():
        saved, own = hardware.holders.get(name), rule_of(holder)
        if not saved or not (differences := hardware.differences(name, saved, {"algorithm": own})):
            continue
        hardware_record.choose(choice, differences)
        arrays = [f"{name}/hidden", f"{name}/pulses"]
        if choice == "saved":
            new[name] = _adopting(name, holder, hardware.built(saved, name)["algorithm"])
        elif _has_same_devices(hardware, name, own):
            exceptions.optional.append(functools.partial(leaf_names.is_within, prefixes=arrays))
        else:
            exceptions.aside += arrays
    return leaf_names.with_nodes(part, tree, HOLDERS, new)


def _has_same_devices(hardware: SavedHardware, name: str, own: Rule | None) -> bool:
    try:
        saved = hardware.built(hardware.holders[name], name)["algorithm"]
    except UnknownCodeError:
        return False
    if own is None or type(saved) is not type(own):
        return False
    return [s.cell for s in saved.stages.values()] == [s.cell for s in own.stages.values()]


def _adopting(name: str, holder: Any, rule: Any) -> Any:
    if isinstance(holder, TileState):
        hidden = rule and _room(rule, holder.weights, None)[0]
        return dataclasses.replace(holder, device=rule and rule.device, hidden=hidden)
    if isinstance(rule, MixedPrecision) != isinstance(holder.rule, MixedPrecision):
        raise ValueError(
            f"hardware is 'saved', but {name} is mixed_precision on one side only, which loading"
            " cannot change; build the optimizer with the saved algorithm, or pass hardware='own'"
        )
    rooms = {
        path: _room(rule, jax.tree.leaves(old.fixed, is_leaf=is_wrapper)[0], holder.count)
        for path, old in holder.hidden.items()
    }
    return dataclasses.replace(
        holder,
        hidden={path: hidden for path, (hidden, _) in rooms.items()},
        pulses={path: counts for path, (_, counts) in rooms.items() if rule.count_pulses},
        rule=rule,
        instead_of=holder.instead_of or holder.rule,
    )


def _room(rule: Rule, kernel: Any, small: Any) -> Any:
    """Return abstract devices and counts, wrapped and placed as `kernel` or else as `small`."""
    w, sharding = content(kernel), array_store.sharding_of(content(kernel))
    whole = (
        sharding.update(spec=PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding
    )

    def like(a: Any) -> Any:
        wrapper, place = (kernel, sharding) if a.shape == w.shape else (small, whole)
        a = jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place)
        return a if wrapper is None else with_content(wrapper, a)

    def start(w: jax.Array) -> Any:
        return rule.init(jax.random.key(0), w), rule.no_pulses(w)

    return jax.tree.map(like, jax.eval_shape(start, jax.ShapeDtypeStruct(w.shape, w.dtype)))

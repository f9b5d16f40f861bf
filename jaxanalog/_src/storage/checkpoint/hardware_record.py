"""The hardware that a state is on, as plain values, and how two such descriptions differ."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxanalog._src.base import checks, code_names
from jaxanalog._src.base.jax import processes
from jaxanalog._src.base.layout import Axes
from jaxanalog._src.frontends.adapters import adapter_of, is_nnx
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.model.conversion.tile_rules import joined
from jaxanalog._src.read.crossbar.layer_state import Placement
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.storage import config_tables
from jaxanalog._src.storage.checkpoint import leaf_names, own_code, unprobed
from jaxanalog._src.storage.checkpoint.own_code import UnknownCodeError
from jaxanalog._src.storage.checkpoint.state_parts import MODEL
from jaxanalog._src.tile.tile_state import TileState
from jaxanalog._src.traces.analog_weight import AnalogWeight, is_analog
from jaxanalog._src.traces.paths import is_variable
from jaxanalog._src.write.optim.algorithms.rule import Rule
from jaxanalog._src.write.optim.algorithms.sgd import Sgd
from jaxanalog._src.write.optim.pulsed_state import PulsedState

Table = dict[str, Any]
HOLDERS = PulsedState | TileState
"""What can own devices."""
_STARTS = {
    "tile": TileConfig(),
    "memory": config_tables.FAMILIES["memory"],
    "algorithm": Sgd(device=Ideal()),
}
_PROBES = "probes"
_CONFIG = ("tile", "memory", "overrides", _PROBES)


class Layer(NamedTuple):
    """An analog layer.

    Attributes:
        placement: Its static facts.
        weights: The names of its kernel, and of its analog bias if it has one.
        is_tied: Whether a layer with other output scales shares those.
    """

    placement: Placement
    weights: list[str]
    is_tied: bool = False


def layers(part: str, tree: Any, leaves: Mapping[str, Any]) -> dict[str, Layer]:
    """Return the analog layers of a part by name."""
    found = {}
    for name, box in leaf_names.nodes(part, tree, AnalogWeight).items():
        layer, _, last = name.rpartition("/")
        if last == "kernel" and box._placement is not None:
            found[layer] = Layer(
                box._placement, [name, f"{layer}/bias"][: 1 + box._placement.has_bias]
            )
    if is_nnx(tree):
        return found | dict(_nnx_layers(part, tree, leaves))
    variables = filter(is_variable, jax.tree.leaves(tree, is_leaf=is_variable))
    if part == MODEL and any(map(is_analog, variables)):
        raise TypeError(
            f"{part} is an nnx.State, which does not know all about its tiles; pass the module"
        )
    return found


def _nnx_layers(part: str, model: Any, leaves: Mapping[str, Any]) -> Iterator[tuple[str, Layer]]:
    nnx, found = sys.modules["flax.nnx"], adapter_of(model).found_layers(model)
    shared = [
        [joined((part, *place)) for place in places]
        for places in nnx.find_duplicates(model, only=nnx.Param)
    ]
    scales = {
        joined((part, path)).rstrip("/"): vars(layer).get("out_scale")
        for path, layer in found.items()
    }
    for name, layer in zip(scales, found.values(), strict=True):
        placement = dataclasses.replace(
            layer._placement(), memory=layer._programmed and layer._programmed.memory
        )
        own = [f"{name}/{layer._KERNEL}", f"{name}/bias"][: 1 + placement.has_bias]
        places = [next((names for names in shared if one in names), [one]) for one in own]
        owners = {id(scales.get(place.rpartition("/")[0])) for names in places for place in names}
        weights = [next((n for n in names if n in leaves), names[0]) for names in places]
        yield name, Layer(placement, weights, len(owners) > 1)


def rule_of(holder: Any) -> Rule | None:
    """Return how a state's devices are written, if it has any."""
    if isinstance(holder, PulsedState):
        return holder.rule
    return None if holder.device is None else Sgd(device=holder.device)


def config_of(name: str, layer: Layer, leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Return a layer's hardware. An override that is abstract has the value `...`."""

    def value(a: Any) -> Any:
        return (
            ... if isinstance(a, jax.ShapeDtypeStruct) else np.asarray(processes.local(a)).tolist()
        )

    prefix = f"{name}/values/"
    overrides = {
        k.removeprefix(prefix): value(a) for k, a in leaves.items() if k.startswith(prefix)
    }
    return {"tile": layer.placement.tile, "memory": layer.placement.memory, "overrides": overrides}


def geometry_of(placement: Placement) -> Table:
    """Return which of a kernel's entries are which rows and columns."""
    rows, columns = placement.axes or Axes.usual(len(placement.shape))
    return {
        "shape": list(placement.shape),
        "rows": list(rows),
        "columns": list(columns),
        "groups": placement.groups,
    }


def dump(configs: Mapping[str, Any]) -> Table:
    """Return configs by name as JSON holds them."""
    tables = {name: config_tables.dump(config, none=None) for name, config in configs.items()}
    tables.get("tile", {}).pop("preset", None)  # Every field is given.
    return tables


def _recorded(configs: Mapping[str, Any]) -> Table:
    """Return `dump`'s tables, with the values of any code of the user's."""
    probes = own_code.probes_of(configs)
    return dump(configs) | ({_PROBES: probes} if probes else {})


def described(
    found: Mapping[str, Layer], holders: Mapping[str, Any], leaves: Mapping[str, Any]
) -> Table:
    """Return the content of hardware.json. Layers on the same hardware share an entry."""
    groups: list[tuple[Table, Table]] = []
    for name, layer in found.items():
        config = config_of(name, layer, leaves)
        if (group := next((group for group in groups if group[0] == config), None)) is None:
            groups.append(group := (config, {}))
        group[1][name] = geometry_of(layer.placement) | {
            "weights": layer.weights,
            "is_tied": layer.is_tied,
        }
    return {
        "tiles": [_recorded(config) | {"layers": members} for config, members in groups],
        "devices": {name: _recorded({"algorithm": rule_of(one)}) for name, one in holders.items()},
    }


class SavedHardware:
    """What hardware.json says. It never imports: users' code must be among the objects at hand."""

    def __init__(self, content: Table, custom: Mapping[str, Any]) -> None:
        self.holders: dict[str, Table] = content["devices"]
        self.layers = {
            name: entry for group in content["tiles"] for name, entry in group["layers"].items()
        }
        self.configs = {
            name: {key: group[key] for key in _CONFIG if key in group}
            for group in content["tiles"]
            for name in group["layers"]
        }
        self._at_hand = own_code.AtHand(custom)
        self._own: dict[str, dict[str, own_code.Code]] = {}

    def differences(self, name: str, saved: Table, own: Mapping[str, Any]) -> list[str]:
        """Return a phrase for each setting in which a layer's or a holder's saved tables differ."""
        code = self._own[name] = own_code.code_in(own)
        self._at_hand.add(code)
        saved = config_tables.with_estimator(saved, own.get("memory"))
        tables, mine = {key: saved[key] for key in own}, dump(own)
        phrases = list(_unlike("", tables, mine))
        changed = [] if phrases else self._at_hand.changed(tables, saved.get(_PROBES), code)
        if not phrases and not changed:
            return []
        try:  # Building fills in the settings that are newer than the checkpoint.
            built = self.built(saved, name)
        except UnknownCodeError:
            errors = (own_code.refusal(*pair, saved.get(_PROBES), True) for pair in changed)
            phrases += [error.difference for error in errors]
        else:
            phrases = list(_unlike("", dump(built), mine)) or self._at_hand.unlike(built, code)
        return [f"{name} has {phrase}" for phrase in phrases]

    def built(self, saved: Table, name: str = "") -> dict[str, Any]:
        """Return the configs of the saved tables of a layer, or of a holder of devices."""
        own, probes, kinds = self._own.get(name, {}), saved.get(_PROBES), []

        def resolve(path: str, code: str) -> Any:
            found = self._at_hand.find(path, code, own.get(path), probes)
            kinds.extend([(path, code)] if path.endswith(".kind") else [])
            return found

        try:
            configs = {
                key: config_tables.build(f"{key}.", _STARTS[key], table, resolve)
                if table and key in _STARTS
                else table
                for key, table in saved.items()
                if key != _PROBES
            }
        except (TypeError, ValueError) as error:
            if not kinds or isinstance(error, UnknownCodeError):
                raise
            fault = f"whose settings the one here refuses ({error})"
            raise UnknownCodeError(*kinds[-1], fault) from None
        if probes and (changed := self._at_hand.changed(saved, probes, own_code.code_in(configs))):
            raise own_code.refusal(*changed[0], probes, is_at_hand=True)
        return configs

    def placement(self, name: str, bias_shape: tuple[int, ...] | None, is_read: bool) -> Placement:
        """Return the static facts of a saved layer. One that is not read needs no user's code."""
        entry, saved = self.layers[name], self.configs[name]
        configs = self.built(saved, name) if is_read else self._without_unknown(saved, name)
        axes = Axes(tuple(entry["rows"]), tuple(entry["columns"]))
        facts = entry["groups"], len(entry["weights"]) > 1, configs["memory"], axes, bias_shape
        return Placement(configs["tile"], tuple(entry["shape"]), *facts)

    def _without_unknown(self, saved: Table, name: str) -> dict[str, Any]:
        """Return a layer's tile and memory, less the code that is not at hand."""

        def part(key: str) -> Any:
            with contextlib.suppress(UnknownCodeError):
                return self.built({k: saved[k] for k in (key, _PROBES) if k in saved}, name)[key]

        plain = saved["tile"] | {"weight_noise": None}
        tile = part("tile") or config_tables.build("", TileConfig(), plain, lambda *_: _stand_in)
        return {"tile": tile, "memory": part("memory")}


def _stand_in(*arguments: Any) -> Any:
    """Take the place of a saved tile's function that is not at hand. It is never applied."""
    return arguments[-1]


def _unlike(path: str, saved: Any, own: Any) -> Iterator[str]:
    def kind(table: Any) -> Any:
        return table.get("kind", table.get("name", "set")) if isinstance(table, dict) else table

    if isinstance(saved, dict) and isinstance(own, dict) and kind(saved) == kind(own):
        for key in saved | own:
            yield from _unlike(f"{path}.{key}".lstrip("."), saved.get(key), own.get(key))
    elif code_names.is_name(saved) and unprobed.without_checksum(saved) == own:
        return
    elif saved != own and (own is not ... or saved is None):
        first, second = (checks.describe(kind(value)) for value in (saved, own))
        yield f"{path} {first} in the checkpoint and {second} here"


def choose(choice: str | None, differences: list[str]) -> None:
    """Refuse differences between which the user has not chosen."""
    if differences and choice is None:
        count = len(differences) - 1
        more = (
            f", and {count} more setting{'s differ' if count > 1 else ' differs'}" if count else ""
        )
        raise ValueError(
            f"{differences[0]}{more}; pass hardware='saved' for the checkpoint's hardware, or"
            " hardware='own' to put its weights on this one"
        )

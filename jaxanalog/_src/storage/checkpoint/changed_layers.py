"""Loading layers whose tiles, or memory, are not the saved ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxanalog._src.base.jax import meshes
from jaxanalog._src.frontends.adapters import adapter_of, is_nnx
from jaxanalog._src.model import reconfiguration
from jaxanalog._src.model.conversion import kernel_placement as mount
from jaxanalog._src.read.crossbar.layer_state import (
    ATTACHMENTS,
    OVERRIDES,
    PROGRAMMING,
    TILE_ARRAYS,
    Crossbar,
    Placement,
    Programming,
)
from jaxanalog._src.storage.checkpoint import array_store, hardware_record, leaf_names, state_parts
from jaxanalog._src.storage.checkpoint.filling import Filler
from jaxanalog._src.storage.checkpoint.hardware_record import SavedHardware

_ARRAYS = (*TILE_ARRAYS, *ATTACHMENTS)


class Layers:
    """The layers of one part that differ from the checkpoint's."""

    def __init__(self, part: str, tree: Any, hardware: SavedHardware, filler: Filler) -> None:
        self._part, self._tree, self._hardware, self._filler = part, tree, hardware, filler
        self._leaves, self._rebuild = leaf_names.flatten(part, tree)
        self._entries = filler.saved.record["arrays"]
        own = hardware_record.layers(part, tree, self._leaves)
        saved = {k: v for k, v in hardware.layers.items() if leaf_names.is_within(k, [part])}
        # A layer whose kernel only one side has is missing, or unexpected.
        self._own = {k: v for k, v in own.items() if v.weights[0] in self._entries}
        self._saved = {k: v for k, v in saved.items() if v["weights"][0] in self._leaves}
        found = {name: self._differences(name) for name in self._saved | self._own}
        self.changed = [name for name, phrases in found.items() if phrases]
        self.differences = (
            [p for phrases in found.values() for p in phrases] if own and saved else []
        )
        """Those that need a choice. With a digital side there is only one hardware."""

    @property
    def has_other_tiles(self) -> bool:
        """Whether any of them differs in more than its programming and its overrides."""
        return any(
            self._placement(name, True).tile != self._own[name].placement.tile
            for name in self.changed
        )

    def _differences(self, name: str) -> list[str]:
        if name not in self._own or name not in self._saved:
            here, there = ("analog", "digital") if name in self._own else ("digital", "analog")
            return [f"{name} is {there} in the checkpoint and {here} here"]
        saved, own = self._saved[name], hardware_record.geometry_of(self._own[name].placement)
        for key in (key for key in own if saved[key] != own[key]):
            raise ValueError(
                f"{name} has {key} {saved[key]} in the checkpoint and {own[key]} here; load it into"
                " the model that was saved"
            )
        config = hardware_record.config_of(name, self._own[name], self._leaves)
        return self._hardware.differences(name, self._hardware.configs[name], config)

    def moved(self, choice: str | None) -> Any:
        """Return the part on the chosen hardware, and tell the filler what is left to load."""
        exceptions, changed = self._filler.exceptions, {}
        if not self.changed:
            return self._tree
        for name in self.changed if choice == "saved" else ():
            self._check_adoptable(name)
        placements = {name: self._placement(name, choice == "saved") for name in self.changed}
        weights = {k: self._leaves[k] for name in self.changed for k in self._weights(name)}
        arrays = array_store.read(self._filler.saved, weights | self._tile_arrays(placements))
        exceptions.given |= {k: arrays[k] for k in weights}
        model, back = state_parts.for_adapter(self._rebuild(self._leaves | exceptions.given))
        crossbars = adapter_of(model).crossbars(model) if self._own else {}
        for name, placement in placements.items():
            old, path = self._crossbar(name, placement, arrays), name.partition("/")[2]
            if name not in self._own:
                new = self._folded(name, old)
            elif self._part != state_parts.MODEL or path not in crossbars:
                raise ValueError(f"{name} is not on the saved hardware; load it as the model")
            elif choice == "saved":
                new = changed[path] = _adopted(old, crossbars[path])
            else:
                changed[path] = self._refitted(name, old, crossbars[path])
                new = old if _has_same_scales(old, changed[path]) else self._folded(name, old)
            exceptions.given |= dict(zip(self._names(name), (new.kernel, new.bias), strict=False))
            exceptions.aside += [f"{name}/{array}" for array in _ARRAYS]
        streams = [f"{name}/noise_rngs" for name in self.changed]
        moments = tuple(
            f"{name.removeprefix(self._part)}/{a}" for name in self.changed for a in TILE_ARRAYS
        )
        exceptions.optional.append(
            lambda k: leaf_names.is_within(k, streams) or k.endswith(moments)
        )
        return back(_holding(model, changed)) if changed else self._tree

    def _check_adoptable(self, name: str) -> None:
        if name not in self._own or name not in self._saved:
            fault = self._differences(name)[0]
        elif len(self._saved[name]["weights"]) != len(self._own[name].weights):
            fault = f"{name} has another tile.analog_bias in the checkpoint"
        else:
            return
        raise ValueError(
            f"hardware is 'saved', but {fault}, which loading cannot change; convert the model as"
            " the saved one was, or pass hardware='own'"
        )

    def _names(self, name: str) -> list[str]:
        """Return the names of a layer's weights, as the checkpoint has them on tiles or would."""
        return self._saved[name]["weights"] if name in self._saved else self._own[name].weights

    def _weights(self, name: str) -> list[str]:
        """Return the names of those that are on tiles on either side."""
        names = [*self._names(name), *(self._own[name].weights if name in self._own else [])]
        if not all(k in self._leaves and k in self._entries for k in names):
            raise ValueError(
                f"{name} has a bias on one side only; load into the model that was saved"
            )
        return names

    def _tile_arrays(self, placements: dict[str, Placement]) -> dict[str, Any]:
        """Return what the arrays that the saved tiles keep are to be like."""
        return {
            k: _beside(self._leaves[self._names(name)[0]], placement, entry)
            for name, placement in placements.items()
            for prefixes in [[f"{name}/{array}" for array in _ARRAYS if name in self._saved]]
            for k, entry in self._entries.items()
            if leaf_names.is_within(k, prefixes)
        }

    def _crossbar(self, name: str, placement: Placement, arrays: dict[str, Any]) -> Crossbar:
        """Return a saved layer. A digital one has the model's placement, and only weights."""
        kernel, *bias = (arrays[k] for k in self._names(name))
        own = {k: arrays[f"{name}/{k}"] for k in TILE_ARRAYS if f"{name}/{k}" in arrays}
        programming = _under(f"{name}/{PROGRAMMING}/", arrays)
        return Crossbar(
            kernel,
            bias[0] if bias else None,
            placement,
            programming=Programming(**programming) if programming else None,
            overrides=_under(f"{name}/{OVERRIDES}/", arrays) or None,
        ).with_variables(own)

    def _placement(self, name: str, is_read: bool) -> Placement:
        if name not in self._saved:
            return self._own[name].placement.unprogrammed
        kernel, *bias = (array_store.shape_of(self._entries[k]) for k in self._names(name))
        depth = len(kernel) - len(self._saved[name]["shape"])
        return self._hardware.placement(name, bias[0][depth:] if bias else None, is_read)

    def _folded(self, name: str, old: Crossbar) -> Crossbar:
        """Return a saved layer with its learned output scales in its weights."""
        if mount.has_learned_scales(old) and self._saved[name]["is_tied"]:
            raise ValueError(
                f"out_scale of {name} would move into a weight that another layer shares; load it"
                " into a model with the same out_scale"
            )
        return Crossbar(*mount.digital(old), old.placement)

    def _refitted(self, name: str, old: Crossbar, own: Crossbar) -> Crossbar:
        """Return the model's own tiles, with the saved weights and all else that applies."""
        was, now, is_saved = old.placement, own.placement, name in self._saved
        is_placed = is_saved and was.layout == now.layout
        keeps = {
            "weight_scale": is_placed and was.tile.weight_scaling == now.tile.weight_scaling,
            "out_scale": _has_same_scales(old, own),
            "adc_range": is_saved and was.has_adc_ranges_of(now),
            "periphery": True,
        }
        is_bound = is_saved and (was.programmed_settings, was.memory) == (
            now.programmed_settings,
            now.memory,
        )
        keeps[PROGRAMMING] = is_bound and keeps["out_scale"]
        if now.tile.wires:  # Their values went into the programming.
            keeps[PROGRAMMING] &= not any(
                "wires." in k for c in (old, own) for k in (c.overrides or {})
            )
        if now.memory and not keeps[PROGRAMMING]:
            raise ValueError(
                f"{name} is programmed, and the saved weights void that; load them into the model"
                " that was passed to program, and program it again"
            )
        source = old if keeps["out_scale"] else self._folded(name, old)
        bias = source.bias if was.has_bias and now.has_bias else own.bias
        new = mount.restarted(name, dataclasses.replace(own, kernel=source.kernel, bias=bias))
        kept = {k: a for k, a in old.variables.items() if keeps.get(k) and k in own.variables}
        ranges = reconfiguration.ranges_for(new, old) if is_saved else {}
        new = new.with_variables(kept | ranges)
        return new.with_programming(new.programming, now.memory)


def _has_same_scales(old: Crossbar, own: Crossbar) -> bool:
    was, now = old.placement, own.placement
    return was.has_bias == now.has_bias and now.has_out_scales_of(was)


def _adopted(old: Crossbar, own: Crossbar) -> Crossbar:
    placement = dataclasses.replace(
        own.placement, tile=old.placement.tile, memory=old.placement.memory
    )
    return dataclasses.replace(old, placement=placement)


def _under(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): a for k, a in arrays.items() if k.startswith(prefix)}


def _beside(kernel: Any, placement: Placement, entry: array_store.Entry) -> jax.ShapeDtypeStruct:
    """Return what a saved array of a layer's tiles is to be like: on its kernel's devices."""
    shape, sharding = array_store.shape_of(entry), array_store.sharding_of(kernel)
    if isinstance(sharding, NamedSharding):
        spec = meshes.beside(kernel.shape, tuple(sharding.spec), placement.kernel_layout)(shape)
        sharding = sharding.update(spec=meshes.partition(spec))
    return jax.ShapeDtypeStruct(shape, jnp.dtype(entry["dtype"]), sharding=sharding)


def _holding(model: Any, changed: dict[str, Crossbar]) -> Any:
    adapter = adapter_of(model)
    if not is_nnx(model):
        return adapter.with_crossbars(model, changed)
    # The key only gives the new streams a shape: the checkpoint has their state.
    model = adapter.with_streams(
        adapter.holding(model, changed), jax.random.key(0), only_missing=True
    )
    if any(crossbar.placement.memory for crossbar in changed.values()):
        adapter.evaluate(model)
    return model

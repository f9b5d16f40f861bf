"""Changing the config of a model's crossbars, and fitting their arrays to the new one."""

import zlib
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks, overrides, prng
from jaxanalog._src.model import adc_ranges
from jaxanalog._src.model.array_placement import beside
from jaxanalog._src.model.programming import Crossbars, named
from jaxanalog._src.read.crossbar import LEARNED, Crossbar
from jaxanalog._src.read.tile_config import TileConfig

_RANGES = ("input_range", "range_count")
_EXAMPLE = "a dict by dotted path, such as {'forward.out_noise': 0.1}"


def layer_key(key: Array | None, path: str, purpose: str) -> Array:
    """Return the key of the layer at `path` for one purpose, which the error for no key names."""
    if key is None:
        raise ValueError(f"key is None, but {named(path)} now needs {purpose}; pass key=")
    return jax.random.fold_in(checks.key("key", key), zlib.crc32(f"{path}:{purpose}".encode()))


def _periphery(key: Array | None, path: str, crossbar: Crossbar) -> Array:
    seeds = prng.seeds(layer_key(key, path, "fixed variations"), *crossbar.stack)
    return prng.to_floats(seeds)


def redraw(crossbars: Crossbars, key: Array) -> Crossbars:
    """Give each crossbar the fixed variations of another periphery."""
    return {
        path: c if c.periphery is None else replace(c, periphery=_periphery(key, path, c))
        for path, c in crossbars.items()
    }


def override(crossbars: Crossbars, values: Mapping[str, ArrayLike]) -> Crossbars:
    """Override continuous fields, and return those crossbars that have their effects."""
    checks.instance("values", values, kind=Mapping, example=_EXAMPLE)
    changed: Crossbars = {}
    for name, value in values.items():
        errors = []
        for path, crossbar in crossbars.items():
            try:
                number = overrides.checked(crossbar.placement.tile, name, value)
            except ValueError as error:
                errors.append(error)
            else:
                check_unbound(path, crossbar, name)
                changed[path] = changed.get(path, crossbar).with_overrides({name: number})
        if len(errors) == len(crossbars):
            raise errors[0]
    return changed


def check_unbound(path: str, crossbar: Crossbar, name: str) -> None:
    """Refuse to override a field of the wires, which a layer's programming has built in."""
    if name.startswith("wires.") and crossbar.programming is not None:
        raise ValueError(
            f"{name} cannot change in {named(path)}, which is programmed; change it in the model"
            " that was passed to program"
        )


def configure(
    crossbars: Crossbars, changes: Mapping[str, object] | TileConfig, key: Array | None
) -> Crossbars:
    """Return the crossbars under changed configs, with their arrays fitted to those."""
    if not isinstance(changes, TileConfig):
        checks.instance("changes", changes, kind=Mapping, example=f"a TileConfig, or {_EXAMPLE}")

    def one(path: str, old: Crossbar) -> Crossbar:
        if isinstance(changes, TileConfig):
            return _refitted(path, old, changes, (), key)
        return _refitted(path, old, old.placement.tile.replace(changes), tuple(changes), key)

    return {path: one(path, crossbar) for path, crossbar in crossbars.items()}


def _refitted(
    path: str, old: Crossbar, tile: TileConfig, given: tuple[str, ...], key: Array | None
) -> Crossbar:
    """Return one crossbar under the config `tile`. `given` are the fields that the user named."""
    was, new = old.placement.tile, old.with_tile(tile)
    if tile.analog_bias != was.analog_bias:
        raise ValueError(
            f"analog_bias is {tile.analog_bias}, which changes what kind of parameter the bias is;"
            " build or convert the model with it"
        )
    is_moved = new.placement.layout != old.placement.layout
    is_rescaled = is_moved or tile.weight_scaling != was.weight_scaling
    is_rescaled |= (tile.input_scale, tile.learned_clip) != (was.input_scale, was.learned_clip)
    is_rescaled |= any(name.startswith("weight_scaling") for name in given)
    is_folded = not new.placement.keeps_learned_arrays_of(old.placement)
    is_rewired = any(name.startswith("wires.") for name in (old.overrides or {}))
    is_void = (
        is_rescaled
        or is_folded
        or is_rewired
        or new.placement.programmed_settings != old.placement.programmed_settings
    )
    if old.programming is not None and is_void:
        raise ValueError(
            f"{named(path)} is programmed, and this change moves its weights to other devices or"
            " wires; configure the model before it is programmed"
        )
    if is_folded:
        kernel, bias = old.over_stack(Crossbar.folded)
        new = replace(new, kernel=kernel, bias=bias)

    void = {"weight_scale": is_rescaled, "adc_range": True}
    void |= dict.fromkeys(_RANGES, True) | dict.fromkeys(LEARNED, is_folded)
    kept = {
        k: v for k, v in old.variables.items() if k in new.placement.array_specs and not void.get(k)
    }
    has_new_inputs = not {"input_range", "input_range.initial"}.isdisjoint(given)
    kept |= {} if has_new_inputs else ranges_for(new, old)
    new = completed(path, Crossbar(new.kernel, new.bias, new.placement).with_variables(kept), key)
    if "input_range.initial" in given and tile.input_range and tile.input_range.warm_up:
        count = jnp.full_like(new.warm_up_calls, tile.input_range.warm_up)
        new = replace(new, range_count=count)  # A range that is asked for by name is set.
    return replace(adc_ranges.carried(path, old, new, has_new_inputs), programming=old.programming)


def completed(path: str, crossbar: Crossbar, key: Array | None) -> Crossbar:
    """Return a crossbar with the first value of each array that it lacks for its config."""

    def initial(name: str) -> Array:
        if name == "periphery":
            return _periphery(key, path, crossbar)
        return crossbar.placement.initial(name, lambda: layer_key(key, path, name))

    new = {
        name: jnp.full((*crossbar.stack, *shape), initial(name), jnp.float32)
        for name, (shape, _) in crossbar.placement.array_specs.items()
        if name not in crossbar.variables
    }
    return crossbar.with_variables(beside(crossbar.kernel, new))


def ranges_for(new: Crossbar, old: Crossbar) -> dict[str, Array]:
    """Return the input ranges of `old` and their warm-up counts, fitted to the tiles of `new`.

    Ranges are for the scaled inputs, so they come with any input scales, or not at all.
    """
    scales = {} if old.input_scale is None else {"input_scale": old.input_scale}
    if scales and not new.placement.tile.input_scale:
        return {}
    shared = old.variables.keys() & new.placement.array_specs
    kept = {name: old.variables[name] for name in _RANGES if name in shared}
    was, now = old.placement.tile.input_range, new.placement.tile.input_range
    if was and now:
        is_untouched = kept["input_range"] == was.initial
        kept["input_range"] = jnp.where(is_untouched, now.initial, kept["input_range"])
    if new.placement.layout.inputs == old.placement.layout.inputs:
        return kept | scales
    return {name: _resplit(values, old, new) for name, values in kept.items()} | scales


def _resplit(values: Array, old: Crossbar, new: Crossbar) -> Array:
    """Give each new input tile the largest value among the old ones that it overlaps."""
    values = values.reshape(*old.stack, old.placement.groups, -1)
    lines = old.placement.kernel_layout.inputs.repeat(jnp.abs(values), -1)
    if new.placement.has_bias:
        lines = jnp.concatenate([lines, lines[..., -1:]], -1)
    return new.placement.layout.inputs.apply(lines, lines.ndim - 1).max(-1).reshape(*old.stack, -1)

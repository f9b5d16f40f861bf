"""The crossbars in Linen's variables.

A kernel's box knows its tiles and holds what `ATTACHMENTS` names, so that both go wherever the
parameters go, as into `nn.scan`. The other arrays lie beside it, or in the collection "analog".
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import FrozenDict, freeze
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.model.programming import Crossbars, rewritten
from jaxanalog._src.model.reconfiguration import completed
from jaxanalog._src.read.crossbar.layer_state import ATTACHMENTS, TILE_ARRAYS, Crossbar
from jaxanalog._src.traces.analog_weight import AnalogWeight
from jaxanalog._src.traces.paths import content, with_content

COLLECTION = "analog"
UNMARKED = "has lost its analog mark; load weights with ja.linen.with_weights"
REMEDY = (
    f"pass all of init's variables, with the collection {COLLECTION!r}, and name that in the"
    " variable_axes or variable_broadcast of nn.scan, nn.vmap or nn.RNN"
)


def marked_layers(tree: Mapping, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """Yield the path and the parameters of each analog layer."""
    if getattr(tree.get("kernel"), "_placement", None) is not None:
        yield path, tree
    elif "kernel" in tree and not tree.keys().isdisjoint(TILE_ARRAYS):
        raise ValueError(f"{'/'.join((*path, 'kernel'))} {UNMARKED}")
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from marked_layers(value, (*path, name))


def at(tree: Any, path: tuple) -> Any:
    """Return the part of nested dicts at a path, or an empty one."""
    for name in path:
        tree = tree.get(name, {})
    return tree


def check_variables(variables: Any) -> None:
    """Refuse what is not a model's variables."""
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("variables has no 'params'; pass what init returns, or {'params': params}")


def same_kind(variables: Any, result: dict) -> Any:
    """Return new variables without an empty collection of the tiles, frozen if the old ones are."""
    state = _pruned(result.pop(COLLECTION, {}))
    result |= {COLLECTION: state} if state else {}
    return freeze(result) if isinstance(variables, FrozenDict) else result


def crossbars(
    variables: Mapping[str, Any], key: Array | None = None, needs_any: bool = True
) -> Crossbars:
    """Return the crossbars by their layers' paths. With a key, missing arrays are created."""
    check_variables(variables)
    found = {}
    for path, params in marked_layers(variables["params"]):
        box, held = params["kernel"], {**at(variables, (COLLECTION, *path)), **params}
        own = {name: content(held[name]) for name in box._placement.array_specs if name in held}
        bias = content(params["bias"]) if box._placement.has_bias else None
        text, crossbar = "/".join(path), Crossbar(box[...], bias, box._placement)
        crossbar = crossbar.with_variables(own | (box._held or {}))
        found[text] = crossbar if key is None else completed(text, crossbar, key)
        found[text].check(REMEDY)
    if needs_any and not found:
        raise ValueError(
            "variables has no analog kernel; make some with ja.linen.convert, and load other"
            " weights into those with ja.linen.with_weights"
        )
    return found


def with_crossbars(variables: Any, changed: Crossbars) -> Any:
    """Return new variables with other crossbars."""
    result = unfrozen(variables)
    for path, params in marked_layers(result["params"]):
        if (crossbar := changed.get("/".join(path))) is not None:
            others = result.setdefault(COLLECTION, {})
            for name in path:
                others = others.setdefault(name, {})
            _hold(params, others, crossbar)  # type: ignore[arg-type]
    return same_kind(variables, result)


def biases(variables: Mapping[str, Any]) -> dict[str, Array | None]:
    """Return each analog layer's bias, whether that is analog or not."""
    layers = marked_layers(variables["params"])
    return {"/".join(path): content(params.get("bias")) for path, params in layers}


def with_biases(variables: Any, changed: Mapping[str, Array]) -> Any:
    """Return new variables with other biases."""
    result = unfrozen(variables)
    for path, params in marked_layers(result["params"]):
        if (bias := changed.get("/".join(path))) is not None:
            params["bias"] = with_content(params["bias"], bias)
    return same_kind(variables, result)


def _hold(params: dict, others: dict, crossbar: Crossbar) -> None:
    box, placement, variables = params["kernel"], crossbar.placement, crossbar.variables
    params["kernel"] = AnalogWeight(
        with_content(box.value, crossbar.kernel),
        {name: variables[name] for name in ATTACHMENTS if name in variables} or None,
        placement,
        box._first_tile or (None if placement.tile == box._placement.tile else box._placement.tile),
    )
    if placement.has_bias:
        bias = with_content(params["bias"], crossbar.bias)
        params["bias"] = dataclasses.replace(bias, _placement=placement.unprogrammed)
    for name in TILE_ARRAYS:
        params.pop(name, None)
        others.pop(name, None)
        if name in variables:
            (params if placement.is_parameter(name) else others)[name] = variables[name]


def with_weights(variables: Any, source: Mapping[str, Any]) -> Any:
    """Return an analog model's variables with the arrays of `source`, such as its digital twin's.

    What `source` lacks, such as ranges and scales, stays as it is. A chip stays one, as in
    `ja.models.set_weights`.
    """
    before = crossbars(variables)
    plain = {path: c.unprogrammed for path, c in before.items()}
    checks.instance("source", source, kind=Mapping, example="variables, as init returns them")
    flat = traverse_util.flatten_dict(unfrozen(with_crossbars(variables, plain)))
    names = {"/".join(path): path for path in flat}
    for path, value in traverse_util.flatten_dict(unfrozen(source)).items():
        name = checks.choice("an entry of source", "/".join(path), options=list(names))
        (old, *rest), structure = jax.tree.flatten(flat[names[name]])
        new = jnp.asarray(jax.tree.leaves(value)[0], old.dtype)
        if new.shape != old.shape:
            raise ValueError(
                f"{name} has shape {new.shape} in source; use the model's, {old.shape}"
            )
        flat[names[name]] = jax.tree.unflatten(structure, [new, *rest])
    result = same_kind(variables, traverse_util.unflatten_dict(flat))
    return with_crossbars(result, rewritten(before, crossbars(result)))


def unfrozen(tree: Any) -> Any:
    """Return new dicts around the same boxes and arrays."""
    return {k: unfrozen(v) for k, v in tree.items()} if isinstance(tree, Mapping) else tree


def _pruned(tree: dict) -> dict:
    pruned = {k: _pruned(v) if isinstance(v, dict) else v for k, v in tree.items()}
    return {k: v for k, v in pruned.items() if not isinstance(v, dict) or v}

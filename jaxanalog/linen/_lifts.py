"""Getting keys and state to layers inside `nn.scan` and `nn.vmap`, whose filters name neither.

For the length of a call they travel in the kernel's box, and so are sliced as the kernel is.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn

from jaxanalog._models.settings import layer_key
from jaxanalog.linen._crossbars import (
    COLLECTION,
    at,
    crossbars,
    marked_layers,
    unfrozen,
    with_crossbars,
)
from jaxanalog.traces._weight import AnalogWeight, is_analog

READS, WEIGHTS = "noise", "weight_noise"
CARRIED, WARMING = "carried", "warming"


def carrying(module: Any, lifted: Mapping[str, bool], function: Callable[[Any], Any]) -> Any:
    """Return `function(module)`. `lifted` says of each such layer whether its steps share a kernel.

    Those get no key for their reads, since each step would repeat the noise.
    """
    keys = {name: module.make_rng(name) for name in (READS, WEIGHTS) if module.has_rng(name)}
    state = module.variables.get(COLLECTION, {})

    def pack(variables: Any) -> Any:
        variables = unfrozen(variables)
        for path, params in marked_layers(variables.get("params", {})):
            box, name = params["kernel"], "/".join(path)
            if name in lifted:
                stack = box.shape[: len(box.shape) - len(box._mounting.shape)]
                carried = dict(at(state, path)) | {
                    stream: jax.random.split(layer_key(key, name, stream), stack)
                    for stream, key in keys.items()
                    if stream == WEIGHTS or not lifted[name]
                }
                carried |= {WARMING: None} if module.is_mutable_collection(COLLECTION) else {}
                held = (box._held or {}) | {CARRIED: carried}
                params["kernel"] = dataclasses.replace(box, _held=held)
        return variables

    def unpack(variables: Any) -> Any:
        def bare(box: Any) -> Any:
            if not isinstance(box, AnalogWeight) or not box._held:
                return box
            held = {name: value for name, value in box._held.items() if name != CARRIED}
            return dataclasses.replace(box, _held=held or None)

        return jax.tree.map(bare, variables, is_leaf=is_analog)

    is_mutable = module.is_mutable_collection("params")
    return nn.map_variables(function, "params", pack, unpack, mutable=is_mutable)(module)


def store_missing(module: Any) -> None:
    """After `init`, create the state that layers could not create inside their lifts."""
    if not module.is_mutable_collection(COLLECTION) or not module.variables.get("params"):
        return
    state = crossbars(module.variables, module.make_rng("params"), needs_any=False)
    for name, tree in with_crossbars(module.variables, state).get(COLLECTION, {}).items():
        module.put_variable(COLLECTION, name, tree)

"""The forms in which users hold a model and an optimizer, as the parts of a checkpoint."""

import dataclasses
import sys
from collections.abc import Callable, Mapping

import jax

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.front_end import is_nnx
from jaxanalog._src.storage.checkpoint.leaf_names import is_graph, nodes
from jaxanalog._src.tile.tile_state import TileState

MODEL, OPTIMIZER, EXTRA = PARTS = ("model", "optimizer", "extra")
_TRAINING = ("step", "opt_state")
"""The fields of a `TrainState` that are saved as the optimizer."""


def is_train_state(model: PyTree) -> bool:
    """Return whether a model is Flax's `TrainState`, or like it."""
    return dataclasses.is_dataclass(model) and all(
        hasattr(model, k) for k in ("params", "tx", *_TRAINING)
    )


def split(model: PyTree, optimizer: PyTree, extra: PyTree) -> dict[str, PyTree]:
    """Return a checkpoint's parts by name, without those that are None.

    A `TrainState` gives both a model and an optimizer. An optax transformation stays as it is.
    """
    if not is_graph(model) and not jax.tree.leaves(model):
        raise ValueError("model holds no arrays; pass an NNX module, or in Linen the variables")
    if is_train_state(model):
        if optimizer is not None:
            raise ValueError("optimizer is given, but a TrainState has its own; leave it out")
        fields = [f.name for f in dataclasses.fields(model) if f.metadata.get("pytree_node", True)]
        optimizer = {name: getattr(model, name) for name in _TRAINING}
        model = {name: getattr(model, name) for name in fields if name not in _TRAINING}
    elif optimizer is not None and not is_transformation(optimizer):
        is_object = any(map(is_graph, jax.tree.leaves(optimizer, is_leaf=is_graph)))
        optimizer = optimizer if is_object else {"opt_state": optimizer}
    parts = zip(PARTS, (model, optimizer, extra), strict=True)
    return {name: part for name, part in parts if part is not None}


def joined(model: PyTree, parts: Mapping[str, PyTree]) -> tuple[PyTree, PyTree, PyTree]:
    """Return the model, the optimizer and the extra arrays of parts, in the forms of the user's."""
    new, optimizer, extra = map(parts.get, PARTS)
    if is_train_state(model):
        fields: dict[str, PyTree] = {
            f.name: {} for f in dataclasses.fields(model) if f.name == "analog"
        }
        if "analog" in parts[MODEL] and not fields:
            raise ValueError(
                "the saved tiles keep arrays in the collection 'analog', which the TrainState"
                " lacks; give it a field of that name"
            )
        return dataclasses.replace(model, **fields | parts[MODEL] | parts[OPTIMIZER]), None, extra
    is_wrapped = isinstance(optimizer, dict) and optimizer.keys() == {"opt_state"}
    return new, parts[OPTIMIZER]["opt_state"] if is_wrapped else optimizer, extra


def is_transformation(optimizer: PyTree) -> bool:
    """Return whether an optimizer is optax's pair of functions, and not a state."""
    return all(callable(getattr(optimizer, name, None)) for name in ("init", "update"))


def initial_optimizer(given: PyTree, model: PyTree, optimizer: PyTree) -> PyTree:
    """Return the optimizer's part with a new state, made for the loaded `model`.

    `given` is the model as the user passed it, which may be a `TrainState` with a transformation.
    """
    tx: PyTree = given.tx if is_train_state(given) else getattr(optimizer, "tx", optimizer)
    if not is_transformation(tx):
        raise ValueError(
            "optimizer is a state that was made for the model's own tiles; with hardware='saved',"
            " pass the optax transformation itself, and get its state back"
        )
    if not is_nnx(model):
        params = model.get("params", model) if isinstance(model, Mapping) else model
        return ({} if optimizer is tx else optimizer) | {"opt_state": tx.init(params)}
    nnx = sys.modules["flax.nnx"]
    fresh = nnx.Optimizer(model, tx, wrt=getattr(optimizer, "wrt", nnx.Param))
    if optimizer is tx:
        return fresh
    optimizer = nnx.clone(optimizer)
    optimizer.opt_state = nnx.data(fresh.opt_state)
    return optimizer


def for_adapter(model: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Return a model as a front end takes it, and a function that restores the user's form."""
    if is_nnx(model) or nodes(MODEL, model, TileState) or not isinstance(model, Mapping):
        return model, lambda new: new
    if "params" in model:
        if "params" in model["params"]:  # A `TrainState` whose parameters are all the variables.
            return model["params"], lambda new: {**model, "params": new}
        return model, lambda new: new

    def bare(variables: PyTree) -> PyTree:
        if "analog" in variables:
            raise ValueError(
                "the saved tiles keep arrays in the collection 'analog'; pass the variables, as"
                " {'params': params}"
            )
        return type(model)(variables["params"])  # type: ignore[call-arg]

    return {"params": model}, bare

"""Putting a Linen model on a chip."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from flax.core import FrozenDict, freeze, unfreeze
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.frontends.linen.layer_survey import check_model
from jaxanalog._src.frontends.linen.linen_crossbars import crossbars, with_crossbars
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.model import batch_norm, programming
from jaxanalog._src.model.calibration import as_batches

Variables = Mapping[str, Any]
_STATISTICS = "batch_stats"


def program(model: nn.Module, variables: Variables, memory: Memory, *, key: Array) -> Variables:
    """Return the variables with each analog layer programmed into a memory.

    The parameters stay the targets. The result cannot be differentiated, and refuses the stream
    "weight_noise".
    """
    check_model(model)
    return with_crossbars(variables, programming.program(crossbars(variables), memory, key))


def drift(
    model: nn.Module,
    variables: Variables,
    *,
    seconds: ArrayLike,
    key: Array,
    memory: Memory | None = None,
) -> Variables:
    """Return the variables so many seconds after their programming. Times never add up.

    With a `memory`, they are programmed first. A traced time that is out of range gives NaN.
    """
    check_model(model)
    return with_crossbars(variables, programming.drift(crossbars(variables), seconds, key, memory))


def recalibrate_batch_norm(
    model: nn.Module, variables: Variables, batches: Any, *, key: Array, **options: Any
) -> Variables:
    """Return variables whose `nn.BatchNorm`s have the statistics of these batches, on this chip.

    As `ja.nnx.recalibrate_batch_norm`. `key` is for the read noise, and `options` go to
    `model.apply`: give those of an evaluation.
    """
    check_model(model)
    data, key = as_batches(batches), checks.key("key", key)
    if _STATISTICS not in variables:
        raise ValueError(f"variables has no {_STATISTICS!r}, so there is nothing to recalibrate")

    @jax.jit
    def statistics(variables: Variables, key: Array, *batch: Any) -> batch_norm.Statistics:
        with nn.intercept_methods(_on_this_batch):
            rngs = {"noise": key}
            _, new = model.apply(variables, *batch, rngs=rngs, mutable=[_STATISTICS], **options)
        flat = traverse_util.flatten_dict(new[_STATISTICS])
        return {p[:-1]: (flat[p], flat[(*p[:-1], "var")]) for p in flat if p[-1] == "mean"}

    each = (statistics(variables, jax.random.fold_in(key, i), *b) for i, b in enumerate(data))
    flat = traverse_util.flatten_dict(unfreeze(variables[_STATISTICS]))
    for path, pair in batch_norm.pooled(data, each).items():
        for name, value in zip(("mean", "var"), pair, strict=True):
            flat[(*path, name)] = jnp.asarray(value, flat[(*path, name)].dtype)
    result = {**variables, _STATISTICS: traverse_util.unflatten_dict(flat)}
    return freeze(result) if isinstance(variables, FrozenDict) else result


def _on_this_batch(call: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    """Make each batch normalisation use, and store, the statistics of its batch alone."""
    norm = context.module
    if not isinstance(norm, nn.BatchNorm) or context.method_name != "__call__":
        return call(*args, **kwargs)
    # The module is a copy that is bound for this call, so the user's own is not changed.
    object.__setattr__(norm, "use_running_average", False)
    object.__setattr__(norm, "momentum", 0.0)
    return call(*args[:1], **{k: v for k, v in kwargs.items() if k != "use_running_average"})

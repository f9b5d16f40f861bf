"""Putting an NNX model on a chip."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.frontends.nnx.nnx_crossbars import (
    M,
    check_evaluating,
    copied,
    crossbars,
    evaluating,
    with_crossbars,
)
from jaxanalog._src.hardware.memories.memory import Memory
from jaxanalog._src.model import batch_norm, programming
from jaxanalog._src.model.calibration import as_batches, call


def program(model: M, memory: Memory, *, key: Array) -> M:
    """Return a copy of the model with each analog layer programmed into a memory.

    The model must be in evaluation mode. The copy's parameters stay the targets, and it cannot be
    trained. `ja.models.set_weights` writes other weights into its devices.

    >>> import jax, jaxanalog as ja
    >>> model = ja.nnx.AnalogLinear(8, 2, tile=ja.presets.inference_tile, rngs=nnx.Rngs(0))
    >>> model.eval()
    >>> chip = ja.nnx.program(model, ja.presets.pcm_memory, key=jax.random.key(1))
    >>> ja.nnx.drift(chip, seconds=86_400, key=jax.random.key(2))(jnp.ones(8)).shape
    (2,)
    """
    check_evaluating(model)
    return with_crossbars(evaluating(model), programming.program(crossbars(model), memory, key))


def drift(model: M, *, seconds: ArrayLike, key: Array, memory: Memory | None = None) -> M:
    """Return a copy of the model so many seconds after its programming. Times never add up.

    With a `memory`, it is programmed first. A traced time that is out of range gives NaN.
    """
    check_evaluating(model)
    return with_crossbars(
        evaluating(model), programming.drift(crossbars(model), seconds, key, memory)
    )


def recalibrate_batch_norm(model: M, batches: Any, *, apply: Callable[..., Any] | None = None) -> M:
    """Return a copy whose `nnx.BatchNorm`s have the statistics of these batches, on this chip.

    This is the adaptation of Joshi et al., Nat. Commun. 11, 2473 (2020), with every example counted
    equally. `batches` and `apply` are as in `ja.inference.calibrate`.
    """
    check_evaluating(model)
    data, result, working = as_batches(batches), copied(model), copied(model)
    if not _norms(model):
        raise ValueError("model has no nnx.BatchNorm, so there is nothing to recalibrate")
    for norm in _norms(working).values():
        object.__setattr__(norm, "__class__", _on_each_batch(type(norm)))
        norm.momentum = 0.0

    @nnx.jit
    def statistics(model: Any, *batch: Any) -> batch_norm.Statistics:
        apply(model, *batch) if apply else call(model, batch)
        return {path: (norm.mean[...], norm.var[...]) for path, norm in _norms(model).items()}

    found = batch_norm.pooled(data, (statistics(working, *batch) for batch in data))
    for path, norm in _norms(result).items():
        norm.mean[...], norm.var[...] = (jnp.asarray(a, norm.mean.dtype) for a in found[path])
    return result


@functools.cache
def _on_each_batch(kind: Any) -> type:
    """Return a batch normalisation that uses its batch's statistics, however it is called."""

    def call(self: Any, x: Array, use_running_average: Any = None, **options: Any) -> Array:
        return kind.__call__(self, x, use_running_average=False, **options)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


def _norms(model: nnx.Module) -> dict[str, nnx.BatchNorm]:
    modules = nnx.iter_modules(model)
    return {str(path): module for path, module in modules if isinstance(module, nnx.BatchNorm)}

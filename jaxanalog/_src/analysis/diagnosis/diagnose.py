"""Working out a diagnosis."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxanalog._src.analysis.diagnosis import read_health, write_health
from jaxanalog._src.analysis.diagnosis.findings import Diagnosis, Row
from jaxanalog._src.base import checks
from jaxanalog._src.base.text_table import naturally
from jaxanalog._src.frontends.adapters import adapter_of, is_nnx
from jaxanalog._src.model import calibration
from jaxanalog._src.tile import bare_tile
from jaxanalog._src.tile.tile_state import TileState


def diagnose(
    model: Any,
    batches: Any,
    *,
    key: Array,
    apply: Callable[..., Any] | None = None,
    optimizer: Any = None,
    grads: Any = None,
    learning_rate: float | None = None,
) -> Diagnosis:
    """Measure what clips, saturates and drowns in noise in each analog layer.

    It compiles a program of its own and changes no argument, so training pays nothing for it. Each
    layer sees the analog network's activations, in evaluation mode, less any rows of zeros.

    Args:
        model: An NNX module, Linen's variables, or a `TileState`.
        batches: An array, or an iterable of arrays or of tuples of arguments.
        key: The source of the read noise.
        apply: If calling the model is not enough: `f(model, *batch)` for an NNX module, and
            otherwise `f(model, key, *batch)`.
        optimizer: The `nnx.Optimizer` or the optax state of in-memory training, for the bounds.
        grads: The traces of one batch, for the pulse trains. They need the two beside them.
        learning_rate: The rate at which they would be written.

    >>> import jax, jax.numpy as jnp, jaxanalog as ja
    >>> state = ja.tile.init(None, jnp.eye(4), ja.TileConfig(forward=ja.IO(dac_bound=1.0)))
    >>> diagnose(state, jnp.array([[0.5, 1, 1, 2]]), key=jax.random.key(0)).layers[""][0]
    0.25
    """
    adapter, data, key = adapter_of(model), calibration.as_batches(batches), checks.key("key", key)
    if apply is None and not is_nnx(model) and not isinstance(model, TileState):
        raise ValueError(
            "apply is None, but the model cannot be called; pass one, such as lambda variables,"
            " key, x: module.apply(variables, x, rngs={'noise': key})"
        )
    if grads is not None or learning_rate is not None:
        for name, value in {
            "optimizer": optimizer,
            "grads": grads,
            "learning_rate": learning_rate,
        }.items():
            if value is None:
                raise ValueError(
                    f"{name} is None; give optimizer, grads and learning_rate together"
                )
        learning_rate = checks.number("learning_rate", learning_rate, at_least=0)

    def call(model: Any, key: Array, *batch: Any) -> None:
        if not is_nnx(model):
            (apply or _forward)(model, key, *batch)
            return
        adapter.evaluate(model)
        apply(model, *batch) if apply else calibration.call(model, batch)

    crossbars = adapter.crossbars(model)
    sources = [write_health.scaled(crossbars)]
    if optimizer is not None:
        params = model.get("params", model) if isinstance(model, Mapping) else model
        sources.append(
            write_health.on_devices(crossbars, (params, optimizer), grads, learning_rate)
        )
    elif isinstance(model, TileState) and model.device is not None:
        sources.append(write_health.on_devices(crossbars, model, None, None))
    rows = {(p, n): Row() for p, c in crossbars.items() for n in range(int(np.prod(c.stack)))}
    for path, n, entries in itertools.chain(
        *sources, read_health.measured(adapter, model, call, data, key)
    ):
        rows[path, n] = rows[path, n]._replace(**{k: float(v) for k, v in entries.items()})
    named = {path + f"[{n}]" * bool(crossbars[path].stack): row for (path, n), row in rows.items()}
    return Diagnosis({path: named[path] for path in sorted(named, key=naturally)})


def _forward(state: TileState, key: Array, x: Array) -> Array:
    return bare_tile.forward(key, state, x)

"""`ja.diagnose`: measuring the health of each layer's reads and writes."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
from jax import Array

from jaxanalog._src.analysis.diagnosis import read_health, write_health
from jaxanalog._src.analysis.diagnosis.findings import Diagnosis, Row
from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.text_table import naturally
from jaxanalog._src.frontends.adapters import adapter_of
from jaxanalog._src.model import calibration
from jaxanalog._src.tile.tile_state import TileState


def diagnose(
    model: PyTree,
    batches: PyTree,
    *,
    key: Array,
    apply: Callable[..., object] | None = None,
    optimizer: PyTree = None,
    grads: PyTree = None,
    learning_rate: float | None = None,
) -> Diagnosis:
    """Measure what clips, saturates and drowns in noise in each analog layer.

    The diagnosis compiles a program of its own and changes no argument, so training is not slowed.
    Each layer sees the analog network's activations, in evaluation mode, less any rows of zeros.

    Args:
        model: An NNX module, Linen's variables, a `TileState` or an `AnalogMatrix`.
        batches: An array, or an iterable of arrays or of tuples of arguments.
        key: The source of the read noise.
        apply: If calling the model is not enough: `f(model, *batch)` for an NNX module, and
            otherwise `f(model, key, *batch)`.
        optimizer: The `nnx.Optimizer` or the optax state of in-memory training, which knows the
            devices' bounds.
        grads: The traces of one batch, from which the pulse trains are planned. They need
            `optimizer` and `learning_rate`.
        learning_rate: The rate at which `grads` would be written.

    >>> import jax, jax.numpy as jnp, jaxanalog as ja
    >>> state = ja.tile.init(None, jnp.eye(4), ja.TileConfig(forward=ja.IO(dac_bound=1.0)))
    >>> diagnose(state, jnp.array([[0.5, 1, 1, 2]]), key=jax.random.key(0)).layers[""][0]
    0.25
    """
    front_end = adapter_of(model)
    data, key = calibration.as_batches(batches), checks.key("key", key)
    if apply is None and front_end.as_function(model, key) is None:
        raise ValueError(
            "apply is None, but the model cannot be called; pass one, such as lambda variables,"
            " key, x: module.apply(variables, x, rngs={'noise': key})"
        )
    if grads is not None or learning_rate is not None:
        together = {"optimizer": optimizer, "grads": grads, "learning_rate": learning_rate}
        for name, value in together.items():
            if value is None:
                raise ValueError(
                    f"{name} is None; give optimizer, grads and learning_rate together"
                )
        learning_rate = checks.number("learning_rate", learning_rate, at_least=0)

    def call(model: PyTree, key: Array, *batch: PyTree) -> None:
        front_end.evaluate(model)
        if apply is not None:
            apply(model, *front_end.key_argument(key), *batch)
        elif (function := front_end.as_function(model, key)) is not None:
            calibration.call(function, batch)

    crossbars = front_end.crossbars(model)
    sources = [write_health.scaled(crossbars)]
    if optimizer is not None:
        params = model.get("params", model) if isinstance(model, Mapping) else model
        sources.append(
            write_health.on_devices(crossbars, (params, optimizer), grads, learning_rate)
        )
    elif isinstance(model, TileState) and model.device is not None:
        sources.append(write_health.on_devices(crossbars, model, None, None))
    sources.append(read_health.measured(model, call, data, key))
    rows = {(p, n): Row() for p, c in crossbars.items() for n in range(int(np.prod(c.stack)))}
    for path, n, entries in itertools.chain(*sources):
        rows[path, n] = rows[path, n]._replace(**{k: float(v) for k, v in entries.items()})
    named = {path + f"[{n}]" * bool(crossbars[path].stack): row for (path, n), row in rows.items()}
    return Diagnosis({path: named[path] for path in sorted(named, key=naturally)})

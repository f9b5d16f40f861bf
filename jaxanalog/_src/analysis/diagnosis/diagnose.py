"""Why a run does badly: `ja.diagnose`, and the table that it returns."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxanalog._src.analysis.diagnosis import read_health, write_health
from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.text_table import as_html, as_text, naturally
from jaxanalog._src.frontends.front_end import front_end_of
from jaxanalog._src.model import calibration
from jaxanalog._src.tile.tile_state import TileState


class Row(NamedTuple):
    """One layer's findings. Each is None where it does not apply, or lacks its arguments.

    Attributes:
        clipped_inputs: The share of inputs beyond the input range or the DAC's bound.
        clipped_outputs: The share of conversions beyond the ADC's bound, after any repeats.
        saturated_weights: The share of weights with a device within 2 % of its range from a bound.
            Without an optimizer, on tiles with weight scaling: those that fill 98 % of the scale.
        saturated_trains: The share of pulse trains that are too short for their row.
        snr_db: The power of the exact product over that of the analog one's error, in decibels.
    """

    clipped_inputs: float | None = None
    clipped_outputs: float | None = None
    saturated_weights: float | None = None
    saturated_trains: float | None = None
    snr_db: float | None = None


class _Trouble(NamedTuple):
    """The limit of one of a row's findings, and the advice for the layers that pass it."""

    limit: float
    advice: str
    is_minimum: bool = False

    def is_in(self, value: float | None) -> bool:
        """Return whether a finding is past the limit."""
        return value is not None and (value < self.limit if self.is_minimum else value > self.limit)


_TROUBLES = {
    "clipped_inputs": _Trouble(
        0.01, "Inputs clip in {}: calibrate the input range, or set forward.input_scaling."
    ),
    "clipped_outputs": _Trouble(
        0.01, "Outputs clip in {}: raise forward.adc_bound, or set forward.bound_management."
    ),
    "saturated_weights": _Trouble(
        0.1, "Weights sit at their bounds in {}: lower the rate, or give weight_scaling more room."
    ),
    "saturated_trains": _Trouble(
        0.1, "Pulse trains saturate in {}: lower the rate, or raise pulses.max_length."
    ),
    "snr_db": _Trouble(
        10, "The error hides the signal in {}: use weight_scaling, more bits or less noise.", True
    ),
}
_MOST_NAMED = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of `ja.diagnose`: what limits each layer. It prints as a table, with advice.

    Attributes:
        layers: A row for each layer, by path. It has the shares `clipped_inputs`,
            `clipped_outputs`, `saturated_weights` and `saturated_trains`, from 0 to 1, and `snr_db`
            in decibels. Stacked layers are numbered, as in "blocks/mlp[3]".

    >>> Diagnosis({"fc": Row(clipped_outputs=0.2, snr_db=30.0)}).advice
    ('Outputs clip in fc: raise forward.adc_bound, or set forward.bound_management.',)
    """

    layers: dict[str, Row]

    @property
    def advice(self) -> tuple[str, ...]:
        """A sentence for each kind of trouble: over 1 % clipped, 10 % saturated, or under 10 dB."""
        sentences = []
        rows = {path or "the model": row for path, row in self.layers.items()}
        for name, trouble in _TROUBLES.items():
            if paths := [path for path, row in rows.items() if trouble.is_in(getattr(row, name))]:
                more = f" and {len(paths) - _MOST_NAMED} more" * (len(paths) > _MOST_NAMED)
                sentences.append(trouble.advice.format(", ".join(paths[:_MOST_NAMED]) + more))
        if broken := [path for path, row in rows.items() if math.isnan(row.snr_db or 0)]:
            sentences.append(f"Values are not finite in {broken[0]}: lower the rate.")
        return tuple(sentences)

    def _content(self) -> tuple[list[list[str]], tuple[str, ...]]:
        cells = [["layer", *(name.replace("_", " ") for name in Row._fields[:-1]), "SNR, dB"]]
        for path, (*shares, snr_db) in self.layers.items():
            texts = ["" if share is None else f"{share:.1%}" for share in shares]
            cells.append([path or "(model)", *texts, "" if snr_db is None else f"{snr_db:.1f}"])
        return cells, self.advice or ("No layer clips, saturates or drowns its signal by much.",)

    def __repr__(self) -> str:
        cells, notes = self._content()
        return "\n".join([as_text(cells, left=(0,)), "", *notes])

    def _repr_html_(self) -> str:
        return as_html(*self._content())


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
    front_end = front_end_of(model)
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

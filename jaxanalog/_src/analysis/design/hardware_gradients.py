"""The derivatives of the expected loss with respect to the hardware."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array
from scipy import special

from jaxanalog._src.analysis.design import design_fields
from jaxanalog._src.analysis.design.trials import Trials
from jaxanalog._src.analysis.sweep.grid import times_of
from jaxanalog._src.base import checks
from jaxanalog._src.base.column_table import Columns
from jaxanalog._src.frontends.adapters import adapter_of
from jaxanalog._src.hardware.memories.memory import Memory, check_memory
from jaxanalog._src.read.converters.io_config import IO, adc, dac, rereads

_ALL = "(all)"
_STEP = 0.05
_TOLERANCE = 0.05
"""The check lets pass an error under this share of a field's effect."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Gradients(Columns):
    """A row for each "field" and "layer", and for each field one whose layer is "(all)".

    That one is for a change of the same size in every layer; a lone layer has no other. The further
    columns are the field's "value", the "gradient", its standard "error" over the chips, and
    "per_efold". That is the value times the gradient, which compares fields whatever their units.
    `table[name]` is a column.

    Attributes:
        labels: The first three columns.
        samples: Each chip's derivatives, `[rows, chips]`.
        losses: Each chip's loss.
    """

    labels: dict[str, list[Any]]
    samples: np.ndarray
    losses: np.ndarray

    @property
    def columns(self) -> dict[str, list[Any]]:
        """All columns by name."""
        mean, fields = self.samples.mean(1), np.array(self.labels["field"])
        is_total = np.array([layer == _ALL for layer in self.labels["layer"]])
        effects = mean * self.labels["value"]
        for row in np.flatnonzero(is_total):
            if (parts := (fields == fields[row]) & ~is_total).any():
                effects[row] = effects[parts].sum()
        error = self.samples.std(1, ddof=1) / np.sqrt(self.samples.shape[1])
        found = {"gradient": mean, "error": error, "per_efold": effects}
        return self.labels | {name: values.tolist() for name, values in found.items()}

    def at(self, field: str, layer: str = _ALL) -> tuple[float, float]:
        """Return a gradient and its standard error."""
        columns = self.columns
        checks.choice("field", field, options=list(dict.fromkeys(columns["field"])))
        rows = {columns["layer"][i]: i for i, name in enumerate(columns["field"]) if name == field}
        row = rows[checks.choice("layer", layer, options=list(rows))]
        return columns["gradient"][row], columns["error"][row]


def gradients(
    loss: Callable[..., Any],
    model: Any,
    memory: Memory | None = None,
    *,
    key: Array,
    fields: Sequence[str] | None = None,
    chips: int = 16,
    check: bool = True,
    seconds: float | None = None,
    data: Sequence[Any] = (),
    batch_size: int | None = None,
    chunk: int = 4,
    devices: Sequence[Any] | None = None,
) -> Gradients:
    """Differentiate the mean loss over chips with respect to continuous hardware values.

    Each chip's simulated forward pass is differentiated with its random numbers held, through its
    programming and its drift. The analog backward pass takes no part. Where nothing rounds or is
    read again, that is exact. A converter's rounding error counts as noise of a fixed share of its
    step, which is right once the signal spans several steps. The jump when a read is repeated is
    left out, so with bound management the ranges are refused. Stacked layers count as one.
    `ja.sweep` has the other arguments.

    Args:
        loss: Like a sweep's metric. It returns one number, and is smooth, unlike an accuracy.
        fields: Dotted paths as in a sweep, "seconds", or "input_range" for a layer's mean range. By
            default the noises, ranges, wires, drift and time that the chip has.
        check: Where something rounds or is read again, also move each field by 5 % each way. If
            the loss does not follow its gradient, as with coarse converters, that field gets those
            paired differences instead. Each takes two more passes.

    >>> import jax, jax.numpy as jnp, jaxanalog as ja
    >>> state = ja.tile.init(None, jnp.eye(64), ja.TileConfig(forward=ja.IO(out_noise=0.5)))
    >>> def loss(state, key, x):
    ...     return jnp.mean((ja.tile.forward(key, state, x) - x) ** 2)  # Its mean is out_noise**2.
    >>> table = gradients(loss, state, key=jax.random.key(0), data=[jnp.ones((64, 64))])
    >>> round(table.at("forward.out_noise")[0], 1)
    1.0
    """
    memory, chips = memory and check_memory("memory", memory), check_chips("chips", chips)
    seconds = one_time(seconds, memory)
    crossbars, check = adapter_of(model).crossbars(model), checks.flag("check", check)
    values = design_fields.found(fields, crossbars, memory, seconds)
    options = seconds, data, batch_size, chunk, devices
    trials = Trials(model, memory, list(values), checks.key("key", key), chips, *options)
    vector = np.array(list(values.values()))
    losses, slopes = np.split(trials.compiled("loss", loss, True)(vector).T, [1])
    if check and any(_jumps(crossbar.placement.tile.forward) for crossbar in crossbars.values()):
        slopes = _corrected(values, slopes, trials.compiled("loss", loss, False))
    rows = []
    for field in dict.fromkeys(field for field, _ in values):
        own = [
            (*place, values[place], samples)
            for place, samples in zip(values, slopes, strict=True)
            if place[0] == field
        ]
        total = float(np.mean([row[2] for row in own])), sum(row[3] for row in own)
        rows += [*(row for row in own if row[1]), (field, _ALL, *total)]
    *labels, samples = map(list, zip(*rows, strict=True))
    named = dict(zip(("field", "layer", "value"), labels, strict=True))
    return Gradients(named, np.array(samples), losses[0])


def _jumps(io: IO) -> bool:
    return any(c.steps or c.function for c in (dac(io), adc(io))) or bool(rereads(io))


def _corrected(
    values: design_fields.Values, slopes: np.ndarray, measured: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the slopes, with paired differences for each field whose own miss those.

    A miss is more than chance allows, and more than a small share of the field's effect.
    """
    vector, chips = np.array(list(values.values())), slopes.shape[1]

    def per_efold(is_moved: np.ndarray) -> np.ndarray:
        up, down = (measured(vector * (1 + step * is_moved))[:, 0] for step in (_STEP, -_STEP))
        return (up - down) / (2 * _STEP)

    slopes = slopes.copy()
    for name in dict.fromkeys(field for field, _ in values):
        is_own = np.array([field == name for field, _ in values]) & (vector != 0)
        found = per_efold(is_own)
        misses = (vector * is_own) @ slopes - found
        chance = special.stdtrit(chips - 1, 0.975) * misses.std(ddof=1) / np.sqrt(chips)
        if abs(misses.mean()) > max(chance, _TOLERANCE * abs(found.mean())):
            for place in np.flatnonzero(is_own):
                own = found if is_own.sum() == 1 else per_efold(np.arange(len(vector)) == place)
                slopes[place] = own / vector[place]
    return slopes


def check_chips(name: str, value: Any) -> int:
    """Return a number of chips that is enough for a standard error."""
    return checks.integer(name, value, at_least=2)


def one_time(seconds: Any, memory: Memory | None) -> float | None:
    """Return a time that the memory covers, or None."""
    if seconds is None:
        return None
    return times_of(checks.number("seconds", seconds, at_least=0), [memory])[0]

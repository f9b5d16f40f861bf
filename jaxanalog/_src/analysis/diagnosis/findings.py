"""The result of `ja.diagnose`."""

import dataclasses
import math
from typing import NamedTuple

from jaxanalog._src.base.text_table import as_html, as_text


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

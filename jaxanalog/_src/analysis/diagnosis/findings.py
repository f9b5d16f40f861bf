"""The result of `ja.diagnose`."""

import dataclasses
from typing import NamedTuple

from jaxanalog._src.base.text_table import as_html, as_text


class Row(NamedTuple):
    """One layer. An entry is None where it does not apply, or where its arguments were not given.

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


_LIMITS = Row(0.01, 0.01, 0.1, 0.1, 10)
_ADVICE = (
    "Inputs clip in {}: calibrate the input range, or set forward.input_scaling.",
    "Outputs clip in {}: raise forward.adc_bound, or set forward.bound_management.",
    "Weights sit at their bounds in {}: lower the rate, or give weight_scaling more room.",
    "Pulse trains saturate in {}: lower the rate, or raise pulses.max_length.",
    "The error hides the signal in {}: use weight_scaling, more bits or less noise.",
)


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What limits each analog layer. It prints as a table, with advice.

    Attributes:
        layers: A row for each, by path. Stacked layers are numbered, as in "blocks/mlp[3]".
    """

    layers: dict[str, Row]

    @property
    def advice(self) -> tuple[str, ...]:
        """A sentence for each kind of trouble: over 1 % clipped, 10 % saturated, or under 10 dB."""
        found = []
        for (name, limit), sentence in zip(_LIMITS._asdict().items(), _ADVICE, strict=True):
            sign = -1 if name == "snr_db" else 1
            values = {path or "the model": getattr(row, name) for path, row in self.layers.items()}
            paths = [k for k, v in values.items() if v is not None and sign * v > sign * limit]
            if paths:
                more = f" and {len(paths) - 4} more" * (len(paths) > 4)
                found.append(sentence.format(", ".join(paths[:4]) + more))
        if broken := [path for path, row in self.layers.items() if row.snr_db != row.snr_db]:
            found.append(f"Values are not finite in {broken[0] or 'the model'}: lower the rate.")
        return tuple(found)

    def _content(self) -> tuple[list[list[str]], tuple[str, ...]]:
        cells = [["layer", *(name.replace("_", " ") for name in Row._fields[:-1]), "SNR, dB"]]
        for path, row in self.layers.items():
            texts = (
                "" if v is None else format(v, f)
                for v, f in zip(row, [*[".1%"] * 4, ".1f"], strict=True)
            )
            cells.append([path or "(model)", *texts])
        return cells, self.advice or ("No layer clips, saturates or drowns its signal by much.",)

    def __repr__(self) -> str:
        cells, notes = self._content()
        return "\n".join([as_text(cells, left=(0,)), "", *notes])

    def _repr_html_(self) -> str:
        return as_html(*self._content())

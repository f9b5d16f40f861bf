"""The settings of a pulsed update."""

import dataclasses
from typing import Literal

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, setting
from jaxanalog._src.base.quantization import ROUNDINGS, Rounding

MAX_LENGTH = 2**16
SCHEMES = ("stochastic", "mean_count", "implicit", "none", "floating_point")
ENGINES = ("fast", "exact", "kernel")
WITHOUT_PULSES = ("none", "floating_point")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Pulses(Config):
    """The settings by which each row's inputs and errors become pulse trains.

    In each of a train's `L` slots, input line `i` fires with a probability `p_i` proportional to
    `|x_i|`, and output line `j` with a probability `q_j` proportional to `|d_j|`. A device takes
    one step when both of its lines fire, so its expected number of steps is
    `L p_i q_j = rate |x_i d_j| / step`, up to `L`. Sources: Gokmen and Vlasov, Front. Neurosci.
    10, 333 (2016); Gokmen, Onen and Haensch, Front. Neurosci. 11, 538 (2017); aihwkit 1.2.

    >>> Pulses(max_length=15, engine="exact")
    Pulses(max_length=15, engine='exact')

    Attributes:
        scheme: "stochastic" draws each slot. "mean_count" sends `round(round(L p) round(L q) / L)`
            pulses, and "implicit" `round(L p q)`. "none" sends no pulses: it adds each row's exact
            product, and clips to the bounds. "floating_point" ignores the bounds too.
        max_length: The slots in a train.
        update_management: Rescale each row so that its largest input and its largest error
            fire equally often. Without it, large inputs saturate early.
        length_management: Give each row only the slots that its largest product needs.
        error_weight: The management counts the largest error as this multiple of itself. Below 1
            that saves slots, and the largest errors saturate.
        grow_length: Without length management, lengthen the trains when `rate / step` exceeds
            `max_length`.
        input_resolution: Round each `p` to a multiple of this.
        error_resolution: Round each `q` to a multiple of this.
        rounding: "nearest" or "stochastic", for `input_resolution` and `error_resolution`.
        engine: "exact" replays every pulse in order, and is the definition. On a CPU, "fast"
            takes many stochastic pulses in one step, and replays only the devices for which that is
            unsafe; elsewhere it is "exact". "kernel" is exact replay in a Pallas kernel for GPUs.
            It has not yet run on one. Other platforms interpret it, slowly.
    """

    scheme: Literal["stochastic", "mean_count", "implicit", "none", "floating_point"] = setting(
        "stochastic", checks.choice, options=SCHEMES
    )
    max_length: int = setting(31, checks.integer, at_least=1, at_most=MAX_LENGTH)
    update_management: bool = setting(True, checks.flag)
    length_management: bool = setting(True, checks.flag)
    error_weight: float = setting(1.0, checks.number, above=0)
    grow_length: bool = setting(False, checks.flag)
    input_resolution: float | None = setting(None, checks.number, above=0, at_most=1)
    error_resolution: float | None = setting(None, checks.number, above=0, at_most=1)
    rounding: Rounding = setting("nearest", checks.choice, options=ROUNDINGS)
    engine: Literal["fast", "exact", "kernel"] = setting("fast", checks.choice, options=ENGINES)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length_management and not self.update_management:
            raise ValueError(
                "update_management is False, but shortened trains saturate without it;"
                " set length_management=False too"
            )
        for field in dataclasses.fields(self):  # Algorithms read `max_length` under any scheme.
            if field.name not in ("scheme", "max_length", "engine"):
                has_pulses = self.scheme not in WITHOUT_PULSES
                self._refuse_idle(field.name, "a scheme with pulses", has_pulses)
        self._refuse_idle("error_weight", "update_management", self.update_management)
        self._refuse_idle("grow_length", "length_management=False", not self.length_management)
        is_rounded = bool(self.input_resolution or self.error_resolution)
        self._refuse_idle("rounding", "input_resolution or error_resolution", is_rounded)

    @property
    def _longest(self) -> int:
        """The most slots that a train can have."""
        return MAX_LENGTH if self.grow_length else self.max_length


def check_pulses(name: str, value: object) -> Pulses:
    """Return `value` if it is a `Pulses`."""
    return checks.instance(name, value, kind=Pulses, example="ja.Pulses(...)")

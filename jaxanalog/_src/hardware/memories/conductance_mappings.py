"""How a weight between -1 and 1 becomes the conductances of its devices, and back.

The forms are those of aihwkit 1.2. Conductances have the devices of a weight on their first axis.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, required, setting


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Mapping(Config, abc.ABC):
    """The base of the mappings. `low` and `high` are the ends of the memory's range."""

    is_centred: ClassVar[bool] = False
    """Whether -1 and 1 stand for a tile's lowest and highest weight, whatever their signs."""

    @abc.abstractmethod
    def _encode(self, w: Array, low: Any, high: Any) -> Array: ...

    @abc.abstractmethod
    def _decode(self, g: Array, low: Any, high: Any) -> Array: ...

    def _check_range(self, low: float, high: float) -> None:
        """Refuse a range that the mapping would leave."""


def _differences(g: Any, gains: tuple[float, ...]) -> Any:
    return sum(gain * (g[2 * i] - g[2 * i + 1]) for i, gain in enumerate(gains))


def _gains() -> Any:
    return setting((1.0,), checks.several, each=checks.number, above=0)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Pairs(Mapping):
    """Differential pairs: the weight is proportional to `sum(gain (plus - minus))`.

    A weight fills the first pair before it uses the next. The device of the other sign stays at the
    lowest conductance.

    Attributes:
        gains: One for each pair. The default is a single pair, and `(1, 3)` a dual one.
    """

    gains: tuple[float, ...] = _gains()

    def _encode(self, w: Array, low: Any, high: Any) -> Array:
        total, starts = sum(self.gains), np.cumsum([0, *self.gains]).tolist()
        shares = [
            jnp.clip((sign * w * total - start) / gain, 0, 1)
            for gain, start in zip(self.gains, starts, strict=False)
            for sign in (1, -1)
        ]
        return low + (high - low) * jnp.stack(shares)

    def _decode(self, g: Array, low: Any, high: Any) -> Array:
        return _differences(g, self.gains) / (sum(self.gains) * (high - low))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SingleDevice(Mapping):
    """One device a weight, whose offset is taken off exactly.

    The range runs from a tile's lowest weight to its highest, or under weight scaling from -1 to 1.
    """

    is_centred = True

    def _encode(self, w: Array, low: Any, high: Any) -> Array:
        return (low + (high - low) * (w + 1) / 2)[None]

    def _decode(self, g: Array, low: Any, high: Any) -> Array:
        return 2 * (g[0] - low) / (high - low) - 1


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class FromZero(Mapping):
    """One device for a weight that is not negative, beside a column that holds the offset.

    That column takes the lowest conductance off too, so here it stays in.
    """

    def _encode(self, w: Array, low: Any, high: Any) -> Array:
        return (low + (high - low) * jnp.maximum(w, 0))[None]

    def _decode(self, g: Array, low: Any, high: Any) -> Array:
        return g[0] / (high - low)


def _row(name: str, value: Any) -> tuple[float, ...]:
    return checks.several(name, value, each=checks.number, at_least=0)


def _rows(name: str, value: Any) -> tuple[tuple[float, ...], ...]:
    return checks.several(name, list(value) if getattr(value, "ndim", 0) else value, each=_row)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Table(Mapping):
    """Differential pairs whose conductances are interpolated in a table.

    Attributes:
        conductances: A row for each device: plus, minus, plus, and so on. The columns are for
            evenly spaced weights from -1 to 1, which the pairs must add up to.
        gains: One for each pair.
    """

    conductances: tuple[tuple[float, ...], ...] = required(_rows)
    gains: tuple[float, ...] = _gains()

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = [len(row) for row in self.conductances]
        if lengths != [max(lengths[0], 2)] * (2 * len(self.gains)):
            raise ValueError(
                f"conductances has rows of lengths {lengths}; give two rows for each of the"
                f" {len(self.gains)} gains, all of one length of at least 2"
            )
        sums = _differences(np.array(self.conductances), self.gains)
        even = np.linspace(-1, 1, len(sums))
        if sums[-1] <= 0 or not np.allclose(sums / sums[-1], even, atol=1e-3):
            raise ValueError(
                f"conductances add up to {sums.round(3).tolist()}, so weights would not read back;"
                " make those sums rise evenly from a negative value to its opposite"
            )

    def _encode(self, w: Array, low: Any, high: Any) -> Array:
        nodes = jnp.linspace(-1, 1, len(self.conductances[0]), dtype=w.dtype)
        return jnp.stack(
            [jnp.interp(w, nodes, jnp.array(row, w.dtype)) for row in self.conductances]
        )

    def _decode(self, g: Array, low: Any, high: Any) -> Array:
        largest = _differences([row[-1] for row in self.conductances], self.gains)
        return _differences(g, self.gains) / largest

    def _check_range(self, low: float, high: float) -> None:
        least, most = np.min(self.conductances), np.max(self.conductances)
        if least < low or most > high:
            raise ValueError(
                f"mapping.conductances run from {least} to {most}; keep them between g_min, {low},"
                f" and g_max, {high}"
            )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class CustomMapping(Mapping):
    """A mapping from two plain functions, which must undo each other.

    Attributes:
        to_conductances: From weights between -1 and 1, of any shape, to `[devices, *shape]`.
        to_weights: The way back.
    """

    to_conductances: Callable[..., Any] = required(checks.function, arguments=("weights",))
    to_weights: Callable[..., Any] = required(checks.function, arguments=("conductances",))

    def __post_init__(self) -> None:
        super().__post_init__()
        with jax.ensure_compile_time_eval():
            w = jnp.linspace(-1, 1, 15).reshape(3, 5)
            miss = float(jnp.abs(self._decode(self._encode(w, 0, 0), 0, 0) - w).max())
        if not miss < 0.25:  # A mapping may round its weights.
            raise ValueError(
                f"to_weights misses the weights that to_conductances got by {miss:.2g}; make it"
                " undo that function between -1 and 1"
            )

    def _encode(self, w: Array, low: Any, high: Any) -> Array:
        g = jnp.asarray(self.to_conductances(w), w.dtype)
        return checks.result("to_conductances", g, (*g.shape[:1], *w.shape))

    def _decode(self, g: Array, low: Any, high: Any) -> Array:
        return checks.result("to_weights", self.to_weights(g), g.shape[1:])

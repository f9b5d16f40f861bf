"""A crossbar as pure functions over explicit state."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog import _checks, _random
from jaxanalog._pulses.config import Pulses
from jaxanalog._reads.periphery import read
from jaxanalog.cells._cell import Cell
from jaxanalog.devices._device import Device
from jaxanalog.optim._rule import Hidden, by_name, check_dtype, check_rate
from jaxanalog.optim._sgd import Sgd
from jaxanalog.optim._state import settled
from jaxanalog.tile._product import product, read_seeds, working_dtype
from jaxanalog.tile._settings import TileConfig, check_tile, layout_of
from jaxanalog.traces._rows import Rows
from jaxanalog.traces._weight import AnalogWeight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileState:
    """A weight matrix on one or more tiles.

    Attributes:
        kernel: The weights, marked as analog.
        hidden: The devices, or None if there are none. `ja.probe` reads and sets them.
        config: How the weights are read. Static.
        device: The kind of device or cell that `update` writes. Static.
    """

    kernel: AnalogWeight
    hidden: Hidden | None
    config: TileConfig = dataclasses.field(metadata={"static": True})
    device: Device | Cell | None = dataclasses.field(metadata={"static": True})

    @property
    def weights(self) -> Array:
        """The weights, `[n_in, n_out]`."""
        return self.kernel.value

    def with_weights(self, weights: ArrayLike) -> "TileState":
        """Return the same devices holding other weights, as far as their bounds allow."""
        w = jnp.asarray(weights, self.weights.dtype)
        if w.shape != self.weights.shape:
            raise ValueError(f"weights has shape {w.shape}; use the tile's, {self.weights.shape}")
        if self.device is None or self.hidden is None:
            return dataclasses.replace(self, kernel=AnalogWeight(w))
        w, state = _adopt(Sgd(device=self.device), self.hidden, w)
        hidden = Hidden(self.hidden.fixed, state)
        return dataclasses.replace(self, kernel=AnalogWeight(w), hidden=hidden)


@functools.partial(jax.jit, static_argnums=0)
def _adopt(rule: Sgd, hidden: Hidden, w: Array) -> tuple[Array, dict[str, Any]]:
    _, state = rule.restore(hidden, w)
    return rule.weights(state), rule.stored(state)


def init(
    key: Array | None,
    weights: ArrayLike,
    config: TileConfig = TileConfig(),
    device: Device | Cell | None = None,
) -> TileState:
    """Put a matrix `[n_in, n_out]` on tiles.

    With a `device`, `key` draws the devices, and the weights get their bounds and write noise.
    Leave it out for a tile that is only read, or that `ja.optim` trains: an optimizer owns its
    devices.
    """
    if check_tile("config", config).analog_bias:
        raise ValueError(
            "config.analog_bias is True, but a bare tile has no bias; set it to False, and add a"
            " row to the weights and a 1 to the inputs"
        )
    if not hasattr(weights, "shape") or len(weights.shape) != 2 or 0 in weights.shape:
        raise ValueError(f"weights is {_checks.describe(weights)}; use an array [n_in, n_out]")
    w = jnp.asarray(weights)
    w = w.astype(working_dtype(w))
    if device is None:
        return TileState(AnalogWeight(w), None, config, None)
    rule = Sgd(device=device)
    hidden = rule.init(_checks.key("key", key), w)
    return TileState(AnalogWeight(settled(rule, hidden, w)), hidden, config, device)


def mvm(key: Array | None, state: TileState, x: ArrayLike) -> Array:
    """Return the analog `x @ w` for `x[..., n_in]`, differentiably.

    Its value is `forward(key, state, x)`. The gradient of `x` is `backward(key, state, d)`, and
    that of the weights is the exact `x.T @ d`, or a `Trace` under `ja.grad`.
    """
    x = _operand("x", x, state, axis=0)
    y = product(key, x.reshape(-1, 1, x.shape[-1]), state.weights, state.config)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def forward(key: Array | None, state: TileState, x: ArrayLike) -> Array:
    """Return the analog `x @ w` for `x[..., n_in]`, through the forward periphery."""
    return mvm(key, state, x)


def backward(key: Array | None, state: TileState, d: ArrayLike) -> Array:
    """Return the analog `d @ w.T` for `d[..., n_out]`, through the backward periphery.

    Its noise is independent of the forward pass's, even for the same key.
    """
    d = _operand("d", d, state, axis=1)
    dtype = working_dtype(d, state.weights)
    z = read(
        read_seeds(key, state.config)[1],
        d.reshape(-1, 1, d.shape[-1]).astype(dtype),
        state.weights.astype(dtype),
        io=state.config.backward,
        layout=layout_of(state.config, state.weights.shape),
        transposed=True,
        precision=lax.Precision.HIGHEST,
    )
    return z.reshape(*d.shape[:-1], z.shape[-1])


def update(
    key: Array,
    state: TileState,
    x: ArrayLike,
    d: ArrayLike,
    learning_rate: ArrayLike,
    pulses: Pulses = Pulses(),
    *,
    count_pulses: bool = False,
) -> Any:
    """Move the weights by about `-learning_rate * x.T @ d`, row by row, and let them relax.

    This is one step of `ja.optim.sgd`. If `x` or `d` is not finite, every weight becomes NaN.

    Returns:
        The new state. With `count_pulses`, that and each device's "pulses_up" and "pulses_down",
        in the kernel's shape. In a cell the names start with the device's, as in "plus.pulses_up".
    """
    x, d = _operand("x", x, state, axis=0), _operand("d", d, state, axis=1)
    if state.device is None or state.hidden is None:
        raise ValueError("the tile has no device to write; pass device= to ja.tile.init")
    if x.shape[:-1] != d.shape[:-1]:
        raise ValueError(f"x has shape {x.shape} and d {d.shape}; give them the same leading axes")
    w, rule = state.weights, Sgd(device=state.device, pulses=pulses, count_pulses=count_pulses)
    check_dtype("the kernel", w.dtype)
    x, d = x.reshape(-1, 1, x.shape[-1]), d.reshape(-1, d.shape[-1])
    w, kept, counts = rule.update(
        _random.seeds(key, 3)[2],  # The reads take the first two.
        state.hidden,
        w,
        Rows.of(x, d, None, layout_of(state.config, w.shape)),
        jnp.asarray(check_rate("learning_rate", learning_rate), w.dtype),
        None,
    )
    new = dataclasses.replace(
        state, kernel=AnalogWeight(w), hidden=Hidden(state.hidden.fixed, kept)
    )
    return (new, by_name(counts)) if count_pulses else new


def _operand(name: str, value: ArrayLike, state: TileState, axis: int) -> Array:
    _checks.instance("state", state, kind=TileState, example="the result of ja.tile.init")
    array, shape = jnp.asarray(value), state.weights.shape
    if len(shape) != 2:
        raise ValueError(f"state holds weights of shape {shape}; use jax.vmap over stacked tiles")
    if array.shape[-1:] != (shape[axis],):
        raise ValueError(
            f"{name} has shape {array.shape}; on a {shape} tile, use [..., {shape[axis]}]"
        )
    return array.astype(working_dtype(array))

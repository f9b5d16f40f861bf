"""Applying a DAC's output a few bits at a time. The passes lie one after another along the rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base.quantization import straight_through
from jaxanalog._src.read.converters.io_config import IO, dac, passes


def first_worth(io: IO) -> float:
    """Return the share of a full input that the first pass makes, at its full amplitude."""
    return (2**io.bits_per_pass - 1) / (2 ** (io.dac_bits - 1) - 1)  # type: ignore[operator]


def _shifts(io: IO) -> np.ndarray:
    return (io.bits_per_pass * np.arange(passes(io))).reshape(1, 1, 1, -1, 1, 1)


def cut(v: Array, io: IO) -> Array:
    """Return each pass's inputs, the least significant first. All have the sign of `v`."""
    converter, top = dac(io), 2**io.bits_per_pass - 1
    unit = (v / converter.bound)[:, :, :, None]
    whole = jnp.round(jnp.abs(unit) * (converter.steps / 2)).astype(jnp.int32)  # type: ignore[operator]
    parts = jnp.sign(unit) * ((whole >> _shifts(io).astype(np.int32)) & top) / top
    evenly: Any = unit / float(first_worth(io) * (2.0 ** _shifts(io)).sum())
    parts = straight_through(jnp.broadcast_to(evenly, parts.shape), parts)
    return lax.collapse(parts * converter.bound, 3, 5)


def by_pass(a: Array, io: IO) -> Array:
    """Give the passes an axis before the rows."""
    return a.reshape(*a.shape[:3], passes(io), -1, a.shape[4])


def summed(y: Array, io: IO) -> Array:
    """Shift and add the passes' outputs, in units of the first one's."""
    return (by_pass(y, io) * jnp.asarray(2.0 ** _shifts(io), y.dtype)).sum(3)

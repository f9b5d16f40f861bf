"""Applying a DAC's output a few bits at a time. The passes lie one after another along the rows."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxanalog._src.base.quantization import straight_through
from jaxanalog._src.read.io_config import IO, dac, serial_passes


def first_pass_share(io: IO) -> float:
    """Return the share of a full input that the first pass makes, at its full amplitude."""
    assert io.dac_bits is not None
    return float((2**io.bits_per_pass - 1) / (2 ** (io.dac_bits - 1) - 1))


def _shifts(io: IO) -> np.ndarray:
    return (io.bits_per_pass * np.arange(serial_passes(io))).reshape(1, 1, 1, -1, 1, 1)


def cut(v: Array, io: IO) -> Array:
    """Return each pass's inputs, the least significant first. All have the sign of `v`."""
    converter, top = dac(io), 2**io.bits_per_pass - 1
    assert converter.bound is not None
    assert converter.steps is not None
    unit = (v / converter.bound)[:, :, :, None]
    whole = jnp.round(jnp.abs(unit) * (converter.steps / 2)).astype(jnp.int32)
    parts = jnp.sign(unit) * ((whole >> _shifts(io).astype(np.int32)) & top) / top
    evenly = unit / float(first_pass_share(io) * (2.0 ** _shifts(io)).sum())
    parts = straight_through(jnp.broadcast_to(evenly, parts.shape), parts)
    return lax.collapse(parts * converter.bound, 3, 5)


def by_pass(a: Array, io: IO) -> Array:
    """Split the axis of the rows into one for the passes and one for the rows."""
    return a.reshape(*a.shape[:3], serial_passes(io), -1, a.shape[4])


def summed(y: Array, io: IO) -> Array:
    """Shift and add the passes' outputs, in units of the first one's."""
    return (by_pass(y, io) * jnp.asarray(2.0 ** _shifts(io), y.dtype)).sum(3)

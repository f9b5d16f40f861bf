"""The fast engine against exact replay, on one kind of device."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.tile import bare_tile
from jaxanalog._src.write.pulses.pulse_config import Pulses

TOLERANCE = 0.03
PATTERNS = ("mixed", "mostly up", "up, then down")
_ROUNDING = 1e-6  # Keeps the errors defined where no weight moves or none varies.
_PLACES = np.array([0, 0.015, 0.25, 0.5, 0.9, 0.995], np.float32)
_ROWS, _INPUTS, _COLUMNS, _TRIALS = 64, 64, 16, 100


def engine_errors(device: Device, pulses: float, pattern: str) -> tuple[float, float]:
    """Return the fast engine's worst errors in the mean and in the standard deviation.

    Devices start from six places in their range, and get so many pulses each on average. Both
    engines send the same pulses; their cycle noise differs. For each start, the error in the mean
    is relative to exact replay's RMS change, and the other to its standard deviation. Near a
    bound a few devices can make most of the spread, so a miss is measured again on more samples.
    """
    errors = _errors(device, pulses, pattern, _TRIALS)
    return errors if max(errors) < TOLERANCE else _errors(device, pulses, pattern, 10 * _TRIALS)


def _errors(device: Device, pulses: float, pattern: str, trials: int) -> tuple[float, float]:
    down = {
        "mixed": np.random.default_rng(0).random(_ROWS) < 0.5,
        "mostly up": np.arange(_ROWS) % 5 == 2,
        "up, then down": np.arange(_ROWS) >= _ROWS // 2,
    }[pattern]
    starts = device.w_min + _PLACES * (device.w_max - device.w_min)
    w = jnp.tile(jnp.repeat(starts, _COLUMNS), (_INPUTS, 1))
    state = bare_tile.init(jax.random.key(0), w, device=device)
    x = jnp.ones((_ROWS, _INPUTS), jnp.float32)
    d = jnp.asarray(np.where(down[:, None], 1, -1) * np.ones(w.shape[1]), jnp.float32)
    rate = pulses / _ROWS * device.nominal_step

    def changes(engine: str) -> np.ndarray:
        settings = Pulses().replace(engine=engine)
        keys = jax.random.split(jax.random.key(1), trials)
        new = [bare_tile.update(key, state, x, d, rate, settings).weights for key in keys]
        moved = np.asarray(new, np.float64) - np.asarray(state.weights)
        return moved.reshape(-1, len(starts), _COLUMNS).swapaxes(0, 1).reshape(len(starts), -1)

    fast, exact = changes("fast"), changes("exact")
    mean_error = np.abs(fast.mean(1) - exact.mean(1)) / (np.sqrt((exact**2).mean(1)) + _ROUNDING)
    spread_error = np.abs(fast.std(1) - exact.std(1)) / (exact.std(1) + _ROUNDING)
    return float(mean_error.max()), float(spread_error.max())

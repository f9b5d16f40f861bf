"""What happens to devices: one pulse, being set or reset, and the passing of time.

`own` holds their fixed parameters. `state` holds the weight `w`, from which any reference has
been subtracted, and whatever else changes.
"""

import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import only_where
from jaxanalog._src.hardware.devices.device import Device, Own
from jaxanalog._src.hardware.devices.device_drift import drifted


def bounds(own: Own) -> tuple[Array, Array]:
    """Return the lowest and the highest weight that each device can hold."""
    if "reference" not in own:
        return own["w_min"], own["w_max"]
    return own["w_min"] - own["reference"], own["w_max"] - own["reference"]


def confine(w: Array, own: Own) -> Array:
    """Return the nearest weights that the devices can hold."""
    return jnp.clip(w, *bounds(own))


def value(w: Array, own: Own) -> Array:
    """Return the devices' own values, of which their response is a function."""
    return w + own["reference"] if "reference" in own else w


def mean_steps(device: Device, w: Array, own: Own) -> tuple[Array, Array]:
    """Return the mean change under an up pulse, and under a down pulse."""
    up, down = (_usable(step, w, own) for step in device.response(value(w, own), own))
    return up, down


def step_noise(device: Device, w: Array, own: Own, step: Array, is_up: Array | bool) -> Array:
    """Return the standard deviation of a pulse whose mean is `step`, with either sign."""
    share = device.noise(value(w, own), own, step, jnp.broadcast_to(is_up, w.shape))
    return (device.cycle_noise or 0) * _usable(share, w, own)


def _usable(result: Array, w: Array, own: Own) -> Array:
    """A family's equations may divide by the range, which is zero in a stuck device."""
    return jnp.where(own["w_max"] > own["w_min"], result, 0).astype(w.dtype)


def pulse(device: Device, own: Own, state: Own, is_up: Array, normal: Array) -> Own:
    """Return the weight and the hidden states after one pulse, given a standard normal draw."""
    w, known = state["w"], own | state
    change = jnp.where(is_up, *mean_steps(device, w, known))
    if device.cycle_noise:
        draw = device._scattered(value(w, own), known, is_up, normal)
        change += step_noise(device, w, known, change, is_up) * draw
    return {"w": confine(w + change, own), **device.advance(value(w, own), known, is_up)}


def initial(device: Device, like: Array) -> Own:
    """Return the state of new devices, before their weights are set."""
    start = {"w": 0.0, **device.hidden_states()}
    if device.write_noise:
        start["write_error"] = 0.0
    if device.drift:
        start |= {"drift_seconds": 0.0, "drift_start": 0.0, "drift_end": 0.0}
    return {name: jnp.full(like.shape, value, like.dtype) for name, value in start.items()}


def apparent(state: Own) -> Array:
    """Return what a perfect read would give."""
    return state["w"] + state["write_error"] if "write_error" in state else state["w"]


def written(seed: Array, device: Device, state: Own, where: Array | None = None) -> Own:
    """Return the state with new write errors."""
    if not (noise := device.write_noise):
        return state

    def errors(position: Array) -> Array:
        return noise * device.step * prng.normal(seed, position, 0)

    position, old = prng.counters(state["w"].shape), state["write_error"]
    if where is None:
        return state | {"write_error": errors(position).astype(old.dtype)}
    return state | {"write_error": only_where(where, errors, (position,), old)}


def assigned(seed: Array | None, device: Device, own: Own, state: Own, w: Array) -> Own:
    """Return the state with the weights set directly. Without a seed they read back exactly."""
    state = state | {"w": confine(w, own)}
    if device.write_noise:
        state["write_error"] = jnp.zeros_like(w)
    return written(seed, device, state) if seed is not None and device.write_noise_on_set else state


def reset(seed: Array, device: Device, own: Own, state: Own) -> Own:
    """Return the state after a reset pulse. Hidden states, such as wear, outlast it."""
    w = jnp.zeros_like(state["w"]) + own.get("reset_value", 0)
    if device.reset_noise:
        w += device.reset_noise * prng.normal_like(prng.fork(seed, "reset"), w)
    return written(seed, device, state | {"w": confine(w, own)})


def relaxed(seed: Array, device: Device, own: Own, state: Own) -> Own:
    """Return the state after one optimizer step's diffusion and decay, which count as a write."""
    if not device.diffusion and not device.lifetime:
        return state
    w = state["w"]
    if device.diffusion:
        w = confine(w + own["diffusion"] * prng.normal_like(prng.fork(seed, "walk"), w), own)
    if device.lifetime:
        w = confine(w - own["decay_rate"] * (w - own.get("reset_value", 0)), own)
    return written(seed, device, state | {"w": w})


def aged(seed: Array, device: Device, own: Own, state: Own, seconds: Array) -> Own:
    """Return the state after `seconds` more. A device that has changed starts its clock again."""
    if device.drift is None:
        return state
    w = state["w"]
    rounding = 2 * jnp.finfo(w.dtype).eps * jnp.abs(apparent(state))
    is_new = jnp.abs(w - state["drift_end"]) > device.drift.tolerance + rounding
    start = jnp.where(is_new, w, state["drift_start"])
    seconds = jnp.where(is_new, 0, state["drift_seconds"]) + seconds
    w = drifted(prng.fork(seed, "drift"), device.drift, own["drift_exponent"], start, w, seconds)
    w = confine(w, own)
    clock = {"drift_seconds": seconds, "drift_start": start, "drift_end": jnp.copy(w)}
    return written(seed, device, state | clock | {"w": w})

"""Drawing the fixed parameters of an array of devices."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import choose
from jaxanalog._src.base.jax import loops
from jaxanalog._src.base.overrides import overridden
from jaxanalog._src.hardware.devices.device import Device, Own
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.hardware.devices.soft_bounds import SoftBounds
from jaxanalog._src.hardware.devices.variation import spreads

_VARIED = (
    *("step", "asymmetry", "w_min", "w_max", "slope_up", "slope_down"),
    *("reference", "reset", "lifetime", "diffusion"),
)


@functools.partial(jax.jit, static_argnums=(0, 2))
def sample(device: Device, key: Array, shape: tuple[int, ...]) -> Own:
    """Return each device's parameters. Those of effects that are off are left out."""
    seed = prng.seeds(key)
    sizes = {name: getattr(device, f"{name}_variation", None) for name in _VARIED}
    spread = spreads(
        seed, shape, **sizes, drift=device.drift.exponent_variation if device.drift else None
    )
    own = _steps_and_bounds(device, spread)
    if device.stuck_fraction:
        own = _stick(prng.fork(seed, "stuck"), device, own)
    family = device.parameters(jax.random.fold_in(key, 1), shape)
    own |= {name: jnp.asarray(value) for name, value in family.items()}
    is_shifted, point = device.subtract_symmetry_point, jnp.zeros(shape, jnp.float32)
    if is_shifted:
        point = symmetry_point(device, own, device.symmetry_pairs)
        # A reference at a bound would leave the device with weights of one sign.
        margin = 1e-6 * (own["w_max"] - own["w_min"])
        is_inside = (point > own["w_min"] + margin) & (point < own["w_max"] - margin)
        point = jnp.where(is_inside, point, 0)
    if is_shifted or device.reference_offset or device.reference_variation is not None:
        own["reference"] = device.reference_offset + spread["reference"] + point
    if device.reset_value or device.reset_variation or device.reset_adds_symmetry_point:
        shift = point if device.reset_adds_symmetry_point else 0
        own["reset_value"] = device.reset_value + spread["reset"] + shift
    if device.lifetime:
        lifetime = device.lifetime * (1 + spread["lifetime"])
        own["decay_rate"] = 1 / jnp.maximum(lifetime, 1)
    if device.diffusion:
        own["diffusion"] = device.diffusion * jnp.abs(1 + spread["diffusion"])
    if drift := device.drift:
        own["drift_exponent"] = drift.exponent * (1 + spread["drift"])
    return own


def nominal(device: Device) -> Device:
    """Return a device without the variations that its settings name, and without stuck ones."""
    names = [f.name for f in dataclasses.fields(device) if f.name.endswith("_variation")]
    zeros = {name: 0.0 for name in (*names, "stuck_fraction") if getattr(device, name)}
    return overridden(device, zeros)


def _steps_and_bounds(device: Device, spread: Own) -> Own:
    gain, skew = spread["step"], spread["asymmetry"]
    gain = jnp.exp(gain) if device.step_distribution == "log_normal" else 1 + gain
    up = device.step * (gain + skew + min(device.asymmetry, 0))
    down = device.step * (gain - skew - max(device.asymmetry, 0))
    low = device.w_min * (1 + spread["w_min"])
    high = device.w_max * (1 + spread["w_max"])
    if device.allow_inverted:
        low, high = (jnp.where(low > high, (low + high) / 2, bound) for bound in (low, high))
    else:
        up, down = jnp.abs(up), jnp.abs(down)
        low, high = -jnp.abs(jnp.minimum(low, high)), jnp.abs(jnp.maximum(low, high))
    if isinstance(device, SoftBounds):  # The slope of its step is the step over the bound.
        spans_zero = (low < 0) & (high > 0)
        low /= jnp.where(spans_zero, jnp.abs(1 + spread["slope_down"]), 1)
        high /= jnp.where(spans_zero, jnp.abs(1 + spread["slope_up"]), 1)
    if isinstance(device, Ideal):
        low, high = low * jnp.inf, high * jnp.inf
    return {"step_up": up, "step_down": down, "w_min": low, "w_max": high}


def _stick(seed: Array, device: Device, own: Own) -> Own:
    reach = jnp.inf if device.stuck_range is None else device.stuck_range
    low, high = jnp.maximum(own["w_min"], -reach), jnp.minimum(own["w_max"], reach)
    place, chance = prng.uniform_pair(seed, prng.counters(low.shape), 0)
    value, zero = low + (high - low) * place, jnp.zeros_like(low)
    stuck = {"step_up": zero, "step_down": zero, "w_min": value, "w_max": value}
    return choose(chance < (device.stuck_fraction or 0), stuck, own)


@functools.partial(jax.jit, static_argnums=(0, 2))
def symmetry_point(device: Device, own: Own, pairs: int | None = None) -> Array:
    """Return the value to which pairs of up and down pulses lead from 0, before any reference.

    It is where the two steps cancel, or else a bound. A device whose range does not span 0 has
    none, and gets 0.
    """
    low, high = own["w_min"], own["w_max"]
    zero = jnp.zeros_like(low)
    own = {name: zero + value for name, value in device.hidden_states().items()} | own

    def net(w: Array) -> Array:
        return jnp.float32(zero + sum(device.response(w, own)))

    if pairs:
        point = loops.fori_loop(0, pairs, lambda _, w: jnp.clip(w + net(w), low, high), zero)
    else:
        point = _bisect(net, jnp.where(net(zero) < 0, low, 0), jnp.where(net(zero) > 0, high, 0))
    return jnp.where((low < 0) & (high > 0), point, 0)


def _bisect(falling: Callable[[Array], Array], low: Array, high: Array) -> Array:
    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_below = falling(middle) > 0
        return jnp.where(is_below, middle, ends[0]), jnp.where(is_below, ends[1], middle)

    low, high = loops.fori_loop(0, 26, halve, (low, high))
    return (low + high) / 2

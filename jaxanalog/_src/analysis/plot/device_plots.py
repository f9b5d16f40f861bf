"""Figures of a device or a memory."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.axes import Axes

from jaxanalog._src.analysis.plot import plot_style
from jaxanalog._src.base import checks, prng
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.hardware.devices.device import Device, Own, check_device
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.hardware.devices.sampling import nominal, sample, symmetry_point
from jaxanalog._src.hardware.memories.memory import Memory, Written, check_memory, check_seconds

_WEIGHT = "Weight (device units)"


def _drawn(device: Device, key: Array | None, count: int) -> Own:
    if isinstance(check_device("device", device), Ideal):
        raise ValueError("device is Ideal, which has no pulses or bounds; use another")
    return sample(device, _key(key), (checks.integer("devices", count, at_least=1),))


def _key(key: Array | None) -> Array:
    return jax.random.key(0) if key is None else checks.key("key", key)


def pulse_response(
    device: Device,
    *,
    pulses: int | None = None,
    devices: int = 4,
    key: Array | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw what some devices read as under up pulses from their lower bound, and then down pulses.

    Args:
        device: Their kind.
        pulses: The number in each direction; by default twice the nominal steps in the range.
        devices: How many to draw.
        key: The source of the devices and their noise; by default that of seed 0.
        ax: Where to draw.
    """
    own = _drawn(device, key, devices)
    usual = min(round(2 * (device.w_max - device.w_min) / device.nominal_step), 50_000)
    pulses = checks.integer("pulses", max(usual, 5) if pulses is None else pulses, at_least=1)
    ax = plot_style.axes(ax)
    for number, w in enumerate(np.transpose(_ramps(device, pulses, prng.seeds(_key(key)), own))):
        ax.plot(
            np.arange(1, 2 * pulses + 1), w, linewidth=1, color=plot_style.series(number)["color"]
        )
    ax.axvline(pulses, color="gray", linestyle=":")
    title = f"{type(device).__name__}: {pulses:,} pulses up, then as many down"
    return plot_style.finished(ax, "Pulse number", _WEIGHT, title)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _ramps(device: Device, pulses: int, seed: Array, own: Own) -> Array:
    def pulse(state: Own, number: Array) -> tuple[Own, Array]:
        draw = prng.normal_like(prng.fork(seed, "cycle", number), state["w"])
        after = physics.pulse(device, own, state, jnp.full(draw.shape, number < pulses), draw)
        state = state | {
            k: jnp.broadcast_to(v, draw.shape).astype(draw.dtype) for k, v in after.items()
        }
        state = physics.written(prng.fork(seed, "write", number), device, state)
        return state, physics.apparent(state)

    start = physics.initial(device, own["w_min"]) | {"w": physics.bounds(own)[0]}
    return jax.lax.scan(pulse, start, jnp.arange(2 * pulses))[1]


def steps(
    device: Device, *, devices: int = 10, key: Array | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the size of the mean up step and down step against the weight, and the symmetry point.

    Thin lines are some drawn devices, and thick ones the device without variation. The arguments
    are those of `pulse_response`.
    """
    drawn, ax = _drawn(device, key, devices), plot_style.axes(ax)
    plain = sample(nominal(device), _key(key), (1,))
    for own, width, alpha in [(drawn, 0.6, 0.4), (plain, 2, 1)]:
        low, high = physics.bounds(own)
        w = jnp.linspace(low, high, 201)
        known = {k: jnp.broadcast_to(a, w.shape) for k, a in own.items()} | physics.initial(
            device, w
        )
        up, down = physics.mean_steps(device, w, known)
        for number, (name, size) in enumerate([("Up", up), ("Down", -down)]):
            label = name if own is plain else None
            ax.plot(w, size, label=label, linewidth=width, alpha=alpha, **plot_style.series(number))
    point = float((symmetry_point(device, plain) - plain.get("reference", 0))[0])
    if float(low[0]) + 1e-5 < point < float(high[0]) - 1e-5 and not np.allclose(up, -down):
        height = np.interp(point, w[:, 0], up[:, 0])
        ax.plot(point, height, "ko", label=f"Symmetry point, {round(point, 2) + 0:.2f}")
    ax.set_ylim(bottom=min(0, ax.get_ylim()[0]))
    return plot_style.finished(
        ax, _WEIGHT, "Mean step (device units a pulse)", type(device).__name__
    )


def drift(
    memory: Memory,
    *,
    targets: Sequence[float] | None = None,
    seconds: Sequence[float] | None = None,
    key: Array | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the median conductance of 1,000 devices against time, and the band that holds 90 %.

    Args:
        memory: Their model.
        targets: What they are programmed to, in microsiemens; by default four levels.
        seconds: The times; by default a second to a year, or what the model covers.
        key: The source of the noise; by default that of seed 0.
        ax: Where to draw.
    """
    first, last = check_memory("memory", memory)._times
    usual = np.geomspace(max(first, 1), min(last, 31_536_000), 30)
    times = checks.several(
        "seconds", usual if seconds is None else seconds, each=checks.number, above=0
    )
    limits: dict[str, Any] = {"at_least": memory.g_min, "at_most": memory.g_max}
    levels = np.linspace(memory.g_min, memory.g_max, 5)[1:] if targets is None else targets
    levels = checks.several("targets", levels, each=checks.number, **limits)
    seed, wanted = prng.seeds(_key(key)), jnp.tile(jnp.float32(levels)[:, None], (1, 1000))
    keys = [prng.as_key(prng.fork(seed, number)) for number in range(3)]
    written = Written(memory._program(keys[0], wanted), wanted, keys[1])
    moments = jnp.stack([check_seconds(memory, time) for time in sorted(times)])
    g = jax.vmap(lambda time: memory._drift(keys[2], written, time))(moments)
    ax, bands = plot_style.axes(ax), np.quantile(g, [0.05, 0.5, 0.95], axis=-1).T
    for number, (level, band) in enumerate(zip(levels, bands, strict=True)):
        style = plot_style.series(number)
        ax.plot(moments, band[:, 1], label=f"Target {level:.3g} µS", **style)
        ax.fill_between(
            moments, band[:, 0], band[:, 2], color=style["color"], alpha=0.2, linewidth=0
        )
    ax.set_xscale("log")
    title = f"{type(memory).__name__}: median, and 90 % of the devices"
    return plot_style.finished(ax, "Time since programming (s)", "Conductance (µS)", title)

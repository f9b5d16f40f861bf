"""One short training run on three chips, and what must be true of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxanalog._src.base import checks as _checks
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.hardware.devices.device import Device
from jaxanalog._src.hardware.devices.ideal import Ideal
from jaxanalog._src.hardware.devices.physics import bounds
from jaxanalog._src.tile.testing.engine_comparison import TOLERANCE, engine_errors
from jaxanalog._src.traces.analog_weight import AnalogWeight
from jaxanalog._src.traces.trace import Trace
from jaxanalog._src.write.cells.cell import Cell, as_cell
from jaxanalog._src.write.optim.algorithms.by_name import RULES, optimizer
from jaxanalog._src.write.optim.algorithms.rule import Rule, by_name

_SHAPE, _ROWS, _STEPS = (6, 8), 8, 120
_KEYS, _DEVICE_KEYS = (0, 1, 1), (2, 2, 3)


def check_device(device: Device | Cell) -> None:
    """Run `check_algorithm` with SGD, and hold any `shortcut` that is promised to exact replay."""
    check_algorithm("sgd", device)
    for member in {member for member, _ in as_cell(device).members.values()}:
        if not member.shortcut or member.hidden_states():
            continue
        for pulses, pattern in [(3, "mixed"), (60, "up, then down")]:
            error = np.max(engine_errors(member, pulses, pattern))
            _require(
                error < TOLERANCE,
                f"shortcut is {member.shortcut!r}, but the fast engine is {error:.0%} off exact"
                " replay; set shortcut = None",
            )


def check_algorithm(name: str, device: Device | Cell, **settings: Any) -> None:
    """Train a small tile with `ja.optim.<name>`, under jit, scan and vmap, and check that:

    - the state keeps its shapes and types, and stays finite;
    - a zero error sends no pulse, and a steady one moves the weights against it;
    - every device stays within its bounds;
    - weights that are loaded survive the next step, before training and after it;
    - other keys give other pulses and other chips, and `device_key` holds the chip fixed.
    """
    kind = RULES[_checks.choice("name", name, options=list(RULES))]
    rule = kind(device=device, **settings | {"count_pulses": True})
    run = jax.jit(jax.vmap(lambda *seeds: _train(rule, *seeds)))
    fixed, steps = jax.device_get(run(jnp.array(_KEYS), jnp.array(_DEVICE_KEYS)))
    _require(np.isfinite(steps.w).all(), "a weight is not finite")
    _require(steps.is_within.all(), "a device is outside its bounds")
    _require(not steps.pulses[:, 0].any(), "a zero error sent pulses")
    for step, when in [(0, "before"), (-1, "after")]:
        _require(steps.is_kept[:, step].all(), f"weights loaded {when} training were changed")
    moved = (steps.w[:, -2] - steps.w[:, 0]) * _DIRECTION
    _require((moved.mean((1, 2)) > 0).all(), "the weights did not move against the gradient")

    for label, (one, same, other) in by_name(fixed).items():
        _require((one == same).all(), f"{label} depends on key, although device_key is given")
        varies = (one != one.flat[0]).any() or (other != other.flat[0]).any()
        _require(not varies or (one != other).any(), f"{label} does not depend on device_key")
    first = next(iter(rule.stages.values()))
    is_ideal = all(isinstance(member, Ideal) for member, _ in first.cell.members.values())
    if first.pulses.scheme == "stochastic" and not is_ideal:
        _require((steps.pulses[0] != steps.pulses[1]).any(), "two keys sent the same pulses")


class _Step(NamedTuple):
    """The weights after a step, the pulses to the first array, and two checks made on the way."""

    w: Array
    pulses: Array
    is_within: Array
    is_kept: Array


_DIRECTION = np.where(np.arange(_SHAPE[1]) % 2, 1.0, -1.0)


def _train(rule: Rule, seed: Array, device_seed: Array) -> tuple[Tree, _Step]:
    """Load weights, take a step with no error, train, load others, and take a step at rate zero."""
    rng, (_, slow) = np.random.default_rng(0), rule.slow
    reach = max(max(device.w_max, -device.w_min) for device, _ in slow.cell.members.values())
    x = rng.uniform(0.2, 1, (_STEPS, _ROWS, _SHAPE[0]))
    d = -_DIRECTION * rng.uniform(0.2, 1, (_STEPS, _ROWS, _SHAPE[1]))
    d[0] = 0
    loaded = reach * rng.uniform(-0.2, 0.2, (_STEPS, *_SHAPE))
    is_loaded = np.isin(np.arange(_STEPS), (0, _STEPS - 1))

    def rate(count: Array) -> Array:
        return jnp.where(count < _STEPS - 1, max(0.5, 2 * slow.cell.nominal_step), 0)

    keys = {"key": jax.random.key(seed), "device_key": jax.random.key(device_seed)}
    tx = optimizer(rule, rate, **keys)

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, _Step]:
        (params, state), (x, d, loaded, is_loaded) = carry, inputs
        w = jnp.where(is_loaded, loaded, params["w"].value)
        params = {"w": AnalogWeight(w)}
        updates, new = tx.update({"w": Trace.from_rows(x, d)}, state, params)
        _require(_types(new) == _types(state), "the state changed its shapes or types")
        params = optax.apply_updates(params, updates)
        after, first = params["w"].value, new.pulses["w"][next(iter(rule.stages))]
        fixed, held = rule.restore(new.hidden["w"], after)
        miss = jnp.abs(after - w) - _allowance(rule, fixed, w)
        is_kept = (miss <= 0) | ~_can_hold(rule, *rule.restore(state.hidden["w"], w), w)
        is_within = _is_within(rule, fixed, new.hidden["w"].state)
        is_within &= (jnp.abs(rule.weights(held) - after) <= 1e-5 * (reach + jnp.abs(after))).all()
        return (params, new), _Step(
            after, jnp.stack(jax.tree.leaves(first)).sum(0), is_within, is_kept
        )

    params = {"w": AnalogWeight(jnp.zeros(_SHAPE, jnp.float32))}
    start = tx.init(params)
    inputs = (*(jnp.asarray(a, jnp.float32) for a in (x, d, loaded)), is_loaded)
    return start.hidden["w"].fixed, lax.scan(step, (params, start), inputs)[1]


def _types(tree: Any) -> Any:
    return jax.tree.structure(tree), [(a.shape, a.dtype) for a in jax.tree.leaves(tree)]


def _is_within(rule: Rule, fixed: Tree, stored: Tree) -> Array:
    """Check the devices whose values are stored. The others' are the kernel's."""
    checks = [jnp.isfinite(a).all() for a in jax.tree.leaves(stored)]
    for name, stage in rule.stages.items():
        for member in stage.cell.members:
            if (w := stored[name][member].get("w")) is not None:
                low, high = bounds(fixed[name][member])
                checks.append(((low - 1e-6 <= w) & (w <= high + 1e-6)).all())
    return jnp.array([True, *checks]).all()


def _can_hold(rule: Rule, fixed: Tree, state: Tree, w: Array) -> Array:
    """Return which weights lie within their devices' bounds."""
    name, (cell, gain, _) = rule.slow
    fits = jnp.ones(w.shape, bool)
    for member, value in cell._targets(state[name], (w - rule._rest(state)) / gain).items():
        low, high = bounds(fixed[name][member])
        fits &= (low <= value) & (value <= high)
    return fits


def _allowance(rule: Rule, fixed: Tree, w: Array) -> Array:
    """Return how far rounding, decay and diffusion may move a weight in one step."""
    total = 1e-5 * (1 + jnp.abs(w))
    for name, stage in rule.stages.items():
        for member, (device, gain) in stage.cell.members.items():
            own, redrawn = fixed[name][member], bool(device.lifetime or device.diffusion)
            decay = own.get("decay_rate", 0) * 2 * (device.w_max - device.w_min)
            noise = own.get("diffusion", 0) + redrawn * (device.write_noise or 0) * device.step
            total += abs(stage.gain * gain) * (decay + 10 * noise)
    return total


def _require(holds: Any, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)

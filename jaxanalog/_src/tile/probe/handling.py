"""Setting, resetting and ageing devices."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.arrays import choose
from jaxanalog._src.hardware.devices import physics
from jaxanalog._src.tile.probe.kernel_access import Chip, kernel_at, kernels, shaped, with_kernels
from jaxanalog._src.write.cells.cell import ONLY
from jaxanalog._src.write.optim.algorithms.rule import Rule


def set_weights(key: Array, chip: Chip, weights: ArrayLike, path: str | None = None) -> Chip:
    """Return the chip with one kernel set directly, with write noise, and its algorithm restarted.

    Fast arrays and buffers are cleared. To keep those, and get no noise, just change the parameter.
    """
    kernel = kernel_at(chip, path)
    w = shaped("weights", weights, kernel.w) / kernel.unit
    state = _assign(kernel.rule, prng.seeds(key), *kernel.restored(), w)
    return with_kernels(chip, kernel.holding(state))


_assign = jax.jit(Rule.assign, static_argnums=0)


def reset(
    key: Array,
    chip: Chip,
    path: str | None = None,
    *,
    where: ArrayLike = True,
    array: str | None = None,
) -> Chip:
    """Return the chip with devices back at their reset values, with reset noise and write noise.

    Args:
        key: The source of the noise.
        chip: The chip.
        path: The kernel; by default all.
        where: Which weights' devices, as booleans in the kernel's shape.
        array: Only those of this array, such as "fast".
    """
    changed = []
    for kernel in kernels(chip, path):
        names = list(kernel.rule.stages)
        if array is not None:
            if names == [ONLY]:
                raise ValueError(
                    f"array is {array!r}, but {kernel.path} has only one; leave it out"
                )
            names = [checks.choice("array", array, options=names)]
        chosen = shaped("where", where, jnp.zeros_like(kernel.w, bool))
        fixed, state = kernel.restored()
        seed = prng.fork(prng.seeds(key), kernel.path)
        empty = _each_device(kernel.rule, physics.reset, seed, fixed, state)
        changed.append(
            kernel.holding(state | {k: choose(chosen, empty[k], state[k]) for k in names})
        )
    return with_kernels(chip, *changed)


def age(key: Array, chip: Chip, seconds: ArrayLike, path: str | None = None) -> Chip:
    """Return the chip after `seconds` more of drift. By default all kernels age.

    Calls add up, and a device that has been written since the last one starts its clock again.
    """
    if not checks.is_traced(seconds):
        seconds = checks.number("seconds", seconds, at_least=0)
    elapsed, changed = jnp.where(seconds >= 0, seconds, jnp.nan), []  # type: ignore[operator]
    for kernel in kernels(chip, path):
        members = [stage.cell.members.values() for stage in kernel.rule.stages.values()]
        if any(device.drift for cell in members for device, _ in cell):
            seed = prng.fork(prng.seeds(key), kernel.path)
            state = _each_device(kernel.rule, physics.aged, seed, *kernel.restored(), elapsed)
            changed.append(kernel.holding(state))
    if not changed:
        raise ValueError("chip has no device that drifts; build one with drift=ja.devices.Drift()")
    return with_kernels(chip, *changed)


_each_device = jax.jit(Rule.each_device, static_argnums=(0, 1))

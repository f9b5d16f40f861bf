"""Taking a chip apart into its kernels, and putting it together again."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.tile.tile_state import TileState, with_stored_scale, written
from jaxanalog._src.traces.paths import content, parameters
from jaxanalog._src.write.optim.algorithms.rule import Hidden, Rule
from jaxanalog._src.write.optim.algorithms.sgd import Sgd
from jaxanalog._src.write.optim.pulsed_state import is_pulsed, owners, scales_of, with_weights

Chip = Any


class Kernel(NamedTuple):
    """One analog parameter, and its devices. `w` is in device units, worth `unit` each."""

    path: str
    rule: Rule
    hidden: Hidden
    w: Array
    unit: Array | int
    pulses: Tree | None = None

    def restored(self) -> tuple[Tree, Tree]:
        """Return the devices' parameters, and their whole state."""
        return self.rule.restore(self.hidden, self.w)

    def holding(self, state: Tree) -> "Kernel":
        """Return the kernel in another whole state."""
        hidden = Hidden(self.hidden.fixed, self.rule.stored(state))
        hidden, w = meshes.typed_like((self.hidden, self.w), (hidden, self.rule.weights(state)))
        return self._replace(hidden=hidden, w=jnp.copy(w))


def beside(w: Array, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, with results of a kernel's shape split as it is."""
    return meshes.automatic(function, *arguments, placing=meshes.beside(w.shape, meshes.spec_of(w)))


def kernels(chip: Chip, path: str | None = None) -> list[Kernel]:
    """Return the kernel at a path, or all of them."""
    if isinstance(chip, TileState):
        if chip.device is None or chip.hidden is None:
            raise ValueError(
                "chip is a tile with no device; pass device= to ja.tile.init, or the pair"
                " (params, opt_state) if an optimizer owns the devices"
            )
        rule, unit = Sgd(device=chip.device), with_stored_scale(chip)[1]
        found = {"kernel": Kernel("kernel", rule, chip.hidden, chip.weights / unit, unit)}
    elif isinstance(chip, tuple) and len(chip) == 2:
        stored, states = parameters(chip[0]), owners(*chip)
        scales = scales_of(chip[0], states)
        found = {
            p: Kernel(
                p, state.rule, state.hidden[p], content(stored[p]) / unit, unit, state.pulses.get(p)
            )
            for p, state in states.items()
            for unit in [scales.unit(p)]
        }
    else:
        raise TypeError(
            f"chip is a {type(chip).__name__}; use a TileState, or a pair (params, opt_state)"
        )
    if path is None:
        return list(found.values())
    return [found[checks.choice("path", path, options=list(found))]]


def kernel_at(chip: Chip, path: str | None) -> Kernel:
    """Return the kernel at a path, or the only one."""
    found = kernels(chip, path)
    if len(found) > 1:
        raise ValueError(f"path is None; choose from {', '.join(kernel.path for kernel in found)}")
    return found[0]


def with_kernels(chip: Chip, *changed: Kernel) -> Chip:
    """Return the chip with some kernels replaced."""
    if isinstance(chip, TileState):
        (kernel,) = changed
        return written(with_stored_scale(chip)[0], kernel.w * kernel.unit, kernel.hidden)

    def replaced(node: Any) -> Any:
        if not is_pulsed(node):
            return node
        new = {  # The old structure has any wrappers that NNX put around the arrays.
            k.path: jax.tree.unflatten(
                jax.tree.structure(node.hidden[k.path]), jax.tree.leaves(k.hidden)
            )
            for k in changed
            if k.path in node.hidden
        }
        return dataclasses.replace(node, hidden=node.hidden | new)

    weights = {kernel.path: kernel.w * kernel.unit for kernel in changed}
    params = with_weights(chip[0], weights | scales_of(chip[0], owners(*chip)).stored)
    return params, jax.tree.map(replaced, chip[1], is_leaf=is_pulsed)


def shaped(name: str, value: ArrayLike, like: Array) -> Array:
    """Return a scalar, or an array of the shape of `like`, with that shape and type."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {checks.describe(value)}; use an array of numbers") from None
    if array.shape not in ((), like.shape):
        raise ValueError(f"{name} has shape {array.shape}; use {like.shape}, or one number")
    result = jnp.array(jnp.broadcast_to(array, like.shape), like.dtype)
    if not checks.is_traced(result):
        if not jnp.isfinite(array).all():
            raise ValueError(f"{name} is not finite everywhere; remove its NaN and infinite values")
        if not jnp.issubdtype(like.dtype, jnp.floating) and (result != array).any():
            raise ValueError(f"{name} has values that {like.dtype} cannot hold; use whole ones")
    return meshes.typed_like(like, result)

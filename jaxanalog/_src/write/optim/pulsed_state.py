"""The state of a pulsed optimizer, which owns the devices."""

import copy
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.base.jax.meshes import Spec
from jaxanalog._src.traces.paths import (
    content,
    is_variable,
    is_wrapper,
    map_parameters,
    parameters,
    with_content,
)
from jaxanalog._src.write.optim.algorithms.rule import Hidden, Rule
from jaxanalog._src.write.optim.analog_parameters import Mount, Scales


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class PulsedState:
    """The state of an in-memory algorithm. `ja.probe` reads and sets what it holds.

    Attributes:
        count: The number of updates so far.
        key: The seed from which each update's pulses are derived.
        hidden: For each analog parameter's path, its devices and the algorithm's own arrays.
        pulses: The pulse counts of the last update, if they were asked for.
        digital: The state of the digital optimizers.
        rule: The algorithm and its settings. Static.
        scaled: The layers that have weight scales. Static.
        annotations: The sharding annotations of the analog parameters that have any. Static.
        instead_of: The optimizer's own rule, if a checkpoint's has taken its place. Static.
    """

    count: Array
    key: Array
    hidden: dict[str, Hidden]
    pulses: dict[str, Tree]
    digital: optax.OptState
    rule: Rule = dataclasses.field(metadata={"static": True})
    scaled: tuple[Mount, ...] = dataclasses.field(metadata={"static": True})
    annotations: tuple[tuple[str, Spec], ...] = dataclasses.field(metadata={"static": True})
    instead_of: Rule | None = dataclasses.field(default=None, metadata={"static": True})

    def __repr__(self) -> str:
        paths = list(self.hidden) if isinstance(self.hidden, dict) else self.hidden
        return f"PulsedState(count={self.count}, paths={paths}, rule={self.rule!r})"


def is_pulsed(node: Any) -> bool:
    """Return whether a node of a pytree is the state of an in-memory algorithm."""
    return isinstance(node, PulsedState)


def owners(params: Any, opt_state: Any) -> dict[str, PulsedState]:
    """Return the state that owns each analog parameter's devices, without Flax's wrappers."""
    states = list(filter(is_pulsed, jax.tree.leaves(opt_state, is_leaf=is_pulsed)))
    if not states:
        raise ValueError("opt_state holds no devices; pass the state of a ja.optim optimizer")
    states = jax.tree.map(content, states, is_leaf=is_wrapper)
    found = {path: state for state in states for path in state.hidden}
    if missing := sorted(found.keys() - parameters(params).keys()):
        raise ValueError(
            f"params lacks {missing[0]}; pass the tree that the optimizer was built on"
        )
    return found


def scales_of(params: Any, found: dict[str, PulsedState]) -> Scales:
    """Return the weight scales of the parameters that these states own."""
    return Scales(tuple({mount: 0 for state in found.values() for mount in state.scaled}), params)


def with_weights(params: Any, weights: dict[str, Array]) -> Any:
    """Return `params`, or a copy of an NNX model, with other arrays at these paths."""
    stored = parameters(params)
    if not all(is_variable(stored[path]) for path in weights):
        return map_parameters(
            lambda path, p: with_content(p, weights[path]) if path in weights else p, params
        )
    # An NNX model is a graph. Rebuilding it as a tree would untie its shared variables.
    params = copy.deepcopy(params)
    for path, variable in parameters(params).items():
        if path in weights:
            variable.set_value(weights[path])
    return params


def settle(params: Any, opt_state: Any) -> Any:
    """Return `params` as the optimizer's devices hold them.

    They are then within bounds, stuck where stuck, and carry the write noise of being set. `init`
    cannot change parameters, so without this the first update does it, but for that noise. Weight
    scales are stored too.

    Args:
        params: What the optimizer was initialised with, or the NNX model itself. It is unchanged.
        opt_state: The state of a pulsed optimizer, or of a chain or partition that has some.
    """
    stored, found = parameters(params), owners(params, opt_state)
    scales = scales_of(params, found)
    weights = {
        path: unit * settled(state.rule, state.hidden[path], content(stored[path]) / unit)
        for path, state in found.items()
        for unit in [scales.unit(path)]
    }
    return with_weights(params, weights | scales.stored)


@functools.partial(jax.jit, static_argnums=0)
def settled(rule: Rule, hidden: Hidden, w: Array) -> Array:
    """Return one kernel as `settle` does."""
    fixed, state = rule.restore(hidden, w)
    name, (cell, gain, _) = rule.slow
    if not any(device.write_noise for device, _ in cell.members.values()):
        return rule.weights(state)
    # `init` has set the devices with their noise. Show it where they were set to these weights.
    held = hidden.state[name]
    asked = cell._assign(None, fixed[name], held, w / gain)
    misses = [jnp.abs(asked[member]["w"] - held[member]["w"]) for member in cell.members]
    is_same = functools.reduce(jnp.maximum, misses) <= 1e-3 * cell.nominal_step
    return jnp.where(is_same, rule.weights(state | {name: held}), rule.weights(state))

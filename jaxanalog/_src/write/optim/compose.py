"""What optax's own transformations need in order to work beside traces."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree, is_float
from jaxanalog._src.traces import gradient_trees
from jaxanalog._src.traces.guard import refuse_changes
from jaxanalog._src.traces.paths import content, is_analog, map_parameters
from jaxanalog._src.traces.trace import is_trace

_SCALES = ("weight_scale", "input_scale")


def labels(tree: PyTree, label: Callable[[str], str] | None = None) -> PyTree:
    """Return one label for each parameter, for `optax.partition`, without entering traces.

    By default a label is "analog" or "digital", so `optax.partition({...}, ja.optim.labels)` works.
    A weight scale goes with its kernel.

    Args:
        tree: Parameters or gradients.
        label: A function from a path, such as "encoder/0/kernel", to its label.

    >>> import jaxanalog as ja
    >>> ja.optim.labels({"kernel": ja.AnalogWeight(jnp.ones((2, 2))), "bias": jnp.ones(2)})
    {'bias': 'digital', 'kernel': 'analog'}
    """

    def name(path: str, parameter: PyTree) -> str:
        if label is not None:
            return label(path)
        is_marked = is_analog(parameter) or is_trace(content(parameter))
        return "analog" if is_marked or path.split("/")[-1] in _SCALES else "digital"

    return map_parameters(name, tree)


def to_dense() -> optax.GradientTransformation:
    """Turn traces into ordinary gradients, for any optimizer that follows in a chain.

        gradient = x.T @ d

    `x` and `d` are a trace's inputs and errors. The optimizer that follows sets the weights
    exactly: no pulses or devices take part. Integer leaves, which `ja.grad` passes through, become
    zeros, so that they are not taken for gradients.
    """

    def update(grads: PyTree, params: PyTree) -> PyTree:
        refuse_changes(grads)
        return jax.tree.map(
            lambda g: g if is_float(g) else jnp.zeros_like(g), gradient_trees.dense(grads)
        )

    return optax.stateless(update)


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Scale gradients that hold traces so that their global norm is at most `max_norm`.

        gradient <- gradient min(1, max_norm / norm)

    `norm` is the Euclidean norm over all parameters, in the gradients' units, as in
    `optax.clip_by_global_norm`. A trace counts as its dense gradient, and stays a trace.
    """
    if not checks.is_traced(max_norm):
        checks.bound("max_norm", max_norm)
    return optax.stateless(
        lambda grads, params: gradient_trees.clip_by_global_norm(grads, max_norm)
    )

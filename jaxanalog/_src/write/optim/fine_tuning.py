"""Fine-tuning a pretrained model for its tiles: by adapters, and by distillation."""

import fnmatch
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.read.crossbar import ADAPTER
from jaxanalog._src.traces import gradient_trees
from jaxanalog._src.traces.paths import is_analog, parameters
from jaxanalog._src.write.optim.analog_parameters import all_updates, float_part, placement_of
from jaxanalog._src.write.optim.transformation import Transformation


def adapters(inner: optax.GradientTransformation, *, also: Sequence[str] = ()) -> Transformation:
    """Train the digital adapters with `inner`, and leave every other parameter as it is.

        y = tiles(x) + x @ down @ up

    Tiles get adapters from `TileConfig.adapter_rank`. The model may be programmed, so that the
    adapters learn the errors of one chip. `inner` keeps state only for what it trains. Source: Li
    et al., arXiv:2411.17367 (2024), from a summary: the paper was not opened.

    Args:
        inner: Any digital optimizer.
        also: The paths of further digital parameters to train, in which `*` stands for any text.

    >>> import jaxanalog as ja
    >>> tile = ja.tile.init(None, jnp.eye(2), ja.TileConfig(adapter_rank=1))
    >>> tx = ja.optim.adapters(optax.sgd(0.1))
    >>> grads = jax.grad(lambda tile: ja.tile.mvm(None, tile, jnp.ones(2)).sum())(tile)
    >>> new = optax.apply_updates(tile, tx.update(grads, tx.init(tile), tile)[0])
    >>> bool((new.weights == tile.weights).all()), bool(ja.tile.mvm(None, new, jnp.ones(2))[0] < 1)
    (True, True)
    """
    example = "an optax transformation, such as optax.adam(1e-3)"
    checks.instance("inner", inner, kind=optax.GradientTransformation, example=example)
    checks.instance("also", also, kind=list | tuple, example="a list of paths, such as ['head*']")
    tx = optax.with_extra_args_support(inner)

    def is_adapter(path: str) -> bool:
        return path.rpartition("/")[2] in ADAPTER

    def is_also(path: str) -> bool:
        return any(fnmatch.fnmatchcase(path, pattern) for pattern in also)

    def trained(tree: PyTree) -> PyTree:
        return float_part(tree, lambda path: is_adapter(path) or is_also(path))

    def init(params: PyTree) -> optax.OptState:
        paths = parameters(params)
        if not any(map(is_adapter, paths)):
            raise ValueError(
                "params has no adapter; add them with ja.inference.configure(model,"
                " {'adapter_rank': 8})"
            )
        for pattern in (pattern for pattern in also if not fnmatch.filter(paths, pattern)):
            hint = checks.suggest(pattern, paths)
            raise ValueError(f"also has {pattern!r}, which matches no parameter; {hint}")
        for path in filter(is_also, paths):
            placement = placement_of(paths[path]) if is_analog(paths[path]) else None
            if placement and (placement.tile.adapter_rank or placement.memory):
                raise ValueError(
                    f"also matches {path}, which is frozen on its tiles; keep that layer digital"
                    " with a rule"
                )
        return tx.init(trained(params))

    def update(
        grads: PyTree, state: optax.OptState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, optax.OptState]:
        if params is None:
            raise ValueError("params is None, but the updates have its structure; pass it")
        grads = trained(gradient_trees.dense(grads))
        updates, state = tx.update(grads, state, trained(params), **extra)
        return all_updates(params, {}, updates), state

    return Transformation(init, update)


def distillation_loss(
    logits: ArrayLike,
    teacher: ArrayLike,
    *,
    temperature: float = 1.0,
    where: ArrayLike | None = None,
) -> Array:
    """Return how far an analog model's predictions are from those of its digital teacher.

        loss = T**2 mean(KL(softmax(teacher / T) | softmax(logits / T)))

    It needs no labels. Minimise it under weight noise, with `ja.optim.hardware_aware` or
    `ja.optim.adapters`. Source: Büchel et al., "Analog foundation models", NeurIPS (2025), from a
    summary: the paper was not opened.

    Args:
        logits: The analog model's, with the classes along the last axis.
        teacher: The digital model's logits. They get no gradient.
        temperature: `T`.
        where: Which predictions count, such as those that are not padding.

    >>> float(distillation_loss(jnp.array([1.0, 2.0]), jnp.array([0.0, 1.0])))
    0.0
    """
    temperature = checks.number("temperature", temperature, above=0)
    if jnp.shape(logits) != jnp.shape(teacher):
        raise ValueError(
            f"logits has shape {jnp.shape(logits)}; use the teacher's, {jnp.shape(teacher)}"
        )
    student, target = (
        jax.nn.log_softmax(jnp.asarray(a, jnp.float32) / temperature)
        for a in (logits, lax.stop_gradient(teacher))
    )
    each = jnp.where(jnp.isneginf(target), 0, jnp.exp(target) * (target - student)).sum(-1)
    return temperature**2 * each.mean(where=None if where is None else jnp.asarray(where, bool))

"""Hardware-aware training: any digital optimizer, with the weights kept fit for their devices."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.frozen_config import Config, setting
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.read import weight_scales
from jaxanalog._src.read.crossbar import Crossbar
from jaxanalog._src.read.weight_scales import WeightScaling
from jaxanalog._src.traces import gradient_trees
from jaxanalog._src.traces.paths import content, parameters
from jaxanalog._src.write.optim.analog_parameters import (
    PlacedKernel,
    all_updates,
    float_part,
    placed_kernels,
)
from jaxanalog._src.write.optim.transformation import Transformation, check_optimizer, flat_settings

_AXES = {"layer": (0, 1, 2, 3, 4), "tile": (1, 4), "column": (0, 1)}
"""The axes of `Layout.to_tiles` over which each choice of `per` takes its statistics."""


def hardware_aware(inner: optax.GradientTransformation, **settings: object) -> Transformation:
    """After each step of `inner`, clip the analog weights, and remap them onto their devices.

        w <- clip(w + inner's update, -limit, limit)

    Limits are in device units: the kernel's, over the weight scale that the step began with. The
    smallest one counts. `inner` trains every other parameter too, but for the weight scales, and
    its weight decay spares the ranges and scales. It takes plain gradients, and `update` needs
    `params`. Source: Rasch et al., Nat. Commun. 14, 5282 (2023), in aihwkit 1.2's form.

    Keyword Args:
        max_weight: A fixed limit; None.
        sigmas: A limit of so many standard deviations of the weights; None.
        mean_column_max: A limit of the mean over the columns of their largest magnitudes; False.
        per: Whether `sigmas` and `mean_column_max` are taken over each "layer", "tile" or
            "column"; "layer".
        remap: With True, the default, weight scales follow the weights. With False the first step's
            are kept. With a `ja.WeightScaling`, the scales that it gives are stored after each
            step.

    >>> import jaxanalog as ja
    >>> params = ja.tile.init(None, jnp.zeros((1, 2)))
    >>> tx = ja.optim.hardware_aware(optax.sgd(1.0), max_weight=0.5)
    >>> grads = jax.grad(lambda p: p.weights[0] @ jnp.array([2.0, -0.25]))(params)
    >>> optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0]).weights
    Array([[-0.5 ,  0.25]], dtype=float32)
    """
    constraints: Callable[..., Constraints] = Constraints  # It checks the settings' types itself.
    return constrained(inner, constraints(**flat_settings(settings)))


def _remap(name: str, value: object) -> bool | WeightScaling:
    if not isinstance(value, bool | WeightScaling):
        raise TypeError(
            f"{name} is {checks.describe(value)}; use True, False or ja.WeightScaling(...)"
        )
    return value


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Constraints(Config):
    """The settings of `ja.optim.hardware_aware`, and their effect on one layer."""

    max_weight: float | None = setting(None, checks.number, above=0)
    sigmas: float | None = setting(None, checks.number, above=0)
    mean_column_max: bool = setting(False, checks.flag)
    per: Literal["layer", "tile", "column"] = setting("layer", checks.choice, options=tuple(_AXES))
    remap: bool | WeightScaling = setting(True, _remap)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_idle(
            "per", "sigmas or mean_column_max", bool(self.sigmas or self.mean_column_max)
        )
        self._refuse_idle("mean_column_max", "per='layer' or 'tile'", self.per != "column")
        if isinstance(self.remap, WeightScaling) and self.remap.initial:
            raise ValueError(f"remap.initial is {self.remap.initial}; set it in the tile's scaling")

    def _limit(self, w: Array, layout: Layout) -> Array:
        """Return the largest magnitude that tiled device weights may have."""
        limit = jnp.asarray(self.max_weight or jnp.inf, w.dtype)
        axes, used = _AXES[self.per], jnp.broadcast_to(layout.used, w.shape)
        if self.sigmas:  # Weights with no spread, such as a lone one, are not wiped out.
            spread = jnp.std(w, axes, ddof=1, keepdims=True, where=used)
            limit = jnp.minimum(limit, jnp.where(spread > 0, self.sigmas * spread, jnp.inf))
        if self.mean_column_max:
            peaks = weight_scales.peaks(w, "column")
            peaks = peaks.max(0, keepdims=True) if self.per == "layer" else peaks
            where = used[: len(peaks), :1]
            limit = jnp.minimum(limit, jnp.mean(peaks, axes, keepdims=True, where=where))
        return limit

    def applied(self, old: Crossbar, new: Crossbar) -> Crossbar:
        """Return one layer clipped and remapped, after a step that took it from `old` to `new`."""
        layout, scale, tile = old.placement.layout, old.scale, old.placement.tile
        if self.max_weight or self.sigmas or self.mean_column_max:
            w, unit = layout.to_tiles(new.matrix), 1 if scale is None else layout.spread(scale)
            limit = self._limit(w / unit, layout) * unit
            new = new.with_matrix(layout.from_tiles(jnp.clip(w, -limit, limit)))
        scaling = tile.weight_scaling if self.remap is True else self.remap
        if not scaling or scale is None:
            return dataclasses.replace(new, weight_scale=scale)
        if self.remap is True:
            return dataclasses.replace(new, weight_scale=jnp.zeros_like(scale))
        return dataclasses.replace(
            new, weight_scale=weight_scales.fitted(scaling, new.matrix, layout)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HardwareAwareState:
    """The state of `ja.optim.hardware_aware`.

    Attributes:
        inner: The state of the inner optimizer.
        kernels: The analog layers' kernels. Static.
    """

    inner: optax.OptState
    kernels: tuple[PlacedKernel, ...] = dataclasses.field(metadata={"static": True})


def constrained(inner: optax.GradientTransformation, constraints: Constraints) -> Transformation:
    """Return the transformation that applies `constraints` after each step of `inner`."""
    tx = check_optimizer("inner", inner)

    def init(params: PyTree) -> HardwareAwareState:
        kernels = placed_kernels(params)
        if not kernels:
            raise ValueError(
                "params holds no analog parameter, so nothing would be clipped; use analog layers,"
                " and keep their kernels' marks (AnalogWeight in Linen, AnalogParam in NNX)"
            )
        has_scales = any(kernel.placement.tile.weight_scaling for kernel in kernels)
        if constraints.remap is not True and not has_scales:
            raise ValueError(
                f"remap is {constraints.remap}, but no layer has a scale; set tile.weight_scaling"
            )
        return HardwareAwareState(tx.init(float_part(params)), kernels)

    def update(
        grads: PyTree, state: HardwareAwareState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, HardwareAwareState]:
        if params is None:
            raise ValueError("params is None, but clipping depends on the weights; pass it")
        trained, grads = float_part(params), float_part(gradient_trees.dense(grads))
        paths = [kernel.path for kernel in state.kernels]
        updates, inner_state = tx.update(paths, grads, state.inner, trained, **extra)
        before = parameters(params)
        after, changes = before | parameters(optax.apply_updates(trained, updates)), {}
        for kernel in state.kernels:
            old, new = kernel.crossbar(before), kernel.crossbar(after)
            new = old.over_stack(constraints.applied, new)  # It drops any change to a scale.
            arrays = {
                kernel.sibling("weight_scale"): new.weight_scale,
                kernel.sibling("bias"): new.bias,
                kernel.path: new.kernel,
            }
            for path, value in arrays.items():
                if value is not None:
                    start = content(before[path])
                    changes[path] = value.astype(start.dtype) - start
        return all_updates(params, changes, updates), HardwareAwareState(inner_state, state.kernels)

    return Transformation(init, update)

"""Keeping a digital optimizer's weight decay off the tiles' ranges and scales."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxanalog._src.base.jax.walks import Marks, carried_on, marked
from jaxanalog._src.traces.paths import map_parameters, parameters

_SPARED = ("weight_scale", "out_scale", "input_range")


class Sparing:
    """An optimizer that is shown zeros for the ranges and scales, and so has nothing to decay.

    One whose state starts as a copy of the parameters, as a schedule-free one's does, follows their
    values. It is shown those.
    """

    def __init__(self, inner: optax.GradientTransformationExtraArgs) -> None:
        self.init, self._inner = inner.init, inner
        self._follows: bool | None = None

    def update(
        self, analog: Collection[str], grads: Any, state: Any, params: Any, **extra: Any
    ) -> tuple[Any, Any]:
        """As the optimizer's own. `analog` has the paths of the analog parameters."""
        layers = {path.rpartition("/")[0] for path in analog}

        def is_spared(path: str) -> bool:
            layer, _, name = path.rpartition("/")
            return name in _SPARED and layer in layers

        def shown(path: str, parameter: Any) -> Any:
            return jax.tree.map(jnp.zeros_like, parameter) if is_spared(path) else parameter

        if any(map(is_spared, parameters(params))) and not self._follows_values(params):
            params = map_parameters(shown, params)
        return self._inner.update(grads, state, params, **extra)

    def _follows_values(self, params: Any) -> bool:
        if self._follows is None:
            program = jax.make_jaxpr(self.init)(params)
            inputs = [Marks(["parameter"])] * len(program.in_avals)
            self._follows = any(marked(carried_on, program, inputs))
        return self._follows

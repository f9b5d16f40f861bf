"""Keeping a digital optimizer's weight decay off the tiles' ranges and scales."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import optax

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax.interpreter import Dependence, Sources
from jaxanalog._src.base.jax.jaxprs import Program
from jaxanalog._src.read.crossbar import ADAPTER, TILE_ARRAYS
from jaxanalog._src.traces.paths import map_parameters, parameters
from jaxanalog._src.write.optim.analog_parameters import UNNAMED

_SPARED = frozenset(TILE_ARRAYS) - frozenset(ADAPTER)


class Sparing:
    """An optimizer that is shown zeros for the ranges and scales, and so has nothing to decay.

    An optimizer whose first state depends on the parameters' values, as a schedule-free one's does,
    needs those values at each step. It is shown the real ranges and scales.
    """

    def __init__(self, inner: optax.GradientTransformationExtraArgs) -> None:
        self.init, self._inner = inner.init, inner
        self._state_has_values: bool | None = None

    def update(
        self,
        analog: Collection[str],
        grads: PyTree,
        state: optax.OptState,
        params: PyTree,
        **extra: object,
    ) -> tuple[PyTree, optax.OptState]:
        """Return the optimizer's updates and state. `analog` has the analog kernels' paths."""
        layers = {path.rpartition("/")[0] for path in analog}

        def is_spared(path: str) -> bool:
            layer, _, name = path.rpartition("/")
            return name in _SPARED and f"/{layer}".removesuffix(f"/{UNNAMED}")[1:] in layers

        def shown(path: str, parameter: PyTree) -> PyTree:
            return jax.tree.map(jnp.zeros_like, parameter) if is_spared(path) else parameter

        if any(map(is_spared, parameters(params))) and not self._needs_values(params):
            params = map_parameters(shown, params)
        updates, state = self._inner.update(grads, state, params, **extra)
        return updates, state

    def _needs_values(self, params: PyTree) -> bool:
        if self._state_has_values is None:
            program = Program.of(jax.make_jaxpr(self.init)(params))
            inputs = [Sources(["parameter"])] * len(program.invars)
            self._state_has_values = any(Dependence().run(program, inputs))
        return self._state_has_values

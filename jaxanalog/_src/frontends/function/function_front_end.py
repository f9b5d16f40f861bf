"""A converted function's side of the operations on whole models."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree, is_float
from jaxanalog._src.frontends.front_end import (
    Arguments,
    Inventory,
    Keywords,
    Network,
    TileFrontEnd,
    TracedCall,
)
from jaxanalog._src.frontends.function.analog_function import AnalogFunction
from jaxanalog._src.frontends.function.tiled_params import by_path, is_tiled, weights_in
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.tile import tile_crossbars
from jaxanalog._src.tile.tile_state import crossbar_of
from jaxanalog._src.traces.paths import content


class FunctionFrontEnd(TileFrontEnd):
    """The front end of `ja.convert`, whose model is the parameters."""

    def as_function(self, model: PyTree, key: Array) -> None:
        return None

    def without_key(self, apply: Callable[..., object], key: Array) -> Callable[..., object]:
        if not isinstance(apply, AnalogFunction):
            return apply
        return lambda params, *batch: apply(params, key, *batch)

    def network(self, code: object, model: PyTree) -> Network:
        example = "the apply of ja.convert, and then its params"
        apply = checks.instance("model", code, kind=AnalogFunction, example=example)
        return FunctionNetwork(apply, model)


@dataclasses.dataclass(frozen=True)
class FunctionNetwork(Network):
    """A converted function with its parameters."""

    apply: AnalogFunction
    params: PyTree

    @property
    def model(self) -> PyTree:
        return self.params

    def inputs(self, args: Arguments) -> Arguments:
        """Leave out a key that comes first, as in a call of `apply`."""
        is_key = args and (args[0] is None or _is_key(args[0]))
        return args[1:] if is_key and len(args) > self.apply.arguments else args

    def inventory(self) -> Inventory:
        crossbars = {path: crossbar_of(w) for path, w in weights_in(self.params).items()}
        arrays = {path: content(a) for path, a in by_path(self.params).items() if not is_tiled(a)}
        shapes = {path: np.shape(a) for path, a in arrays.items() if is_float(a)}
        digital = {path: s for path, s in shapes.items() if sum(size > 1 for size in s) > 1}
        sizes = [*map(math.prod, shapes.values()), *(c.kernel.size for c in crossbars.values())]
        return Inventory(crossbars, digital, sum(sizes))

    def call(self, model: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.apply(model, jax.random.key(0), *args, **kwargs)

    def traceable(self, crossbars: Crossbars) -> tuple[TracedCall, PyTree]:
        def call(params: PyTree, args: Arguments, kwargs: Keywords) -> None:
            self.call(params, *args, **kwargs)

        return call, tile_crossbars.with_crossbars(self.params, crossbars)


def _is_key(value: object) -> bool:
    try:
        checks.key("key", value)
    except TypeError:
        return False
    return True

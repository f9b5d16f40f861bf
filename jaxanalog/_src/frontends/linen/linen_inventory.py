"""What a summary needs to know about a Linen model."""

from typing import Any

import jax
import numpy as np

from jaxanalog._src.frontends.linen.layer_survey import applying, arrays, check_model, is_matrix
from jaxanalog._src.frontends.linen.linen_crossbars import crossbars, with_crossbars
from jaxanalog._src.model.conversion import operation_counts
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.read.calls import READS
from jaxanalog._src.read.crossbar.layer_state import TILE_ARRAYS


class Inventory:
    """As NNX's. No two layers can share a kernel."""

    copies = 0

    def __init__(self, model: Any, variables: Any = None) -> None:
        check_model(model)
        self._model, self.subject = model, variables
        self.crossbars = crossbars(variables, needs_any=False)
        self.digital, self.parameters = {}, 0
        for path, array in arrays(variables["params"]).items():
            owner, _, name = path.rpartition("/")
            is_analog = owner in self.crossbars
            self.parameters += 0 if is_analog and name in TILE_ARRAYS else np.size(array)
            if name in ("kernel", "embedding") and not is_analog:
                self.digital[owner] = np.shape(array)
            elif is_matrix(name, np.shape(array)) and not (
                is_analog and name in ("kernel", *TILE_ARRAYS)
            ):
                self.digital[path] = np.shape(array)

    def call(self, variables: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Apply the model. Without `rngs`, its reads have a key of 0."""
        rngs = kwargs.pop("rngs", None) or {READS: jax.random.key(0)}
        return self._model.apply(variables, *args, rngs=rngs, **kwargs)

    def count(
        self, hooked: Crossbars, args: tuple, kwargs: dict[str, Any]
    ) -> operation_counts.Counts:
        """Trace a call on other crossbars."""
        variables = with_crossbars(self.subject, hooked)
        return operation_counts.count(applying(self._model), variables, args, kwargs)

"""What a summary needs to know about a Linen model."""

from typing import Any

import numpy as np

from jaxanalog._convert import counting
from jaxanalog._crossbar.state import OWN
from jaxanalog._models.programming import Crossbars
from jaxanalog.linen._crossbars import crossbars, with_crossbars
from jaxanalog.linen._survey import arrays, check_model, is_matrix, traced


class Inventory:
    """As NNX's. No two layers can share a kernel."""

    copies = 0

    def __init__(self, model: Any, variables: Any = None) -> None:
        check_model(model)
        self._model, self._variables = model, variables
        self.crossbars = crossbars(variables, needs_any=False)
        self.digital, self.parameters = {}, 0
        for path, array in arrays(variables["params"]).items():
            owner, _, name = path.rpartition("/")
            is_analog = owner in self.crossbars
            self.parameters += 0 if is_analog and name in OWN else np.size(array)
            if name in ("kernel", "embedding") and not is_analog:
                self.digital[owner] = np.shape(array)
            elif is_matrix(name, np.shape(array)) and not (is_analog and name in ("kernel", *OWN)):
                self.digital[path] = np.shape(array)

    def count(self, hooked: Crossbars, args: tuple, kwargs: dict[str, Any]) -> counting.Counts:
        """Trace a call on other crossbars."""
        return traced(self._model, with_crossbars(self._variables, hooked), args, kwargs)

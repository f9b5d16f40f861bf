"""What a summary needs to know about an NNX model."""

from typing import Any

from flax import nnx

from jaxanalog._src.frontends.nnx import module_graph
from jaxanalog._src.frontends.nnx.nnx_crossbars import found_layers
from jaxanalog._src.frontends.nnx.nnx_layers import TWINS, twin_of
from jaxanalog._src.model.conversion import operation_counts
from jaxanalog._src.model.programming import Crossbars


class Inventory:
    """A model's weights.

    Attributes:
        crossbars: Those of its analog layers.
        digital: The shapes of its other weight matrices, by path.
        parameters: The size of the digital model.
        copies: The further weights that tiles hold, where analog layers share a kernel.
    """

    def __init__(self, model: Any) -> None:
        self._model, layers = model, found_layers(model)
        if layers:
            module_graph.refuse_abstract(
                model, "summarise the real one, or do so inside nnx.eval_shape"
            )
        self.crossbars = {path: layer._crossbar() for path, layer in layers.items()}
        self.digital = {path: v.shape for path, v in module_graph.loose_matrices(model).items()} | {
            path: getattr(module, TWINS[twin]._KERNEL).shape
            for path, module in module_graph.modules(model).items()
            if (twin := twin_of(module)) and path not in layers
        }
        self.parameters = sum(
            getattr(v, "size", 0) for v in module_graph.parameters(model).values()
        )
        kernels = [layer._params()[0] for layer in layers.values()]
        distinct = {id(kernel): kernel for kernel in kernels}.values()
        self.copies = sum(k.size for k in kernels) - sum(k.size for k in distinct)

    @property
    def subject(self) -> Any:
        """What `call` takes first: a copy of the model."""
        return nnx.clone(self._model)

    @staticmethod
    def call(model: Any, /, *args: Any, method: Any = "__call__", **kwargs: Any) -> Any:
        """Call the model."""
        function = getattr(type(model), method) if isinstance(method, str) else method
        return function(model, *args, **kwargs)

    def count(
        self, hooked: Crossbars, args: tuple, kwargs: dict[str, Any]
    ) -> operation_counts.Counts:
        """Trace a call on other crossbars."""
        model = self.subject
        for path, layer in found_layers(model).items():
            layer._hold(hooked[path])
        graph, state = nnx.split(model)

        def call(state: Any, args: tuple, kwargs: dict[str, Any]) -> None:
            self.call(nnx.merge(graph, state, copy=True), *args, **kwargs)

        return operation_counts.count(call, state, args, kwargs)

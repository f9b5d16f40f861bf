"""Weights from PyTorch, and back."""

from typing import Any

import numpy as np
from flax import nnx

from jaxanalog._src.frontends.nnx import module_graph
from jaxanalog._src.frontends.nnx.nnx_convert import to_digital
from jaxanalog._src.frontends.nnx.nnx_crossbars import M, copied, found_layers, with_crossbars
from jaxanalog._src.frontends.nnx.nnx_layers import TWINS, twin_of
from jaxanalog._src.model.array_placement import like
from jaxanalog._src.model.conversion.tile_rules import join
from jaxanalog._src.model.programming import rewritten
from jaxanalog._src.model.pytorch import state_dicts
from jaxanalog._src.model.pytorch.links import Kind, Module
from jaxanalog._src.model.pytorch.loaded_layers import loaded
from jaxanalog._src.model.pytorch.torch_layout import TorchLayout

_KINDS: dict[Any, Kind] = {
    (nnx.Linear, nnx.LinearGeneral, nnx.Einsum): "dense",
    (nnx.Conv, nnx.ConvTranspose): "conv",
    module_graph.NORMS: "norm",
    nnx.MultiHeadAttention: "attention",
    (nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.SimpleCell): "cell",
    nnx.GRUCell: "gru",
    nnx.RNN: "rnn",
    nnx.Bidirectional: "bidirectional",
    nnx.Sequential: "sequential",
}


def from_torch(model: M, source: Any, layout: TorchLayout = TorchLayout()) -> M:
    """Return a copy of the model with the weights and batch statistics of a PyTorch model.

    Args:
        model: A digital or an analog model. A digital one without random streams may be abstract,
            from `nnx.eval_shape`.
        source: A `state_dict()`, of tensors or arrays, which may be aihwkit's; or the path of a
            safetensors file, or of a folder of them. Nothing is unpickled.
        layout: How the two models differ.

    >>> layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    >>> from_torch(layer, {"weight": np.eye(2, 3), "bias": np.ones(2)})(np.arange(3.0))
    Array([1., 2.], dtype=float32)
    """
    model = nnx.clone(model)
    described = _described(model)
    arrays, ranges = state_dicts.imported(described, source, layout)
    for path, variable in described.arrays.items():
        variable.set_value(like(variable.get_value(), arrays[path]))
    module_graph.refuse_abstract(model, "no state dict has one, so build it without nnx.eval_shape")
    if not (layers := found_layers(model)):
        return copied(model)
    crossbars = {path: layer._crossbar() for path, layer in layers.items()}
    return with_crossbars(model, rewritten(crossbars, loaded(crossbars, ranges, described.modules)))


def to_torch(model: Any, layout: TorchLayout = TorchLayout()) -> dict[str, np.ndarray]:
    """Return the state dict of the model's digital counterpart in PyTorch, as arrays.

    `safetensors.numpy.save_file` stores it.
    """
    described = _described(to_digital(model))
    arrays = {path: variable.get_value() for path, variable in described.arrays.items()}
    return state_dicts.exported(described._replace(arrays=arrays), layout)


def _module(module: Any) -> Module:
    kind: Kind = next(
        (kind for types, kind in _KINDS.items() if isinstance(module, types)), "other"
    )
    if kind not in ("dense", "conv"):
        return Module(kind)
    return Module.of(kind, TWINS[twin_of(module)]._measure(module))  # type: ignore[index]


def _described(model: Any) -> state_dicts.Model:
    """Return the model with its variables in place of arrays."""
    found = module_graph.modules(model)
    variables = module_graph.parameters(model, nnx.Param | nnx.BatchStat)
    known = set(map(id, variables.values()))
    for path, module in found.items():  # A shared weight has a key in each of its layers.
        variables |= {join(path, n): v for n, v in vars(module).items() if id(v) in known}
    depths = module_graph.depths(found)
    by_array = {path: depths[module_graph.around(path, found)[0]] for path in variables}
    return state_dicts.Model({path: _module(m) for path, m in found.items()}, variables, by_array)

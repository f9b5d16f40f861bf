"""Weights from PyTorch, and back."""

from typing import Any

import jax
import numpy as np
from flax import linen as nn

from jaxanalog._src.frontends.linen import linen_crossbars
from jaxanalog._src.frontends.linen.layer_survey import NORMS, Survey, arrays
from jaxanalog._src.frontends.linen.linen_convert import digital_variables
from jaxanalog._src.model.array_placement import like
from jaxanalog._src.model.programming import rewritten
from jaxanalog._src.model.pytorch import state_dicts
from jaxanalog._src.model.pytorch.links import Kind, Module
from jaxanalog._src.model.pytorch.loaded_layers import loaded
from jaxanalog._src.model.pytorch.torch_layout import TorchLayout
from jaxanalog._src.read.layers.geometry import Geometry

_STATISTICS = "batch_stats"
_KINDS: dict[Any, Kind] = {
    (nn.Dense, nn.DenseGeneral, nn.Einsum): "dense",
    (nn.Conv, nn.ConvTranspose): "conv",
    NORMS: "norm",
    nn.MultiHeadDotProductAttention: "attention",
    (nn.LSTMCell, nn.OptimizedLSTMCell, nn.SimpleCell): "cell",
    nn.GRUCell: "gru",
    nn.RNN: "rnn",
    nn.Bidirectional: "bidirectional",
    nn.Sequential: "sequential",
}


def from_torch(
    model: nn.Module,
    variables: Any,
    source: Any,
    *example_args: Any,
    layout: TorchLayout = TorchLayout(),
    **options: Any,
) -> Any:
    """Return the variables with the weights and batch statistics of a PyTorch model.

    `source` and `layout` are as in `ja.nnx.from_torch`, and the other arguments as in `convert`.
    """
    described = _described(model, variables, example_args, options)
    new, ranges = state_dicts.imported(described, source, layout)
    result = linen_crossbars.unfrozen(variables)
    for collection in {"params", _STATISTICS} & result.keys():
        for path in arrays(result[collection]).keys() & new.keys():
            *outer, name = path.split("/")
            holder = linen_crossbars.at(result[collection], tuple(outer))
            (old, *rest), structure = jax.tree.flatten(holder[name])
            holder[name] = jax.tree.unflatten(structure, [like(old, new[path]), *rest])
    result = linen_crossbars.same_kind(variables, result)
    crossbars = linen_crossbars.crossbars(result, needs_any=False)
    changed = loaded(crossbars, ranges, described.modules)
    return linen_crossbars.with_crossbars(result, rewritten(crossbars, changed))


def to_torch(
    model: nn.Module,
    variables: Any,
    *example_args: Any,
    layout: TorchLayout = TorchLayout(),
    **options: Any,
) -> dict[str, np.ndarray]:
    """Return the state dict of the model's digital counterpart in PyTorch, as arrays."""
    return state_dicts.exported(_described(model, variables, example_args, options), layout)


def _described(model: nn.Module, variables: Any, args: tuple, options: Any) -> state_dicts.Model:
    plain = digital_variables(variables)
    survey = Survey(model, plain, args, options)
    if unreached := [p for p, a in survey.stored.items() if p not in survey.shapes and "/" in p]:
        raise ValueError(
            f"example_args do not reach {', '.join(unreached)}, whose layout is therefore unknown;"
            " pass the method= and the arguments that do"
        )

    def module(path: str, cls: type) -> Module:
        kind: Kind = next(
            (kind for types, kind in _KINDS.items() if issubclass(cls, types)), "other"
        )
        if kind not in ("dense", "conv"):
            return Module(kind)
        if not isinstance(geometry := survey.layers.get(path), Geometry):
            raise ValueError(f"{path} makes its own product, so its layout is unknown; use Flax's")
        return Module.of(kind, geometry)

    depths = {p: a.ndim - len(survey.shapes.get(p, a.shape)) for p, a in survey.stored.items()}
    statistics = arrays(plain.get(_STATISTICS, {}))
    depths |= {path: a.ndim - 1 for path, a in statistics.items()}
    found = {path: _apart(array) for path, array in (survey.stored | statistics).items()}
    return state_dicts.Model({p: module(p, cls) for p, cls in survey.kinds.items()}, found, depths)


def _apart(array: Any) -> np.ndarray:
    """Return an object of its own: in Linen, one array at two paths is not a shared weight."""
    is_abstract = isinstance(array, jax.ShapeDtypeStruct)
    return np.empty(array.shape, array.dtype) if is_abstract else np.asarray(array).view()

"""Between a model's arrays and a PyTorch state dict.

Both directions start from the model's links: one for each layer of a stack, with the whole paths
of its arrays in Flax and its whole keys in PyTorch.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.model.calibration import with_ranges
from jaxanalog._src.model.conversion.kernel_placement import restarted
from jaxanalog._src.model.conversion.tile_rules import join, outer_paths
from jaxanalog._src.model.programming import Crossbars, named
from jaxanalog._src.model.pytorch import links, sources
from jaxanalog._src.model.pytorch.links import Link, Module, Shapes
from jaxanalog._src.model.pytorch.sources import AihwkitLayer, Entries
from jaxanalog._src.model.pytorch.torch_layout import TorchLayout, check_layers, matches, renamed

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
InputRanges = dict[tuple[str, tuple[int, ...]], np.ndarray]
"""aihwkit's range for each input tile, by a layer's path and its index in any stack."""

_BATCH_COUNTER = "num_batches_tracked"
"""An entry of PyTorch's batch norms that Flax's lack."""


class Model(NamedTuple):
    """A model of either Flax API, in three dicts by path.

    Attributes:
        modules: What kind each module is.
        arrays: The parameters and batch statistics, or the variables that hold them. A shared one
            is the same object at each of its paths.
        depths: The number of each array's leading axes that stack layers.
    """

    modules: dict[str, Module]
    arrays: dict[str, PyTree]
    depths: dict[str, int]


class _LayerLink(NamedTuple):
    """A link with whole paths and keys, for the layer at `stack_index` in any stack."""

    link: Link
    stack_index: tuple[int, ...]


def to_state_dict(model: Model, layout: TorchLayout) -> Arrays:
    """Return a model's state dict, with contiguous arrays, as safetensors needs them."""
    arrays = {path: np.asarray(a) for path, a in model.arrays.items()}
    state = _to_torch(_layer_links(model, layout), arrays, layout)
    norms = [key.removesuffix("running_var") for key in state if key.endswith("running_var")]
    counters = {norm + _BATCH_COUNTER: np.zeros((), np.int64) for norm in norms}
    return {key: np.array(a, order="C") for key, a in state.items()} | counters


def from_state_dict(
    model: Model, source: object, layout: TorchLayout
) -> tuple[Arrays, InputRanges]:
    """Return a model's new arrays from a state dict or its path, and any ranges of aihwkit's."""
    layer_links, entries = _layer_links(model, layout), sources.read(source)
    blanks = {path: np.empty(a.shape, bool) for path, a in model.arrays.items()}
    shapes = {key: a.shape for key, a in _to_torch(layer_links, blanks, layout).items()}
    entries = {
        key: value
        for key, value in entries.items()
        if key in shapes
        or not (key.split(".")[-1] == _BATCH_COUNTER or matches(key, layout.ignore))
    }
    analog = {key: value for key, value in entries.items() if isinstance(value, AihwkitLayer)}
    for key in analog.keys() & shapes.keys():
        entries[key], bias = analog[key].weight_and_bias(shapes[key])
        if bias is not None:
            entries[key.removesuffix("weight") + "bias"] = bias

    needed = _needed(model, layer_links, entries)
    tensors = _checked(entries, {key: shapes[key] for link, _ in needed for key in link.torch})
    ranges: InputRanges = {}
    for link, index in needed:
        layer = link.flax[0].rpartition("/")[0]
        for key in link.torch:
            if key in analog and (limits := analog[key].ranges) is not None:
                # A flattened image's pixels lie in another order here, and so on other tiles.
                is_image = (layout.flatten or {}).get(layer, 1) > 1
                ranges[layer, index] = limits.max(keepdims=True) if is_image else limits
    return _to_flax(model, needed, _transposed(tensors, layout)), ranges


def _layer_links(model: Model, layout: TorchLayout) -> list[_LayerLink]:
    """Return all of a model's links, with the keys that the layout gives them."""
    checks.instance("layout", layout, kind=TorchLayout, example="ja.TorchLayout(...)")
    check_layers(model.modules, layout)
    module_depths: dict[str, int] = {}  # A module is as deeply stacked as its shallowest array.
    for path, depth in model.depths.items():
        for outer in outer_paths(path):
            module_depths[outer] = min(depth, module_depths.get(outer, depth))
    unnamed, keys = [], []
    for owner, link in _module_links(model, layout):
        paths = tuple(join(owner, name) for name in link.flax)
        for index in np.ndindex(model.arrays[paths[0]].shape[: model.depths[paths[0]]]):
            unnamed.append(_LayerLink(link._replace(flax=paths), index))
            keys += [_default_key(model, module_depths, owner, name, index) for name in link.torch]
    keys = renamed(keys, layout)
    for pattern in layout.transposed:
        if not any(matches(key, [pattern]) for key in keys):
            remedy = checks.suggest(pattern, keys)
            raise ValueError(f"transposed has {pattern!r}, which matches no key; {remedy}")
    if twice := [key for key, n in collections.Counter(keys).items() if n > 1]:
        raise ValueError(f"rename gives several arrays the key {twice[0]!r}; keep them apart")
    new_keys = iter(keys)
    return [
        _LayerLink(link._replace(torch=tuple(next(new_keys) for _ in link.torch)), index)
        for link, index in unnamed
    ]


def _module_links(model: Model, layout: TorchLayout) -> Iterator[tuple[str, Link]]:
    """Yield each link with its module's path: first those that pack several layers' arrays."""
    unlinked = {path: a.shape[model.depths[path] :] for path, a in model.arrays.items()}
    for path, module in model.modules.items():
        packed: Iterable[Link] = ()
        if module.kind == "attention" and layout.pack_attention:
            packed = links.attention(_within(path, model.modules), _within(path, unlinked))
        elif module.kind in ("cell", "gru"):
            submodules, shapes = _within(path, model.modules), _within(path, unlinked)
            packed = links.recurrent_cell(submodules, shapes, is_gru=module.kind == "gru")
        for link in packed:
            yield path, link
            for name in link.flax:
                unlinked.pop(join(path, name), None)
    for path, shape in unlinked.items():
        owner, _, name = path.rpartition("/")
        channels = (layout.flatten or {}).get(owner, 1)
        yield owner, links.single(model.modules.get(owner, Module("other")), name, shape, channels)


def _within(path: str, by_path: Mapping[str, T]) -> dict[str, T]:
    """Return the entries that lie inside a module, by their paths from that module."""
    prefix = f"{path}/" if path else ""
    return {p.removeprefix(prefix): v for p, v in by_path.items() if p.startswith(prefix)}


def _default_key(
    model: Model, module_depths: dict[str, int], owner: str, name: str, index: tuple[int, ...]
) -> str:
    """Return PyTorch's usual key for the array `name` of the module at the path `owner`.

    A stacked layer's number follows the outermost stacked module, as in "blocks.3.mlp.weight".
    """

    def kind_of(path: str) -> links.Kind:
        return model.modules[path].kind if path in model.modules else "other"

    parts: list[str | int] = []
    numbered = 0  # The axes of `index` that are among the parts.
    for path in outer_paths(owner)[::-1] if owner else []:
        parent, _, part = path.rpartition("/")
        if kind_of(parent) == "sequential":
            part = "" if part == "layers" else part.removeprefix("layers_")
        elif kind_of(parent) == "rnn" and name.endswith(("_ih", "_hh")):
            wrapper, _, direction = parent.rpartition("/")
            is_reverse = kind_of(wrapper) == "bidirectional" and "backward" in direction
            part, name = "", f"{name}_l0{'_reverse' * is_reverse}"
        elif kind_of(parent) == "bidirectional" and name.endswith(("_ih", "_hh")):
            part = ""
        parts += [part, *index[numbered : module_depths[path]]]
        numbered = max(numbered, module_depths[path])
    return ".".join(str(part) for part in (*parts, *index[numbered:], name) if part != "")


def _to_torch(layer_links: list[_LayerLink], arrays: Arrays, layout: TorchLayout) -> Arrays:
    state: Arrays = {}
    for link, index in layer_links:
        tensors = link.to_torch(*(arrays[path][index] for path in link.flax))
        state |= dict(zip(link.torch, tensors, strict=True))
    return _transposed(state, layout)


def _transposed(state: Arrays, layout: TorchLayout) -> Arrays:
    """Return a state dict with the matrices in `layout.transposed` transposed."""
    return {
        key: array.T if array.ndim == 2 and matches(key, layout.transposed) else array
        for key, array in state.items()
    }


def _needed(model: Model, layer_links: list[_LayerLink], entries: Entries) -> list[_LayerLink]:
    """Return the links to load. A weight that several layers share needs only one of its keys."""

    def is_given(layer: _LayerLink) -> bool:
        return all(key in entries for key in layer.link.torch)

    def targets(layer: _LayerLink) -> set[tuple[int, tuple[int, ...]]]:
        return {(id(model.arrays[path]), layer.stack_index) for path in layer.link.flax}

    filled = {target for layer in filter(is_given, layer_links) for target in targets(layer)}
    return [layer for layer in layer_links if is_given(layer) or targets(layer) - filled]


def _checked(entries: Entries, shapes: Shapes) -> Arrays:
    """Return the entries as arrays, if they have these keys and shapes, or list all faults."""
    found = {key: tuple(np.shape(entries[key])) for key in shapes if key in entries}  # type: ignore[call-overload]
    faults = {
        "missing": [key for key in shapes if key not in entries],
        "extra": [key for key in entries if key not in shapes],
        "misshapen": [
            f"{k} {shape}, not {shapes[k]}" for k, shape in found.items() if shape != shapes[k]
        ],
    }
    if any(faults.values()):
        lists = "; ".join(f"{name}: {', '.join(keys)}" for name, keys in faults.items() if keys)
        raise ValueError(
            f"source does not fit the model ({lists}); change the model, or give ja.TorchLayout a"
            " rename, transposed or ignore"
        )
    return {key: sources.as_array(key, entries[key]) for key in shapes}


def _to_flax(model: Model, layer_links: list[_LayerLink], tensors: Arrays) -> Arrays:
    """Return the model's arrays by path, in their own types. A shared one stays one object."""
    new = {id(a): np.empty(a.shape, a.dtype) for a in model.arrays.values()}
    first_keys: dict[tuple[int, tuple[int, ...]], str] = {}
    for link, index in layer_links:
        try:
            arrays = link.to_flax(*(tensors[key] for key in link.torch))
        except ValueError as error:
            raise ValueError(f"{link.torch[-1]} {error}") from None
        for path, array in zip(link.flax, arrays, strict=True):
            target, key = new[id(model.arrays[path])], link.torch[0]
            with np.errstate(over="ignore"):
                array = array.astype(target.dtype)
            if not np.isfinite(array).all():
                raise ValueError(f"{key} is not finite everywhere as {target.dtype}; mend it")
            first = first_keys.setdefault((id(target), index), key)
            if first != key and not np.array_equal(target[index], array):
                raise ValueError(f"{first} and {key} differ, but {named(path)} is shared; untie it")
            target[index] = array
    return {path: new[id(a)] for path, a in model.arrays.items()}


def after_loading(
    crossbars: Crossbars, ranges: InputRanges, modules: dict[str, Module]
) -> Crossbars:
    """Return newly loaded crossbars with their scales started again, and aihwkit's input ranges.

    Where a layer's tiles hold other inputs than aihwkit's did, as a convolution's do, each tile
    gets the largest of the layer's ranges.
    """
    changed = {path: restarted(path, crossbar) for path, crossbar in crossbars.items()}
    for (path, index), given in ranges.items():
        if path in changed and (old := changed[path].input_range) is not None:
            new = np.zeros(old.shape)
            has_same_tiles = len(given) == new.shape[-1] and modules[path].kind != "conv"
            new[index] = given if has_same_tiles else given.max()
            changed[path] = with_ranges("input_range", changed[path], new)
    return changed

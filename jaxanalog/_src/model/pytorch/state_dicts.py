"""Between a model's arrays and a state dict."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxanalog._src.base import checks as _checks
from jaxanalog._src.model.conversion.tile_rules import join, outer_paths
from jaxanalog._src.model.programming import named
from jaxanalog._src.model.pytorch import links, mismatches, sources
from jaxanalog._src.model.pytorch.aihwkit_tiles import Tiled, untiled
from jaxanalog._src.model.pytorch.float8 import unscaled
from jaxanalog._src.model.pytorch.links import Link, Module
from jaxanalog._src.model.pytorch.torch_layout import TorchLayout, matches

_COUNTER = "num_batches_tracked"


class Model(NamedTuple):
    """A model of either Flax API. All three are by path.

    Attributes:
        modules: Its modules.
        arrays: Its parameters and batch statistics. A shared one is the same object at each path.
        depths: The number of each array's axes that stack layers.
    """

    modules: dict[str, Module]
    arrays: dict[str, Any]
    depths: dict[str, int]


class _Entry(NamedTuple):
    """A link for one of any stacked layers, with whole paths and keys."""

    link: Link
    place: tuple[int, ...]


def _within(path: str, entries: dict[str, Any]) -> dict[str, Any]:
    prefix = f"{path}/" if path else ""
    return {p.removeprefix(prefix): v for p, v in entries.items() if p.startswith(prefix)}


def _links(model: Model, layout: TorchLayout) -> Iterator[tuple[str, Link]]:
    """Yield each link with its module's path."""
    shapes = {path: a.shape[model.depths[path] :] for path, a in model.arrays.items()}
    for path, module in model.modules.items():
        packed: Any = ()
        if module.kind == "attention" and layout.pack_attention:
            packed = links.attention(_within(path, model.modules), _within(path, shapes))
        elif module.kind in ("cell", "gru"):
            inner = _within(path, model.modules), _within(path, shapes)
            packed = links.cell(*inner, module.kind == "gru")
        for link in packed:
            yield path, link
            shapes = {
                p: s for p, s in shapes.items() if p not in [join(path, n) for n in link.flax]
            }
    for path, shape in shapes.items():
        owner, _, name = path.rpartition("/")
        channels = (layout.flatten or {}).get(owner, 1)
        yield owner, links.plain(model.modules.get(owner, Module("other")), name, shape, channels)


def _key(
    model: Model, levels: dict[str, int], owner: str, name: str, index: tuple[int, ...]
) -> str:
    """Return a default key. A stacked layer's number follows the outermost stacked module."""
    kinds = {path: module.kind for path, module in model.modules.items()}
    paths, parts, used = outer_paths(owner)[::-1] if owner else [], [], 0
    for path in paths:
        parent, _, part = path.rpartition("/")
        if kinds.get(parent) == "sequential":
            part = "" if part == "layers" else part.removeprefix("layers_")
        elif kinds.get(parent) == "rnn" and name.endswith(("_ih", "_hh")):
            is_reverse = (
                kinds.get(parent.rpartition("/")[0]) == "bidirectional"
                and "backward" in parent.split("/")[-1]
            )
            part, name = "", f"{name}_l0{'_reverse' * is_reverse}"
        elif kinds.get(parent) == "bidirectional" and name.endswith(("_ih", "_hh")):
            part = ""
        parts += [part, *index[used : levels[path]]]
        used = max(used, levels[path])
    return ".".join(str(part) for part in (*parts, *index[used:], name) if part != "")


def _entries(model: Model, layout: TorchLayout) -> list[_Entry]:
    _checks.instance("layout", layout, kind=TorchLayout, example="ja.TorchLayout(...)")
    mismatches.check_layers(model.modules, layout)
    levels: dict[str, int] = {}
    for path, depth in model.depths.items():
        levels |= {outer: min(depth, levels.get(outer, depth)) for outer in outer_paths(path)}
    found, keys = [], []
    for owner, link in _links(model, layout):
        paths = tuple(join(owner, name) for name in link.flax)
        for index in np.ndindex(model.arrays[paths[0]].shape[: model.depths[paths[0]]]):
            found.append(_Entry(link._replace(flax=paths), index))
            keys += [_key(model, levels, owner, name, index) for name in link.torch]
    keys = layout._renamed(keys)
    for pattern in layout.transposed:
        if not any(matches(key, [pattern]) for key in keys):
            remedy = _checks.suggest(pattern, keys)
            raise ValueError(f"transposed has {pattern!r}, which matches no key; {remedy}")
    if twice := [key for key, n in collections.Counter(keys).items() if n > 1]:
        raise ValueError(f"rename gives several arrays the key {twice[0]!r}; keep them apart")
    supply = iter(keys)
    return [
        _Entry(link._replace(torch=tuple(next(supply) for _ in link.torch)), index)
        for link, index in found
    ]


def _state(entries: list[_Entry], arrays: dict[str, np.ndarray], layout: TorchLayout) -> dict:
    state: dict[str, np.ndarray] = {}
    for link, index in entries:
        tensors = link.to_torch(*(arrays[path][index] for path in link.flax))
        state |= dict(zip(link.torch, tensors, strict=True))
    return {key: _turned(key, a, layout) for key, a in state.items()}


def _turned(key: str, array: np.ndarray, layout: TorchLayout) -> np.ndarray:
    return array.T if array.ndim == 2 and matches(key, layout.transposed) else array


def exported(model: Model, layout: TorchLayout) -> dict[str, np.ndarray]:
    """Return a state dict of arrays that are contiguous, as safetensors needs them to be."""
    arrays = {path: np.asarray(a) for path, a in model.arrays.items()}
    state = _state(_entries(model, layout), arrays, layout)
    norms = [key.removesuffix("running_var") for key in state if key.endswith("running_var")]
    counters = {norm + _COUNTER: np.zeros((), np.int64) for norm in norms}
    return {key: np.array(a, order="C") for key, a in state.items()} | counters


def imported(
    model: Model, source: Any, layout: TorchLayout
) -> tuple[dict[str, np.ndarray], dict[tuple[str, tuple], np.ndarray]]:
    """Return the model's arrays, and aihwkit's input ranges by layer and place in its stack."""
    entries, given = _entries(model, layout), untiled(unscaled(sources.read(source)))
    blanks = {path: np.empty(a.shape, bool) for path, a in model.arrays.items()}
    shapes = {key: a.shape for key, a in _state(entries, blanks, layout).items()}
    given = {
        key: value
        for key, value in given.items()
        if key in shapes or not (key.split(".")[-1] == _COUNTER or matches(key, layout.ignore))
    }
    tiled = {key: value for key, value in given.items() if isinstance(value, Tiled)}
    for key in tiled.keys() & shapes.keys():
        given[key], bias = tiled[key].split(shapes[key])
        given |= {} if bias is None else {key.removesuffix("weight") + "bias": bias}

    # A weight that several layers share needs only one of its keys.
    is_given = [all(key in given for key in entry.link.torch) for entry in entries]
    slots = [{(id(model.arrays[p]), e.place) for p in e.link.flax} for e in entries]
    filled = set().union(*(own for own, has in zip(slots, is_given, strict=True) if has))
    needed = [
        e for e, own, has in zip(entries, slots, is_given, strict=True) if has or own - filled
    ]
    tensors = mismatches.checked(given, {key: shapes[key] for e in needed for key in e.link.torch})

    ranges: dict[tuple[str, tuple], Any] = {
        (e.link.flax[0].rpartition("/")[0], e.place): tiled[key].ranges
        for e in needed
        for key in e.link.torch
        if key in tiled and tiled[key].ranges is not None
    }
    flattened = [path for path, channels in (layout.flatten or {}).items() if channels > 1]
    # A flattened image's pixels lie in another order here, and so on other tiles.
    ranges = {k: a.max(keepdims=True) if k[0] in flattened else a for k, a in ranges.items()}
    return _filled(model, needed, {k: _turned(k, a, layout) for k, a in tensors.items()}), ranges


def _filled(model: Model, entries: list[_Entry], tensors: dict[str, np.ndarray]) -> dict:
    new = {id(a): np.empty(a.shape, a.dtype) for a in model.arrays.values()}
    origins: dict[Any, str] = {}
    for link, index in entries:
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
            first = origins.setdefault((id(target), index), key)
            if first != key and not np.array_equal(target[index], array):
                raise ValueError(f"{first} and {key} differ, but {named(path)} is shared; untie it")
            target[index] = array
    return {path: new[id(a)] for path, a in model.arrays.items()}

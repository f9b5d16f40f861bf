"""Making a model's layers analog, and digital again."""

from collections.abc import Iterable, Iterator
from typing import Any

from flax import nnx
from jax import Array

from jaxanalog._src.frontends.nnx import module_graph
from jaxanalog._src.frontends.nnx.class_swaps import become, mixed, unmixed
from jaxanalog._src.frontends.nnx.nnx_base import ATTRIBUTES, OnTiles
from jaxanalog._src.frontends.nnx.nnx_crossbars import M, copied, found_layers, with_streams
from jaxanalog._src.frontends.nnx.nnx_layers import TWINS, twin_of
from jaxanalog._src.frontends.nnx.product_check import unwatch, watch
from jaxanalog._src.frontends.nnx.recurrent import AnalogRNN
from jaxanalog._src.frontends.nnx.streams import draws, source
from jaxanalog._src.model.conversion import kernel_placement
from jaxanalog._src.model.conversion.subclasses import OWN_PRODUCT, REWRITTEN, UNKNOWN, calls_parent
from jaxanalog._src.model.conversion.tile_rules import Candidate, Rules, choose, joined
from jaxanalog._src.model.programming import named
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.crossbar.tile_config import TileConfig

_LOOKUP = (
    "a lookup is no product. If attend is used as a tied head, a rule for its type or its path puts"
    " that on tiles"
)
_NORMALISERS = (nnx.WeightNorm, nnx.SpectralNorm)
_MODE_FLAGS = ("deterministic", "use_running_average")
_SHARED = ("weight_scale", "out_scale")


def convert(
    model: M, tile: TileConfig | None, *, rngs: nnx.Rngs | None = None, rules: Rules = ()
) -> M:
    """Return a copy of the model whose dense layers, einsums and convolutions run on tiles.

    Attention and recurrent cells consist of those. An analog layer gets the new tile, keeps its
    weights and input ranges, and loses any programming. The copy has the mode of the model's
    dropouts, batch norms and analog layers. If it has none of those, `eval()` has left no mark on
    it. The copy then trains while it is differentiated, and otherwise evaluates, until you call
    `train()` or `eval()`.

    A weight product that is on no tile, as with a kernel that the model reads itself, raises when
    the copy is first called, unless a rule keeps that weight digital.

    Args:
        model: A module, or a container of them.
        tile: That of the layers that no rule matches. With None they are digital.
        rngs: The source of the layers' streams of noise: its "noise", or else its default stream.
        rules: Pairs of a selector and a tile, or None for digital. The first match wins. A selector
            is a type, or a path such as "blocks/*/mlp", and matches all within such a module.

    >>> import jaxanalog as ja
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 2, rngs=rngs))
    >>> model = convert(model, ja.presets.training_tile, rngs=rngs, rules=[("layers/2", None)])
    >>> [type(layer).__name__ for layer in model.layers[::2]]
    ['AnalogLinear', 'Linear']
    """
    module_graph.modules(model)
    module_graph.refuse_abstract(model, "convert the real one, or convert inside nnx.eval_shape")
    unwatch(model := nnx.clone(model))
    found = module_graph.modules(model)
    chosen, stuck = choose(list(_candidates(model, found)), tile, rules)
    analog = found_layers(model)
    old = {path: layer._crossbar() for path, layer in analog.items()}
    is_evaluating, model = _is_evaluating(found, analog), _digital(model)
    found, key = (
        module_graph.modules(model),
        source(rngs)() if any(map(draws, chosen.values())) else None,
    )
    firsts: dict[Any, Any] = {}
    for path, own_tile in chosen.items():
        layer: Any = found[path]
        _mount(path, layer, own_tile, key, old.get(path), is_evaluating)
        first = firsts.setdefault((id(layer._params()[0]), layer._placement()), layer)
        for name in vars(first).keys() & _SHARED:  # A kernel's scales belong to it.
            setattr(layer, name, getattr(first, name))
    for module in found.values():
        if isinstance(module, nnx.RNN) and found_layers(module):
            become(module, mixed(type(module), AnalogRNN, nnx.RNN))
    watch(model, stuck)
    return copied(with_streams(model, key))


def to_digital(model: M) -> M:
    """Return a copy of the model with Flax's own layers.

    Learned output scales move into the weights. A programmed model gives its targets.
    """
    return copied(_digital(model))


def _candidates(model: Any, found: dict[str, nnx.Module]) -> Iterator[Candidate]:
    shared = module_graph.aliases(model)

    def candidate(path: str, obstacle: str | None, is_on_request: bool = False) -> Candidate:
        paths = [path]
        for first, *others in shared:
            if f"{path}/".startswith(f"{first}/"):
                paths += [other + path.removeprefix(first) for other in others]
        outers = dict.fromkeys(outer for one in paths for outer in module_graph.around(one, found))
        return Candidate(
            tuple(paths), tuple(type(found[p]) for p in outers), obstacle, is_on_request
        )

    for path, module in found.items():
        if (twin := twin_of(module)) is not None:
            method, base = _product(twin), TWINS[twin]
            kind = vars(type(module)).get("_made_from", type(module))
            if not calls_parent(kind, base if issubclass(kind, base) else twin, method):
                yield candidate(path, OWN_PRODUCT.replace("__call__", method))
            elif any(isinstance(found[p], _NORMALISERS) for p in module_graph.around(path, found)):
                yield candidate(path, REWRITTEN)
            elif twin is nnx.Embed and path not in found_layers(model):
                yield candidate(path, _LOOKUP, is_on_request=True)
            else:
                yield candidate(path, None)
    for path in module_graph.loose_matrices(model):
        yield candidate(path, UNKNOWN)


def _product(twin: type) -> str:
    """Return the name of the method that makes a layer's product."""
    return "attend" if twin is nnx.Embed else "__call__"


def _is_evaluating(found: dict[str, Any], layers: dict[str, OnTiles]) -> bool | None:
    """Return the model's mode, or None if none of its modules has one."""

    def flags(modules: Iterable[Any]) -> list[bool]:
        values = (vars(module).get(name) for module in modules for name in _MODE_FLAGS)
        return [value for value in values if isinstance(value, bool)]

    known = flags(layers.values()) or flags(found.values())
    return all(known) if known else None


def _mount(
    path: str,
    layer: Any,
    tile: TileConfig,
    key: Array | None,
    old: Crossbar | None,
    mode: bool | None,
) -> None:
    twin: Any = twin_of(layer)
    become(layer, mixed(type(layer), TWINS[twin], twin))
    kernel, bias = layer._params()
    try:
        layer._refuse_hooks(vars(layer))
        geometry = layer._measure(layer)
        if taken := [name for name in ATTRIBUTES if hasattr(layer, name)]:
            raise ValueError(f"{taken[0]} is an attribute that analog layers need; rename it")
        if not isinstance(kernel, nnx.Param):
            raise TypeError(f"its kernel is a {type(kernel).__name__}; make it a nnx.Param")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{named(path)}: {error}, or exclude the layer with a rule") from None
    weights = kernel.get_value(), None if bias is None else bias.get_value()
    crossbar = kernel_placement.placed(path, geometry, tile, weights, key, old)
    if hasattr(layer, "deterministic"):
        layer._had_mode = True
    layer._adopt(tile, getattr(layer, "deterministic", mode))
    layer.noise_rngs = nnx.data(None)
    for name, value in crossbar.variables.items():
        layer._set(name, value)


def _digital(model: M) -> M:
    """Return a digital model that shares the arrays."""
    unwatch(model := nnx.clone(model))
    layers = found_layers(model)
    crossbars = {path: layer._crossbar() for path, layer in layers.items()}
    _refuse_untied(
        model, [p for p, c in crossbars.items() if kernel_placement.has_learned_scales(c)]
    )
    for path, layer in layers.items():
        for param, value in zip(
            layer._params(), kernel_placement.digital(crossbars[path]), strict=True
        ):
            if value is not None:
                param.set_value(value)
        layer._unmark()
        added = "_had_mode" if "_had_mode" in vars(layer) else "deterministic"
        for name in vars(layer).keys() & {*ATTRIBUTES, added}:
            delattr(layer, name)
        twin: Any = twin_of(layer)
        become(layer, unmixed(type(layer), TWINS[twin], twin, _product(twin)))
    for module in module_graph.modules(model).values():
        if isinstance(module, AnalogRNN):
            become(module, unmixed(type(module), AnalogRNN, nnx.RNN))
    return model


def _refuse_untied(model: Any, scaled: list[str]) -> None:
    """Refuse output scales that would move into a kernel whose other users lack them."""
    found = module_graph.modules(model)
    for places in nnx.find_duplicates(model, only=nnx.Param) if scaled else ():
        owners = [joined(place[:-1]) for place in places]
        scales = {id(vars(found[owner]).get("out_scale")) for owner in owners if owner in found}
        if len(scales) > 1 and (touched := set(owners) & set(scaled)):
            raise ValueError(
                f"out_scale of {named(min(touched))} would move into a weight that another layer"
                " shares; give it a weight of its own, or train without out_scale"
            )

"""Making an NNX model's layers analog, and digital again."""

from collections.abc import Iterable, Iterator
from typing import TypeVar, cast

from flax import nnx
from jax import Array

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.nnx import direct_reads, module_graph
from jaxanalog._src.frontends.nnx.class_swaps import (
    analog_class,
    become,
    digital_class,
)
from jaxanalog._src.frontends.nnx.nnx_layers import TWINS, AnalogRNN, kernel_of, twin_of
from jaxanalog._src.frontends.nnx.nnx_linear import (
    ATTRIBUTES,
    AnalogLayer,
    is_on_tiles,
    needs_rngs,
    noise_source,
)
from jaxanalog._src.frontends.nnx.product_check import unwatch, watch
from jaxanalog._src.frontends.nnx.variables import unmark
from jaxanalog._src.model.conversion import kernel_placement
from jaxanalog._src.model.conversion.digital_products import REWRITTEN, UNKNOWN
from jaxanalog._src.model.conversion.tile_rules import Candidate, Rules, choose, joined
from jaxanalog._src.model.programming import named
from jaxanalog._src.read.crossbar import LEARNED, Crossbar, Placement
from jaxanalog._src.read.tile_config import TileConfig

M = TypeVar("M")

_LOOKUP = (
    "a lookup is no product, and no tied head was seen. If there is one, pass convert example"
    " inputs, or a rule with a tile for this layer"
)
_WEIGHT_NORMS = (nnx.WeightNorm, nnx.SpectralNorm)
_MODE_FLAGS = ("deterministic", "use_running_average")
_KERNEL_SCALES = ("weight_scale", *LEARNED)
"""The variables that belong to a kernel, so that layers which share it share them too."""


def convert(
    model: M,
    tile: TileConfig | None,
    *example_args: PyTree,
    rngs: nnx.Rngs | None = None,
    rules: Rules = (),
) -> M:
    """Return a copy of the model whose dense layers, einsums and convolutions run on tiles.

    Attention and recurrent cells consist of such layers. A layer that is already analog gets the
    new tile, keeps its weights and input ranges, and loses any programming.

    The copy has the mode of the model's dropouts, batch norms and analog layers. Flax's other
    layers keep no mode. The copy of a model of those alone trains while it is differentiated, and
    otherwise evaluates, until you call `train()` or `eval()`.

    A kernel that the model's code multiplies by itself, and a tied head, are on tiles too. Any
    other weight product raises when the copy is first called, unless a rule keeps it digital.

    Args:
        model: A module, or a container of them.
        tile: The tile of the layers that no rule matches. With None they are digital.
        example_args: Arguments of the model, which show whether an embedding is a tied head. They
            are needed only if the model takes something other than tokens alone.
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
    module_graph.modules_of(model)  # This refuses what is not an NNX model.
    module_graph.refuse_abstract(model, "convert the real one, or convert inside nnx.eval_shape")
    unwatch(model := nnx.clone(model))
    heads = direct_reads.tied_heads(model, example_args)
    tiles, obstacles = choose(list(_candidates(model, heads)), tile, rules)
    old, is_evaluating = module_graph.crossbars_of(model), _is_evaluating(model)
    model = _digital(model)
    modules = module_graph.modules_of(model)
    key = noise_source(rngs)() if any(map(needs_rngs, tiles.values())) else None
    first_users: dict[tuple[int, Placement], AnalogLayer] = {}
    for path, layer_tile in tiles.items():
        layer = _put_on_tiles(path, modules[path], layer_tile, key, old.get(path), is_evaluating)
        first = first_users.setdefault((id(layer._params()[0]), layer._placement()), layer)
        for name in vars(first).keys() & _KERNEL_SCALES:
            setattr(layer, name, getattr(first, name))
    for module in modules.values():
        if isinstance(module, nnx.RNN) and module_graph.analog_layers(module):
            become(module, analog_class(type(module), AnalogRNN, nnx.RNN))
    watch(model, obstacles)
    return module_graph.copied(module_graph.with_streams(model, key))


def to_digital(model: M) -> M:
    """Return a copy of the model with Flax's own layers in place of the analog ones.

    Learned output scales move into the weights. A programmed model gives its target weights.

    >>> import jaxanalog as ja
    >>> type(to_digital(ja.nnx.AnalogLinear(4, 2, rngs=nnx.Rngs(0)))) is nnx.Linear
    True
    """
    return module_graph.copied(_digital(model))


def _candidates(model: PyTree, heads: set[int]) -> Iterator[Candidate]:
    """Yield the layers that can be analog, and then the other weight matrices.

    `heads` has the `id` of each embedding that is a tied head.
    """
    modules = module_graph.modules_of(model)
    aliases = [list(map(joined, paths)) for paths in nnx.find_duplicates(model)]

    def candidate(path: str, obstacle: str | None, is_on_request: bool = False) -> Candidate:
        paths = [path]
        for first, *others in aliases:
            if f"{path}/".startswith(f"{first}/"):
                paths += [other + path.removeprefix(first) for other in others]
        outers = dict.fromkeys(
            outer for one in paths for outer in module_graph.enclosing(one, modules)
        )
        kinds = tuple(type(modules[outer]) for outer in outers)
        return Candidate(tuple(paths), kinds, obstacle, is_on_request)

    for path, module in modules.items():
        if (twin := twin_of(module)) is None:
            continue
        if any(
            isinstance(modules[p], _WEIGHT_NORMS) for p in module_graph.enclosing(path, modules)
        ):
            yield candidate(path, REWRITTEN)
        elif twin is nnx.Embed and not (
            is_on_tiles(module) or id(kernel_of(module, twin)) in heads
        ):
            yield candidate(path, _LOOKUP, is_on_request=True)
        else:
            yield candidate(path, None)
    for path in module_graph.loose_matrices(model):
        yield candidate(path, UNKNOWN)


def _product_method(twin: type) -> str:
    """Return the name of the method that makes a Flax layer's product."""
    return "attend" if twin is nnx.Embed else "__call__"


def _is_evaluating(model: PyTree) -> bool | None:
    """Return the analog layers' mode, or else the other modules', or None if none has one."""

    def flags(modules: Iterable[nnx.Module]) -> list[bool]:
        values = (vars(module).get(name) for module in modules for name in _MODE_FLAGS)
        return [value for value in values if isinstance(value, bool)]

    known = flags(module_graph.analog_layers(model).values()) or flags(
        module_graph.modules_of(model).values()
    )
    return all(known) if known else None


def _put_on_tiles(
    path: str,
    module: nnx.Module,
    tile: TileConfig,
    key: Array | None,
    old: Crossbar | None,
    is_evaluating: bool | None,
) -> AnalogLayer:
    """Make a digital layer analog in place, with the input ranges of its `old` crossbar."""
    twin = twin_of(module)
    assert twin is not None
    become(module, analog_class(type(module), TWINS[twin], twin))
    layer = cast(AnalogLayer, module)
    kernel, bias = layer._params()
    try:
        layer._refuse_hooks(vars(layer))
        geometry = layer._measure()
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
    layer._place(tile, getattr(layer, "deterministic", is_evaluating))
    layer.noise_rngs = nnx.data(None)
    for name, value in crossbar.variables.items():
        layer._set_variable(name, value)
    return layer


def _digital(model: M) -> M:
    """Return a digital clone of the model, which shares the model's arrays."""
    unwatch(model := nnx.clone(model))
    crossbars = module_graph.crossbars_of(model)
    scaled = [p for p, c in crossbars.items() if kernel_placement.has_learned_scales(c)]
    _refuse_untied(model, scaled)
    for path, layer in module_graph.analog_layers(model).items():
        _take_off_tiles(layer, crossbars[path])
    for module in module_graph.modules_of(model).values():
        if isinstance(module, AnalogRNN):
            become(module, digital_class(type(module), AnalogRNN, nnx.RNN))
    return model


def _take_off_tiles(layer: AnalogLayer, crossbar: Crossbar) -> None:
    """Make an analog layer digital in place."""
    for param, value in zip(layer._params(), kernel_placement.digital(crossbar), strict=True):
        if param is not None and value is not None:
            param.set_value(value)
        unmark(param)
    added = "_had_mode" if "_had_mode" in vars(layer) else "deterministic"
    for name in vars(layer).keys() & {*ATTRIBUTES, added}:
        delattr(layer, name)
    twin = twin_of(layer)
    assert twin is not None
    become(layer, digital_class(type(layer), TWINS[twin], twin, _product_method(twin)))


def _refuse_untied(model: PyTree, scaled: list[str]) -> None:
    """Refuse output scales that would move into a kernel whose other layers lack those scales."""
    modules = module_graph.modules_of(model)
    for places in nnx.find_duplicates(model, only=nnx.Param) if scaled else ():
        owners = [joined(place[:-1]) for place in places]
        scales = {module_graph.learned_ids(modules[owner]) for owner in owners if owner in modules}
        if len(scales) > 1 and (touched := set(owners) & set(scaled)):
            raise ValueError(
                f"out_scale of {named(min(touched))}, or its clip or adapter, would move into a"
                " weight that another layer shares; give it a weight of its own, or train without"
            )

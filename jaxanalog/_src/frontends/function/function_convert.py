"""`ja.convert`: putting the weight products of any JAX function on tiles."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import GetAttrKey

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree, is_float
from jaxanalog._src.frontends.front_end import is_nnx, register
from jaxanalog._src.frontends.function.analog_function import AnalogFunction
from jaxanalog._src.frontends.function.function_front_end import FunctionFrontEnd
from jaxanalog._src.frontends.function.tiled_params import (
    Static,
    TiledWeight,
    by_path,
    digital_array,
    is_unit,
    map_weights,
    path_of,
    weights_in,
)
from jaxanalog._src.frontends.function.traced_function import (
    Signature,
    TracedFunction,
    is_array,
    is_from_torch,
)
from jaxanalog._src.model.conversion import kernel_placement
from jaxanalog._src.model.conversion.tile_rules import Candidate, Rules, choose
from jaxanalog._src.model.following.product_sites import geometry_for
from jaxanalog._src.model.following.rewriting import sites_in
from jaxanalog._src.model.programming import named
from jaxanalog._src.read.crossbar import Crossbar
from jaxanalog._src.read.gain_cells import GainCells
from jaxanalog._src.read.tile_config import TileConfig
from jaxanalog._src.tile.tile_state import crossbar_of
from jaxanalog._src.traces.paths import content, is_analog

P = TypeVar("P")

register(TiledWeight, FunctionFrontEnd())
register(AnalogFunction, FunctionFrontEnd())


def convert(
    function: Callable[..., PyTree],
    tile: TileConfig | None,
    params: P,
    /,
    *example_args: PyTree,
    rules: Rules = (),
    attention: GainCells | None = None,
    key: Array | None = None,
    **example_kwargs: PyTree,
) -> tuple[AnalogFunction, P]:
    """Return `(apply, params)`, with the weight products of `function(params, *args)` on tiles.

    Call the result as `apply(params, key, *args, training=False)`, with any shapes that the
    function takes. The new parameters are the model for `ja.grad`, `ja.optim`, `ja.inference`,
    sweeps and checkpoints. `ja.to_digital` gives back those of the function.

    A weight product is a `dot_general` or a convolution in which one operand is a parameter, or a
    transpose, reshape, cast or slice of one. One that cannot be put on tiles raises an error, until
    a rule keeps its parameter digital.

    Args:
        function: Any function that works under `jax.jit`.
        tile: The tile of the weights that no rule matches. With None they are digital.
        params: Any pytree. Leaves that are not arrays, as in an Equinox module, stay as they are.
        example_args: Arguments of the function, which is traced with them. Only the shapes of
            arrays count, so they may be `jax.ShapeDtypeStruct`s.
        rules: Pairs of a selector and a tile, or None for digital. The first match wins. A selector
            is a type, or a path such as "blocks/*/mlp" or "encoder.layer.0", and matches all
            within it.
        attention: The arrays for the keys and values of each `ja.dot_product_attention`. With None
            attention stays digital.
        key: The source of the peripheries' fixed variations, if they have any. A function with
            such a keyword is traced with it too.
        example_kwargs: Keywords of the function.

    >>> import jaxanalog as ja
    >>> def network(params, x):
    ...     return jnp.tanh(x @ params["encoder"]) @ params["decoder"].T
    >>> params, x = {"encoder": jnp.ones((4, 2)), "decoder": jnp.ones((3, 2))}, jnp.ones((1, 4))
    >>> apply, params = ja.convert(network, ja.presets.training_tile, params, x)
    >>> params
    {'decoder': TiledWeight((3, 2)), 'encoder': TiledWeight((4, 2))}
    >>> apply(params, jax.random.key(0), jnp.ones((32, 4))).shape
    (32, 3)
    """
    checks.instance("function", function, kind=Callable, example="a function of (params, *args)")
    checks.optional(checks.instance)(
        "attention", attention, kind=GainCells, example="ja.GainCells()"
    )
    _refuse_misuse(function, params)
    old = {path: crossbar_of(weight) for path, weight in weights_in(params).items()}
    digital = jax.tree.map_with_path(
        _as_leaf, map_weights(digital_array, params), is_leaf=is_analog
    )
    traced = TracedFunction(function, example_kwargs)
    if traced.takes("training", len(example_args)):
        example_kwargs.setdefault("training", False)
    if key is not None and traced.takes("key", len(example_args)):
        example_kwargs["key"] = key
    program, _ = traced.trace(*Signature.of((digital, example_args, example_kwargs)))

    units, candidates = by_path(digital), list(_candidates(digital))
    is_attention_alone = attention is not None and tile is None and not rules
    tiles = {} if is_attention_alone else choose(candidates, tile, rules)[0]
    paths = [p for p, unit in units.items() for leaf in jax.tree.leaves(unit) if is_array(leaf)]
    sites = sites_in(program, [path if path in tiles else None for path in paths])
    placed = {}
    for path, products in sites.items():
        if geometry := geometry_for(products):
            _refuse_bias(path, tiles[path])
            kernel = jnp.asarray(content(units[path]))
            stack = kernel.shape[: products[0].view.picked]
            weights = kernel.reshape(stack + geometry.shape), None
            was: Crossbar | None = old.get(path)
            placed[path] = kernel_placement.placed(path, geometry, tiles[path], weights, key, was)

    def converted(keys: tuple[object, ...], leaf: PyTree) -> PyTree:
        if (path := path_of(keys)) in placed:
            return TiledWeight.of(placed[path], leaf)
        return jax.tree.map(lambda a: jnp.asarray(a) if is_array(a) else Static(a), leaf)

    result: P = jax.tree.map_with_path(converted, digital, is_leaf=is_unit)
    excluded = {candidate.paths[0] for candidate in candidates} - tiles.keys()
    apply = AnalogFunction(traced, excluded, len(example_args), attention)
    apply.check(result, example_args, example_kwargs)
    if not (placed or attention):
        raise ValueError(
            "function has nothing to convert: no product with a parameter that has a tile; pass its"
            " weights in params, and do not close over them"
        )
    return apply, result


def _refuse_misuse(function: object, params: PyTree) -> None:
    if isinstance(function, AnalogFunction):
        raise TypeError("function is converted already; pass the original, with these params")
    if is_from_torch(function):
        raise TypeError(
            "function is a PyTorch module; get a function and params from ja.torch.to_jax"
        )
    if is_nnx(params) or is_nnx(function):
        raise TypeError(
            "an NNX module is given; use ja.nnx.convert, or pass the state of nnx.split"
        )
    holds_weights = any(
        is_array(a) and is_float(a) and a.ndim > 1 for a in jax.tree.leaves(function)
    )
    if holds_weights and not isinstance(function, jax.tree_util.Partial):
        raise TypeError(
            "function holds the weights itself; pass it as params, after a function such as"
            " lambda model, x: model(x)"
        )


def _as_leaf(keys: tuple[object, ...], leaf: PyTree) -> PyTree:
    """Return a leaf of the user's parameters. A float is an array, unless it is an attribute."""
    if is_analog(leaf):
        raise TypeError(f"{path_of(keys)} is on tiles already; pass the digital model's parameters")
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"{path_of(keys) or 'params'} is only a shape; pass its values")
    is_setting = bool(keys) and isinstance(keys[-1], GetAttrKey)
    return jnp.asarray(leaf) if isinstance(leaf, float) and not is_setting else leaf


def _candidates(
    node: PyTree, keys: tuple[object, ...] = (), kinds: tuple[type, ...] = ()
) -> Iterator[Candidate]:
    """Yield each float array, with the types of the nodes around it. Dots part a name too."""
    if is_unit(node) or jax.tree_util.all_leaves([node]):
        path, node = path_of(keys), content(node)
        outers = (path[: dot.start()] for dot in re.finditer(r"\.", path))
        if is_array(node) and is_float(node) and node.ndim and 0 not in node.shape:
            yield Candidate((path, *outers), kinds or (type(node),))
        return
    for more, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
        if more:
            yield from _candidates(child, keys + more, (type(node), *kinds))


def _refuse_bias(path: str, tile: TileConfig) -> None:
    if tile.analog_bias:
        raise ValueError(
            f"analog_bias is True for {named(path)}, but a function's biases are sums like any"
            " other; set it to False"
        )

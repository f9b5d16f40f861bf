"""Making a model's layers analog, and digital again."""

from typing import Any

import jax
from flax import linen as nn
from jax import Array

from jaxanalog._src.frontends.linen import linen_crossbars
from jaxanalog._src.frontends.linen.analog_subclass import Plan, following
from jaxanalog._src.frontends.linen.layer_survey import Survey, applying, check_model
from jaxanalog._src.model.conversion import digital_products, kernel_placement
from jaxanalog._src.model.conversion.tile_rules import Rules, choose, join, joined
from jaxanalog._src.model.programming import named
from jaxanalog._src.read.crossbar.layer_state import TILE_ARRAYS
from jaxanalog._src.read.crossbar.tile_config import TileConfig
from jaxanalog._src.traces.analog_weight import AnalogWeight
from jaxanalog._src.traces.paths import content, with_content


def convert(
    model: nn.Module,
    tile: TileConfig | None,
    variables: Any,
    *example_args: Any,
    rules: Rules = (),
    key: Array | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Return a model whose dense layers, einsums and convolutions run on tiles, and its variables.

    The model is of a subclass of the original's class. An analog layer gets the new tile, keeps its
    weights and input ranges, and loses any programming. A weight product that would be on no tile,
    as in a tied head, raises unless a rule keeps that weight digital.

    Args:
        model: The module.
        tile: That of the layers that no rule matches. With None they are digital.
        variables: Its variables.
        example_args: Arguments of `model.apply`, which is traced to find the layers. Only the
            shapes of arrays count, so they may be `jax.ShapeDtypeStruct`s.
        rules: As in `ja.nnx.convert`.
        key: The source of the peripheries' fixed variations, if they have any.
        options: Further keywords of `model.apply`, such as `method=` or the model's own.

    >>> import jax.numpy as jnp, jaxanalog as ja
    >>> model, x = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]), jnp.ones((1, 4))
    >>> variables = model.init(jax.random.key(0), x)
    >>> model, variables = convert(model, ja.presets.training_tile, variables, x)
    >>> model.apply(variables, x, rngs={"noise": jax.random.key(1)}).shape
    (1, 2)
    """
    check_model(model)
    old, plain = linen_crossbars.crossbars(variables, needs_any=False), digital_variables(variables)
    survey = Survey(model, plain, example_args, options)
    chosen, stuck = choose(survey.candidates(), tile, rules)
    result, changed = linen_crossbars.unfrozen(plain), {}
    for path, own_tile in chosen.items():
        if isinstance(geometry := survey.layers[path], Exception):
            message = f"{named(path)}: {geometry}, or exclude the layer with a rule"
            raise type(geometry)(message)
        params = linen_crossbars.at(result["params"], tuple(filter(None, path.split("/"))))
        weights = jax.tree.map(
            jax.numpy.asarray, (content(params["kernel"]), content(params.get("bias")))
        )
        changed[path] = new = kernel_placement.placed(
            path, geometry, own_tile, weights, key, old.get(path)
        )
        for name in ("kernel", "bias")[: 1 + new.placement.has_bias]:
            params[name] = AnalogWeight(params[name], _placement=new.placement)
    lifted = tuple(pair for pair in survey.lifted.items() if pair[0] in chosen)
    earlier = vars(type(model)).get("_plan")
    is_analog = earlier.has_analog_classes if earlier else bool(old) or survey.has_analog_classes
    plan = Plan(tuple(chosen.items()), lifted, is_analog)
    result = linen_crossbars.with_crossbars(linen_crossbars.same_kind(variables, result), changed)
    model, reasons = (
        following(model, plan),
        dict.fromkeys(chosen, digital_products.READ_DIRECTLY) | stuck,
    )
    _refuse_digital_products(model, result, example_args, options, reasons)
    return model, jax.tree.map(_copy, result)


def _refuse_digital_products(
    model: nn.Module, variables: Any, args: tuple, options: dict[str, Any], why: dict[str, str]
) -> None:
    """Refuse a product outside the tiles with a weight at, or directly under, one of some paths."""
    reasons = {
        weight: (selector, reason)
        for selector, reason in why.items()
        for weight in (selector, join(selector, "kernel"), join(selector, "embedding"))
    }
    places = (keys for keys, _ in jax.tree.leaves_with_path(linen_crossbars.unfrozen(variables)))
    names = ([key.key for key in keys if hasattr(key, "key")] for keys in places)
    paths = [joined(path) if part == "params" else None for part, *path in names]
    paths = [path if path in reasons else None for path in paths]
    found = digital_products.digital_products(applying(model), variables, paths, args, options)
    digital_products.refuse_digital(found, reasons)


def to_digital(model: nn.Module, variables: Any) -> tuple[Any, Any]:
    """Return a model that runs Flax's own layers, and its variables.

    Learned output scales move into the weights. Programmed variables give their targets.
    """
    check_model(model)
    plan = vars(type(model)).get("_plan", Plan())._replace(tiles=(), lifted=())
    return following(model, plan), jax.tree.map(_copy, digital_variables(variables))


def _copy(leaf: Any) -> Any:
    """Either set of variables can then be donated."""
    return jax.numpy.copy(leaf) if isinstance(leaf, Array) else leaf


def digital_variables(variables: Any) -> Any:
    """Return the variables without the marks, and without what the tiles keep."""
    found, result = (
        linen_crossbars.crossbars(variables, needs_any=False),
        linen_crossbars.unfrozen(variables),
    )
    for path, params in list(linen_crossbars.marked_layers(result["params"])):
        weights = kernel_placement.digital(found["/".join(path)])
        for name, value in zip(("kernel", "bias"), weights, strict=True):
            if value is not None:
                params[name] = with_content(params[name].value, value)
        for name in TILE_ARRAYS:
            params.pop(name, None)
            linen_crossbars.at(result, (linen_crossbars.COLLECTION, *path)).pop(name, None)
    return linen_crossbars.same_kind(variables, result)

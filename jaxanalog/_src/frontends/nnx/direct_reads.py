"""The products that an NNX model's own code makes with a layer's kernel, or with an embedding."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.front_end import Arguments, Keywords
from jaxanalog._src.frontends.nnx import module_graph
from jaxanalog._src.frontends.nnx.nnx_linear import AnalogLayer
from jaxanalog._src.model.conversion import digital_products
from jaxanalog._src.model.conversion.tile_rules import joined
from jaxanalog._src.model.following.rewriting import on_tiles, rewritten_call
from jaxanalog._src.read.product import Caller

Method = Callable[..., object]


def products(
    method: Method,
    module: nnx.Module,
    followed: Collection[str],
    args: Arguments,
    kwargs: Keywords,
    direct: Collection[str] = (),
) -> set[str]:
    """Return those of the `followed` parameters that a call multiplies with data digitally.

    The products of the kernels in `direct` are made on tiles, as far as that can be done.
    """
    definition, state = nnx.split(module)

    def run(state: PyTree, args: Arguments, kwargs: Keywords) -> None:
        call(method, nnx.merge(definition, state, copy=True), direct, args, kwargs)

    paths = [
        joined(path) if joined(path) in followed else None
        for path, variable in nnx.to_flat_state(state)
        for _ in jax.tree.leaves(variable)
    ]
    return digital_products.digital_products(run, state, paths, args, kwargs)


def call(
    method: Method, module: nnx.Module, direct: Collection[str], args: Arguments, kwargs: Keywords
) -> object:
    """Call a module's method, with its own products of the kernels at these paths on tiles."""
    if not direct:
        return method(module, *args, **kwargs)
    paths, variables = sorted(direct), module_graph.parameters(module)
    owners = {
        id(one._params()[0]): one for one in reversed(module_graph.analog_layers(module).values())
    }
    layers = {path: owners[id(variables[path])] for path in paths}
    callers = {path: _caller(path, layer) for path, layer in layers.items()}
    kernels = [variables[path][...] for path in paths]
    weights = [
        replace(on_tiles(path, layers[path]._crossbar(), kernel.shape), value=kernel)
        for path, kernel in zip(paths, kernels, strict=True)
    ]
    leaves, structure = jax.tree.flatten((module, args, kwargs), is_leaf=_is_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if _is_object(leaf)}
    definition, state = nnx.split(objects)

    def pure(kernels: list[Array]) -> tuple[object, PyTree]:
        """Return the method's result, and the variables that it has changed."""
        copies = nnx.merge(definition, state, copy=True)
        module, args, kwargs = jax.tree.unflatten(
            structure, [copies.get(i, a) for i, a in enumerate(leaves)]
        )
        variables = module_graph.parameters(module)
        for path, kernel in zip(paths, kernels, strict=True):
            variables[path].set_raw_value(kernel)
        before = jax.tree.leaves(nnx.state(copies))
        known = set(map(id, before))
        result = method(module, *args, **kwargs)
        after = nnx.to_flat_state(nnx.state(copies))
        changed = [(p, v) for p, v in after if not known.issuperset(map(id, jax.tree.leaves(v)))]
        return result, nnx.from_flat_state(changed)

    result, changed = rewritten_call(pure, weights, callers.__getitem__)
    nnx.update(objects, changed)
    return result


def _is_object(node: object) -> bool:
    return isinstance(node, nnx.Pytree)


def _caller(path: str, layer: AnalogLayer) -> Caller:
    """Return a layer's mode, with one key from its stream for all the reads of this call."""
    key = None if layer.noise_rngs is None else layer.noise_rngs()
    return layer._caller(None)._replace(name=path, key=lambda stream: checks.key("key", key))


def tied_heads(model: PyTree, example_args: Arguments) -> set[int]:
    """Return the `id`s of the embeddings that a model's `__call__` multiplies with data.

    Without an example, the model is tried on a few tokens, and on one embedded token.
    """
    heads = set()
    for module in module_graph.outermost_modules(model):
        embeds = [m for m in module_graph.modules_of(module).values() if isinstance(m, nnx.Embed)]
        tables = {id(embed.embedding) for embed in embeds}
        variables = {p: v for p, v in module_graph.parameters(module).items() if id(v) in tables}
        for args in [example_args] if example_args else _guesses(embeds):
            with contextlib.suppress(*() if example_args else (Exception,)):
                found = products(type(module).__call__, module, variables, args, {})
                heads |= {id(variables[path]) for path in found}
                break
    return heads


def _guesses(embeds: list[nnx.Embed]) -> Iterator[Arguments]:
    if embeds:
        tokens = jax.ShapeDtypeStruct((1, 2), jnp.int32)
        yield from ((tokens,), (tokens, tokens), (jax.ShapeDtypeStruct((2,), jnp.int32),))
    for embed in embeds:
        yield (jax.ShapeDtypeStruct((1, embed.features), jnp.float32),)

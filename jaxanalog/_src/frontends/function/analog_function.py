"""The `apply` that `ja.convert` returns."""

from collections.abc import Collection

import jax
from jax import Array

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree, is_float
from jaxanalog._src.base.jax import jaxprs
from jaxanalog._src.base.jax.interpreter import Value, as_arrays
from jaxanalog._src.frontends.front_end import Arguments, Keywords
from jaxanalog._src.frontends.function.tiled_params import (
    TiledWeight,
    by_path,
    is_tiled,
    map_weights,
    weights_in,
)
from jaxanalog._src.frontends.function.traced_function import Signature, TracedFunction, is_array
from jaxanalog._src.model.conversion import digital_products
from jaxanalog._src.model.following.rewriting import Rewriter, on_tiles
from jaxanalog._src.model.programming import named
from jaxanalog._src.read import tracing_modes
from jaxanalog._src.read.attention import ATTENTION
from jaxanalog._src.read.gain_cells import GainCells
from jaxanalog._src.read.product import Caller
from jaxanalog._src.tile.tile_state import crossbar_of

_MOST_NAMED = 5


class AnalogFunction:
    """A function whose weight products run on tiles. `ja.convert` makes one.

    Args:
        traced: The digital function.
        excluded: The paths of the parameters whose products a rule keeps digital.
        arguments: The number of positional arguments after the parameters, in the example.
        attention: The arrays that attention runs on, or None if it stays digital.
    """

    def __init__(
        self,
        traced: TracedFunction,
        excluded: Collection[str],
        arguments: int,
        attention: GainCells | None,
    ) -> None:
        self._traced, self._excluded = traced, frozenset(excluded)
        self.arguments, self._attention = arguments, attention
        self._passed: set[int] = set()

    def __repr__(self) -> str:
        return f"AnalogFunction({self._traced.function!r})"

    def __call__(
        self,
        params: PyTree,
        key: Array | None,
        /,
        *args: PyTree,
        training: bool = False,
        **kwargs: PyTree,
    ) -> PyTree:
        """Return `function(params, *args, **kwargs)`, with its weight products on tiles.

        Args:
            params: The parameters that `ja.convert` returned, or what has been made of them.
            key: The source of the noise. It may be None if nothing is noisy.
            args: The function's arguments, in any shapes that it takes.
            training: Whether weight noise is on. A function with such a keyword gets it too.
            kwargs: The function's keywords.
        """
        if self._traced.takes("training", len(args)):
            kwargs["training"] = training
        return self.at_turn(0, params, key, args, kwargs, checks.flag("training", training))

    def at_turn(
        self,
        turn: Array | int,
        params: PyTree,
        key: Array | None,
        args: Arguments,
        kwargs: Keywords,
        training: bool = False,
    ) -> PyTree:
        """Make one of several calls that share a key, with read noise that depends on `turn`."""
        key = None if key is None else checks.key("key", key)
        if not tracing_modes.outlining.value:
            if not (self._attention or weights_in(params)):
                raise TypeError(
                    f"params is {checks.describe(params)}, with no weight on tiles; use those that"
                    " ja.convert returned"
                )
            self.check(params, args, kwargs)

        def caller(path: str) -> Caller:
            remedy = "pass training=False"
            return Caller(named(path), lambda stream: checks.key("key", key), training, remedy)

        def abstract(path: str, weight: TiledWeight) -> jax.ShapeDtypeStruct:
            kernel = jax.typeof(weight.weights)
            is_split = kernel.shape == weight.shape and not kernel.sharding.mesh.empty
            sharding = kernel.sharding if is_split else None
            return jax.ShapeDtypeStruct(weight.shape, kernel.dtype, sharding=sharding)

        signature, arrays = Signature.of((map_weights(abstract, params), args, kwargs))
        program, results = self._traced.trace(signature, arrays)
        if self._attention and not any(map(ATTENTION.made, jaxprs.all_equations(program.eqns))):
            raise ValueError(
                "attention is given, but the function has none that can be found; write it with"
                " ja.dot_product_attention, or in PyTorch with scaled_dot_product_attention"
                " (attn_implementation='sdpa', or need_weights=False)"
            )
        inputs: list[Value] = []
        for path, node in by_path(params).items():
            if is_tiled(node):
                inputs.append(on_tiles(path, crossbar_of(node), node.shape))
            else:
                inputs += filter(is_array, jax.tree.leaves(node))
        rewriter = Rewriter(caller, turn, self._attention, key)
        values = rewriter.run(program, [*inputs, *arrays[len(inputs) :]])
        return jax.tree.unflatten(results, as_arrays(values))

    def check(self, params: PyTree, args: Arguments, kwargs: Keywords) -> None:
        """Refuse a call in which a parameter that no rule excludes meets data outside any tile."""
        signature, arrays = Signature.of((params, args, kwargs))
        if (call := hash((signature, *(a.shape for a in arrays)))) in self._passed:
            return
        paths = [
            path if is_float(leaf) and path not in self._excluded else None
            for path, node in by_path(params).items()
            for leaf in jax.tree.leaves(node)
        ]

        def outline(params: PyTree, args: Arguments, kwargs: Keywords) -> None:
            self.at_turn(0, params, jax.random.key(0), args, kwargs)

        found = digital_products.digital_products(outline, params, paths, args, kwargs)
        if found:
            rules = ", ".join(f"({path!r}, None)" for path in sorted(found)[:_MOST_NAMED])
            names = ", ".join(path or "params" for path in sorted(found)[:_MOST_NAMED])
            more = f" and {len(found) - _MOST_NAMED} more" * (len(found) > _MOST_NAMED)
            raise ValueError(
                f"the product with {names}{more} cannot be put on tiles:"
                f" {digital_products.UNPLACED}. Work that out before ja.convert, or keep it digital"
                f" with rules=[{rules}]"
            )
        self._passed.add(call)

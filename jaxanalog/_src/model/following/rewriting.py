"""The two runs through a program: one finds its weight products, and one makes them on tiles."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxanalog._src.base import prng
from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.base.jax import jaxprs, meshes
from jaxanalog._src.base.jax.interpreter import Value, as_arrays
from jaxanalog._src.base.jax.jaxprs import Nested, Program, type_of
from jaxanalog._src.model.following.follower import Followed, Follower
from jaxanalog._src.model.following.product_sites import Site
from jaxanalog._src.model.following.weight_views import View
from jaxanalog._src.read import attention, programmed_layer, tracing_modes
from jaxanalog._src.read.convolution import Window
from jaxanalog._src.read.crossbar import Crossbar
from jaxanalog._src.read.gain_cells import GainCells
from jaxanalog._src.read.product import READS, WEIGHTS, Caller, draws_weight_noise, product
from jaxanalog._src.read.tile_config import needs_key
from jaxanalog._src.read.transposed import transposed_product


def sites_in(program: Program, paths: Sequence[str | None]) -> dict[str, list[Site]]:
    """Return the products of some of a program's inputs, by path. Nothing is computed.

    `paths` names the first inputs, with None for one that is not to be followed.
    """
    survey, names = _Survey(), {i: path for i, path in enumerate(paths) if path is not None}

    def run(arrays: list[Array]) -> None:
        inputs = [
            Followed(a, None, names[i], View.whole(a.shape, a.shape)) if i in names else a
            for i, a in enumerate(arrays)
        ]
        survey.run(program, inputs)

    jax.eval_shape(run, [_abstract(type_of(var)) for var in program.invars])
    return dict(survey.sites)


def _abstract(kind: jax.core.ShapedArray) -> jax.ShapeDtypeStruct:
    sharding = None if kind.sharding.mesh.empty else kind.sharding
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


class _Survey(Follower[None]):
    """Leaves every product digital, and lists them in `sites`."""

    def __init__(self) -> None:
        super().__init__(None)
        self.sites: dict[str, list[Site]] = collections.defaultdict(list)

    def product(self, weight: Followed, site: Site, x: Array) -> None:
        self.sites[weight.path].append(site)


def on_tiles(path: str, crossbar: Crossbar, shape: tuple[int, ...]) -> Followed:
    """Return the input of a `Rewriter` for a parameter of this shape that lies on these tiles."""
    return Followed(None, crossbar, path, View.whole(shape, crossbar.kernel.shape))


def rewritten_call(
    function: Callable[[list[Array]], PyTree],
    weights: Sequence[Followed],
    callers: Callable[[str], Caller],
) -> PyTree:
    """Return `function(the weights' arrays)`, in which their products are made on their tiles.

    That is for a layer's kernel that a model's own code multiplies by. The products that analog
    layers make themselves stay as they are.
    """
    results = []

    def of_arrays(kernels: list[Array]) -> list[Array]:
        results.append(function(kernels))
        return [leaf for leaf in jax.tree.leaves(results[0]) if isinstance(leaf, Array)]

    with tracing_modes.following(True):
        program = Program.of(jax.make_jaxpr(of_arrays)(as_arrays(weights)))
    supply = iter(as_arrays(Rewriter(callers).run(program, weights)))
    return jax.tree.map(lambda leaf: next(supply) if isinstance(leaf, Array) else leaf, results[0])


class Rewriter(Follower[Array]):
    """Makes the products of followed weights on their tiles. The state counts the products.

    Args:
        callers: The mode and the keys of the weight at each path.
        turn: A number that gives the reads other noise, and leaves that of written cells as it is.
        cells: The arrays on which attention runs, or None if it stays digital.
        key: The source of those arrays' noise.
    """

    def __init__(
        self,
        callers: Callable[[str], Caller],
        turn: Array | int = 0,
        cells: GainCells | None = None,
        key: Array | None = None,
    ) -> None:
        super().__init__(jnp.uint32(0))
        self._callers, self._turn, self._cells, self._key = callers, turn, cells, key
        self._attentions = 0
        if cells is not None:
            self.rules[attention.ATTENTION.name] = self._attention

    def enters(self, nested: Nested, operands: list[Value]) -> bool:
        within = jaxprs.equations_within(nested.eqn)
        has_attention = self._cells is not None and any(map(attention.ATTENTION.made, within))
        if has_attention and isinstance(nested, jaxprs.ShardMap):
            raise ValueError("attention is given, but runs inside shard_map; map outside apply")
        return has_attention or super().enters(nested, operands)

    def _next_number(self) -> Array:
        number, self.state = self.state, self.state + 1
        return number

    def product(self, weight: Followed, site: Site, x: Array) -> Array | None:
        crossbar, caller = weight.crossbar, self._callers(weight.path)
        assert crossbar is not None
        placement = crossbar.placement
        lines = (
            None
            if crossbar.stack
            else site.lines(placement.shape, placement.groups, placement.axes)
        )
        if lines is None or placement.has_bias:
            return None
        programmed_layer.check_current(caller.name, crossbar)
        keys = {} if tracing_modes.outlining.value else _keys(caller, crossbar)
        numbers, precision = (self._next_number(), self._turn), site.eqn.params["precision"]

        def read(x: Array, samples: int, window: Window | None) -> Array:
            how = caller.training, lines.is_transposed, samples, window, precision
            y: Array = _read(*how, keys, numbers, x, crossbar)
            return y

        return site.result(lines, read, x)

    def _attention(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array]:
        assert self._cells is not None
        path, self._attentions = f"attention/{self._attentions}", self._attentions + 1
        call = attention.Call(path, self._cells, self._key, self._next_number())
        return [attention.on_cells(call, eqn, as_arrays(operands))]


def _keys(caller: Caller, crossbar: Crossbar) -> Mapping[str, Array]:
    """Return the keys that a read will ask its caller for, by stream."""
    wanted = {
        READS: needs_key(crossbar.tile_in_call),
        WEIGHTS: draws_weight_noise(caller, crossbar),
    }
    return {stream: caller.key(stream) for stream in wanted if wanted[stream]}


@functools.partial(jax.jit, static_argnums=range(5))
def _read(
    training: bool | None,
    is_transposed: bool,
    samples: int,
    window: Window | None,
    precision: lax.PrecisionLike,
    keys: Mapping[str, Array],
    numbers: tuple[Array, Array],
    x: Array,
    crossbar: Crossbar,
) -> Array:
    """Make one product. All weights of one shape share its trace, and its compiled program."""

    def key(stream: str) -> Array:
        return prng.as_key(prng.fork(prng.seeds(keys[stream]), *numbers))

    caller = Caller("a weight", key, training, "", holds_weight_noise=False)
    if not is_transposed:
        return product(caller, x, crossbar, samples=samples, precision=precision, unfold=window)
    rows = meshes.merged(window(x) if window else x, 1, 2)
    return meshes.merged(transposed_product(caller, rows, crossbar, samples), 1, 2)

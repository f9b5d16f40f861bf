"""One call of an analog layer: the differentiable product that every front end goes through.

A front end describes the call in a `Caller` and decides nothing itself. `product` chooses the
seeds, weight noise and input ranges, and runs the two passes under one `jax.custom_vjp`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from jaxanalog._src.base import fingerprints, prng
from jaxanalog._src.base.arrays import PyTree, after
from jaxanalog._src.base.jax import meshes, name_scopes, replicas
from jaxanalog._src.base.jax.jaxprs import Marker
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.read import (
    digital_helpers,
    input_ranges,
    passes,
    programmed_layer,
    tracing_modes,
    wires,
)
from jaxanalog._src.read.crossbar import Crossbar
from jaxanalog._src.read.io_config import is_random
from jaxanalog._src.read.passes import Call, Seeds
from jaxanalog._src.read.tile_config import is_perturbed, needs_key
from jaxanalog._src.traces import row_batches
from jaxanalog._src.traces.recomputation import saved_input
from jaxanalog._src.traces.row_batches import Inputs, Unfold, outer

READS, WEIGHTS = "noise", "weight_noise"
"""The names of the two streams of keys: for the reads, and for the weight noise."""
_fingerprint = name_scopes.simulation(fingerprints.of)
OUTLINE = "analog_outline"
"""The name of what stands for a product while `tracing_modes.outlining` is on."""
_ON_TILES = Marker("on_tiles")
"""Marks a kernel that is read by its own layer, so that it is not followed any further."""


class Caller(NamedTuple):
    """What a front end knows about one call of a layer.

    Attributes:
        name: What messages call the layer.
        key: Returns the key of the stream `READS` or `WEIGHTS`, or raises. Both may be the same.
        training: The mode. With None the layer trains while its kernel is being differentiated.
        to_evaluate: How the user leaves training mode, for messages.
        store: Keeps input ranges and their counts, by name. They warm up only if it is given.
        holds_weight_noise: Whether calls with one key share their weight noise, as the steps of a
            sequence do. Otherwise other inputs get another draw.
        has_lone_backward: Whether the backward pass can also be called without the forward one, and
            must then give the same. Its noise then follows the errors, and not the inputs too.
    """

    name: str
    key: Callable[[str], Array]
    training: bool | None
    to_evaluate: str
    store: Callable[[dict[str, Array]], None] | None = None
    holds_weight_noise: bool = True
    has_lone_backward: bool = False


class Weights(NamedTuple):
    """A layer's parameters, and how they are read.

    Attributes:
        crossbar: What lies on the tiles.
        bias: The bias, whether it is analog or not. Flattened, it runs through the columns.
        dtype: The Flax layer's type of computation.
        promote_dtype: The Flax layer's function that casts its operands to that type.
        precision: The precision of the matrix products.
        caller: The call's mode and keys.
        mask: A factor on a convolution's kernel.
        out_dtype: The type of the outputs, if the layer names one.
    """

    crossbar: Crossbar
    bias: Array | None
    dtype: DTypeLike | None
    promote_dtype: Callable[..., Sequence[Array]]
    precision: lax.PrecisionLike
    caller: Caller
    mask: Array | None = None
    out_dtype: DTypeLike | None = None

    def apply(self, x: Array, samples: int, unfold: Unfold | None = None) -> Array:
        """Return `[rows, n_out]` for `[rows, groups, n_in]`, which come from so many samples.

        With `unfold`, `x` is the images whose patches are the rows.
        """
        # The types are those of the Flax twin, but the tiles hold the parameters unrounded.
        crossbar = self.crossbar
        x, kernel, bias = self.promote_dtype((x, crossbar.kernel, self.bias), dtype=self.dtype)
        y = product(
            self.caller,
            x,
            crossbar,
            samples=samples,
            mask=self.mask,
            precision=self.precision,
            unfold=unfold,
        )
        y = y.astype(self.out_dtype or jnp.result_type(x, kernel))
        return y if bias is None or crossbar.placement.has_bias else y + bias.reshape(1, -1)


def check_features(shape: tuple[int, ...], features: int | None, spatial_axes: int = 0) -> None:
    """Refuse inputs with too few axes, or with other than `features` in the last one."""
    if len(shape) <= spatial_axes or not shape[-1] or features not in (None, shape[-1]):
        axes = ["...", *["size"] * spatial_axes, str(features or "features")]
        raise ValueError(f"inputs has shape {shape}; this layer takes [{', '.join(axes)}]")


def dense(inputs: ArrayLike, weights: Weights) -> Array:
    """Apply a dense layer to the last axis."""
    x = jnp.asarray(inputs)
    check_features(x.shape, len(weights.crossbar.kernel))
    y = weights.apply(meshes.merged(x, x.ndim - 1, 0, 1), len(x) if x.ndim > 1 else 1)
    return meshes.unmerged(y, x, x.ndim - 1)


def working_dtype(*arrays: Array) -> jnp.dtype:
    """Return the type in which a read is simulated: float32, unless an operand is wider."""
    dtype = functools.reduce(jnp.promote_types, [a.dtype for a in arrays], jnp.dtype("float32"))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"a tile got {dtype} values; pass the real and imaginary parts apart")
    return dtype


def prepared(
    crossbar: Crossbar,
    rows: Array,
    is_noisy: bool,
    samples: int,
    precision: lax.PrecisionLike = None,
) -> tuple[Call, Crossbar, Array]:
    """Return what is static about a call, and its operands in the working type."""
    if crossbar.programming is not None:
        crossbar = programmed_layer.frozen(crossbar)
    dtype, noise = working_dtype(rows, crossbar.kernel), crossbar.placement.tile.weight_noise
    operands = jax.tree.map(lambda a: jnp.asarray(a, dtype), (crossbar.kernel, crossbar.bias, rows))
    draws = (samples if noise.per_sample else 1) if noise and is_noisy else 0
    call = Call(lax.Precision.HIGHEST if precision is None else precision, draws)
    return call, replace(crossbar, kernel=operands[0], bias=operands[1], observer=None), operands[2]


def product(
    caller: Caller,
    x: Array,
    crossbar: Crossbar,
    *,
    samples: int = 1,
    mask: Array | None = None,
    precision: lax.PrecisionLike = None,
    unfold: Unfold | None = None,
) -> Array:
    """Return the analog product of rows and a kernel, with an analog backward pass.

    Args:
        caller: The call's mode and keys.
        x: Inputs, `[rows, groups, n_in]`, or what `unfold` makes those of.
        crossbar: The layer that is read.
        samples: The equal parts of the rows that weight noise can tell apart.
        mask: A factor on the kernel as it is read, of its shape.
        precision: The precision of the products. None means the highest, never TF32.
        unfold: Makes patches of images. The backward pass and the trace keep the images.

    Returns:
        Outputs, `[rows, n_out]`, in the working type.
    """
    if tracing_modes.outlining.value:
        rows = (unfold(x) if unfold else x).astype(working_dtype(x, crossbar.kernel))
        return outlined(rows[:, 0, :1].repeat(crossbar.placement.layout.n_out, 1))
    if tracing_modes.following.value:
        crossbar = replace(crossbar, kernel=_ON_TILES(crossbar.kernel))
    read = functools.partial(_on_tiles, caller, samples=samples, mask=mask, precision=precision)
    tile = crossbar.placement.tile
    if not (tile.input_scale or tile.learned_clip or tile.adapter_rank):
        return read(x, crossbar, unfold=unfold)
    return digital_helpers.around(read, unfold(x) if unfold else x, crossbar, mask)


def outlined(result: Array) -> Array:
    """Return an array of a product's shape, named so that it counts as depending on the data."""
    named: Array = checkpoint_name(result, OUTLINE)
    return named


def _on_tiles(
    caller: Caller,
    x: Array,
    crossbar: Crossbar,
    *,
    samples: int,
    mask: Array | None,
    precision: lax.PrecisionLike,
    unfold: Unfold | None = None,
) -> Array:
    """Return the part of `product` that the tiles make."""
    observer, tile = crossbar.observer, crossbar.tile_in_call
    is_noisy = draws_weight_noise(caller, crossbar)
    if crossbar.programming is not None:
        programmed_layer.check_current(caller.name, crossbar)
    seeds = call_seeds(caller, crossbar, x, is_noisy)
    crossbar = with_ranges(crossbar, x, unfold, caller)
    call, crossbar, x = prepared(crossbar, x, is_noisy, samples, precision)
    mask = None if mask is None else jnp.asarray(mask, x.dtype)
    if observer is not None:
        x, unfold = observer.hook(observer.number, crossbar, mask, unfold(x) if unfold else x), None
        crossbar = crossbar.with_tile(tile)

    def placing(shape: tuple[int, ...]) -> meshes.Spec:
        rows = meshes.spec_of(x)[0]
        columns = crossbar.placement.kernel_layout.lines_of(meshes.spec_of(crossbar.kernel))[1]
        return rows, tuple(name for name in columns if name not in rows)

    scaled = functools.partial(_scaled_product, call, unfold)
    y = meshes.automatic(scaled, seeds, x, crossbar, mask, placing=placing)
    if tile.wires:
        wires.check_solved(tile.wires, True, y, x, crossbar.kernel)
    return y


def _scaled_product(
    call: Call,
    unfold: Unfold | None,
    seeds: Seeds,
    x: Array,
    crossbar: Crossbar,
    mask: Array | None,
) -> Array:
    if tracing_modes.differentiating.value:
        y: Array = passes.forward(call, seeds, crossbar, mask, unfold(x) if unfold else x)[0]
    else:
        y = _with_analog_backward(call, unfold, seeds, x, crossbar, mask)
    out_scale = crossbar.output_factors
    return y if out_scale is None else y * out_scale[None].astype(y.dtype)


def _with_analog_backward(
    call: Call,
    unfold: Unfold | None,
    seeds: Seeds,
    x: Array,
    crossbar: Crossbar,
    mask: Array | None,
) -> Array:
    """Return the product, with the arrays that get gradients passed apart from the rest."""
    rest = replace(crossbar, kernel=None, bias=None, input_range=None)  # type: ignore[arg-type]
    limit = crossbar.input_range
    if limit is not None:
        call = replace(call, replicas=replicas.size(replicas.summing(limit, x)))
    operands = seeds, lax.stop_gradient(rest), x, crossbar.kernel, crossbar.bias, limit, mask
    y: Array = analog_product(call, unfold, *replicas.alike(operands))
    return y


@functools.partial(jax.jit, static_argnums=(0, 1))
def analog_product(call: Call, unfold: Unfold | None, *operands: PyTree) -> Array:
    """Return `_product`, traced once for all layers of a kind. `traces` knows it by this name."""
    return _product(call, unfold, *operands)


def _joined(rest: Crossbar, kernel: Array, bias: Array | None, limit: Array | None) -> Crossbar:
    return replace(rest, kernel=kernel, bias=bias, input_range=limit)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(
    call: Call,
    unfold: Unfold | None,
    seeds: Seeds,
    rest: Crossbar,
    x: Array,
    kernel: Array,
    bias: Array | None,
    limit: Array | None,
    mask: Array | None,
) -> Array:
    crossbar = _joined(rest, kernel, bias, limit)
    y: Array = passes.forward(call, seeds, crossbar, mask, unfold(x) if unfold else x)[0]
    return y


class _Residuals(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    seeds: Seeds
    crossbar: Crossbar
    x: Array
    mask: Array | None
    clipped: Array | None


def _forward(
    call: Call,
    unfold: Unfold | None,
    seeds: Seeds,
    rest: Crossbar,
    x: Array,
    kernel: Array,
    bias: Array | None,
    limit: Array | None,
    mask: Array | None,
) -> tuple[Array, _Residuals]:
    crossbar = _joined(rest, kernel, bias, limit)
    y, clipped = passes.forward(call, seeds, crossbar, mask, unfold(x) if unfold else x)
    return y, _Residuals(seeds, crossbar, saved_input(x), mask, clipped)


def _backward(
    call: Call, unfold: Unfold | None, residuals: _Residuals, d: Array
) -> tuple[Array | None, ...]:
    """Read the errors backward, and tie the weights' gradients to the rows that make them."""
    seeds, crossbar, x, mask, clipped = residuals
    if unfold and d.size:  # Or XLA would keep the forward pass's patches, and not make them again.
        x = after(x, d.reshape(len(x), -1))
    rows, fold = jax.vjp(getattr(unfold, "to_reverse", unfold or (lambda rows: rows)), x)
    placement, stored = crossbar.placement, crossbar.input_range
    seeds = seeds_for_errors(seeds, crossbar, d)
    d_rows = passes.backward(call, seeds, crossbar, mask, d, clipped)
    layout, limit = placement.kernel_layout, passes.limits(crossbar)
    inputs, d_bias, d_range, d_mask = Inputs.of(x, limit, unfold, layout), None, None, None
    if limit is not None and placement.is_parameter("input_range"):
        share = 0 if clipped is None else passes.clipped_share(clipped, placement.wide_layout)
        config = crossbar.tile.input_range
        assert config is not None
        assert stored is not None
        pull, push = input_ranges.gradient(config, limit, rows, d_rows, share, layout)
        d_range = pull + push / call.replicas
        d_range = jnp.where(stored < 0, -d_range, d_range).astype(stored.dtype)
    if crossbar.bias is not None:
        ones = Inputs(jnp.ones((*rows.shape[:2], 1), rows.dtype))
        d_bias = outer(ones, d, None, placement.bias_layout, call.precision)
    if mask is not None:
        d_mask = crossbar.kernel * row_batches.dense(
            inputs.rows(layout, 0), d, None, layout, call.precision
        )
    if (factors := digital_helpers.kernel_factors(crossbar)) is not None:
        mask = factors if mask is None else mask * factors
        d_mask = None if d_mask is None else d_mask * factors
    d_kernel = outer(inputs, d, mask, layout, call.precision)
    return None, None, *fold(d_rows), d_kernel, d_bias, d_range, d_mask


_product.defvjp(_forward, _backward)


def draws_weight_noise(caller: Caller, crossbar: Crossbar) -> bool:
    """Return whether a call draws weight noise. A programmed layer cannot train."""
    if crossbar.programming is None:
        return is_perturbed(crossbar.tile_in_call, caller.training is not False)
    if caller.training:
        raise ValueError(
            f"{caller.name} is programmed, and is in training mode, but its devices are written"
            f" once; {caller.to_evaluate}, and train what was passed to program"
        )
    return False


def _batch(state: PyTree, data: PyTree, crossbar: Crossbar) -> replicas.Batch:
    """Return the replicas that share `state`, and each have their own part of `data`."""
    identity = meshes.automatic(fingerprints.of_sample, crossbar.kernel)
    return replicas.Batch.of(state, data, identity)


def with_ranges(
    crossbar: Crossbar, x: Array, unfold: Unfold | None = None, caller: Caller | None = None
) -> Crossbar:
    """Return the crossbar with the input ranges for these inputs, and let the caller's warm up."""
    config, layout = crossbar.placement.tile.input_range, crossbar.placement.kernel_layout
    if not (config and config.warm_up and x.size) or crossbar.placement.tile.bypass:
        return crossbar
    stored, count = crossbar.input_range, crossbar.warm_up_calls
    assert stored is not None
    store = caller.store if caller else None
    if (
        crossbar.programming is not None
        or crossbar.tile_in_call.bypass
        or crossbar.range_count is None
    ):
        store = None
    batch = _batch(count if store else (stored, count), x, crossbar)

    is_undecided = store and caller and caller.training is None
    is_warming = tracing_modes.is_differentiated(crossbar.kernel) if is_undecided else bool(store)
    settings = config, layout, unfold, (batch.known, batch.guessed), bool(store)
    measured = functools.partial(_measured_ranges, *settings)
    limit, *kept = meshes.automatic(measured, x, stored, count, batch.identity, is_warming)
    if store:
        store(dict(zip(("input_range", "range_count"), kept, strict=True)))
    return replace(crossbar, input_range=limit)


@functools.partial(jax.jit, static_argnums=range(5))
def _measured_ranges(
    config: input_ranges.InputRange,
    layout: Layout,
    unfold: Unfold | None,
    axes: tuple[replicas.Axes, replicas.Axes],
    is_kept: bool,
    x: Array,
    stored: Array,
    count: Array,
    identity: Array,
    is_warming: Array,
) -> tuple[Array, Array, Array]:
    rows = unfold(x) if unfold else x
    anchor = stored + identity if is_kept else None  # What is kept has no axis for the lanes.
    spread = input_ranges.Spread.of(rows, layout, replicas.Batch(*axes, identity), anchor)
    return input_ranges.in_call(config, stored, count, spread, is_warming)


def call_seeds(caller: Caller, crossbar: Crossbar, x: Array, is_noisy: bool) -> Seeds:
    """Return the seeds of both passes, for the inputs `x`. `is_noisy` asks for weight noise.

    A transformation can keep a stream's count from getting out, and then its key comes again. So a
    seed also depends on the weights, and on what is read. Replicas that share a key get reads of
    their own, and one draw of weight noise for all.
    """
    tile, quiet = crossbar.tile_in_call, jnp.zeros(2, jnp.uint32)
    if not (needs_key(tile) or is_noisy):
        return Seeds(quiet, quiet, quiet)
    wanted = {READS: needs_key(tile), WEIGHTS: is_noisy}
    keys = {stream: caller.key(stream) for stream in wanted if wanted[stream]}
    batch = _batch(keys, (x, crossbar), crossbar)
    weights = fingerprints.word(batch.identity, digits=9)
    inputs = meshes.automatic(_fingerprint, x, batch.number * len(x))

    forward = backward = noise = quiet
    if needs_key(tile):
        pair = prng.seeds(keys[READS], 2)
        forward, backward = (prng.fork(seed, weights, batch.number) for seed in pair)
        forward = fingerprints.forked(forward, inputs) if is_random(tile.forward) else forward
        if is_random(tile.backward) and not caller.has_lone_backward:
            backward = fingerprints.forked(backward, inputs)
    if not (is_noisy and tile.weight_noise):
        return Seeds(forward, backward, noise)
    noise = prng.fork(prng.seeds(keys[WEIGHTS]), "weight noise", weights)
    if not caller.holds_weight_noise:
        noise = fingerprints.forked(noise, batch.total(inputs))
    if tile.weight_noise.per_sample:
        noise = prng.fork(noise, batch.number)
    is_undecided = caller.training is None and not tile.weight_noise.in_evaluation
    is_training = tracing_modes.is_differentiated(crossbar.kernel) if is_undecided else None
    return Seeds(forward, backward, noise, is_training)


def seeds_for_errors(seeds: Seeds, crossbar: Crossbar, d: Array) -> Seeds:
    """Return the seeds with which the backward pass reads the errors `d`."""
    tile = crossbar.placement.tile
    if tile.bypass or not is_random(tile.backward):
        return seeds
    return seeds._replace(backward=fingerprints.forked(seeds.backward, _fingerprint(d)))


def key_for_sequence(key: Array, inputs: Array) -> Array:
    """Return the key of a draw of weight noise that lasts for the whole sequence `inputs`."""
    batch = replicas.Batch.of(key, inputs, jnp.float32(0))
    sums = batch.total(meshes.automatic(_fingerprint, inputs, batch.number * len(inputs)))
    seeds = jax.vmap(lambda key: fingerprints.forked(prng.seeds(key), sums))(key.ravel())
    return prng.as_key(seeds).reshape(key.shape)

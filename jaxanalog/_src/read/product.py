"""The differentiable analog product, which every layer goes through."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxanalog._src.base.jax import meshes, replicas, tracing_modes
from jaxanalog._src.read import calls
from jaxanalog._src.read.calls import Caller
from jaxanalog._src.read.crossbar import input_ranges, passes, programmed_layer, wires
from jaxanalog._src.read.crossbar.layer_state import Crossbar
from jaxanalog._src.read.crossbar.passes import Call, Seeds
from jaxanalog._src.traces.layer_inputs import Inputs, Unfold
from jaxanalog._src.traces.outer import outer
from jaxanalog._src.traces.recomputation import saved_input
from jaxanalog._src.traces.row_batches import dense

OUTLINE = "analog_outline"
"""The name of what stands for a product while `_modes.outlining` is on."""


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
        crossbar: What is read.
        samples: The equal parts of the rows that weight noise can tell apart.
        mask: A factor on the kernel as it is read, of its shape.
        precision: That of the matrix products. None means the highest, never TF32.
        unfold: Makes patches of images. The backward pass and the trace keep the images.

    Returns:
        Outputs, `[rows, n_out]`, in the working type.
    """
    if tracing_modes.outlining.value:
        rows = (unfold(x) if unfold else x).astype(working_dtype(x, crossbar.kernel))
        return checkpoint_name(rows[:, 0, :1].repeat(crossbar.placement.layout.n_out, 1), OUTLINE)
    observer, tile = crossbar.observer, crossbar.tile_in_call
    is_noisy = calls.draws_weight_noise(caller, crossbar)
    programmed_layer.check_current(caller.name, crossbar)
    seeds = calls.seeds(caller, crossbar, x, is_noisy)
    crossbar = calls.with_ranges(crossbar, x, unfold, caller)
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
        y = passes.forward(call, seeds, crossbar, mask, unfold(x) if unfold else x)[0]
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
    rest = replace(crossbar, kernel=None, bias=None, input_range=None)  # type: ignore[arg-type]
    limit = crossbar.input_range
    if limit is not None:
        call = replace(call, replicas=replicas.size(replicas.summing(limit, x)))
    operands = seeds, lax.stop_gradient(rest), x, crossbar.kernel, crossbar.bias, limit, mask
    return _product(call, unfold, *replicas.alike(operands))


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
    return passes.forward(call, seeds, crossbar, mask, unfold(x) if unfold else x)[0]


def _forward(call: Call, unfold: Unfold | None, *operands: Any) -> tuple:
    seeds, rest, x, *learned, mask = operands
    rows = unfold(x) if unfold else x
    y, clipped = passes.forward(call, seeds, _joined(rest, *learned), mask, rows)  # type: ignore[arg-type]
    return y, (seeds, rest, saved_input(x), *learned, mask, clipped)


def _backward(call: Call, unfold: Unfold | None, residuals: tuple, d: Array) -> tuple:
    seeds, rest, x, kernel, bias, stored, mask, clipped = residuals
    if unfold:  # Or XLA would keep the forward pass's patches, and not make them again.
        x, d = lax.optimization_barrier((x, d))
    rows, fold = jax.vjp(getattr(unfold, "to_reverse", unfold or (lambda rows: rows)), x)
    crossbar, placement = _joined(rest, kernel, bias, stored), rest.placement
    seeds = calls.for_errors(seeds, crossbar, d)
    d_rows = passes.backward(call, seeds, crossbar, mask, d, clipped)
    layout, limit = placement.kernel_layout, passes.limits(crossbar)
    inputs, d_bias, d_range, d_mask = Inputs.of(x, limit, unfold, layout), None, None, None
    if limit is not None and placement.is_parameter("input_range"):
        share = 0 if clipped is None else passes.clipped_share(clipped, placement.wide_layout)
        config: Any = crossbar.tile.input_range
        pull, push = input_ranges.gradient(config, limit, rows, d_rows, share, layout)
        d_range = pull + push / call.replicas
        d_range = jnp.where(stored < 0, -d_range, d_range).astype(stored.dtype)
    if bias is not None:
        ones = Inputs(jnp.ones((*rows.shape[:2], 1), rows.dtype))
        d_bias = outer(ones, d, None, placement.bias_layout, call.precision)
    if mask is not None:
        d_mask = kernel * dense(inputs.rows(layout, 0), d, None, layout, call.precision)
    d_kernel = outer(inputs, d, mask, layout, call.precision)
    return None, None, *fold(d_rows), d_kernel, d_bias, d_range, d_mask


_product.defvjp(_forward, _backward)

"""Memory strategies change where things are kept, and no result."""

import jax
import jax.numpy as jnp
import pytest
import zoo
from conversions import DEVICE, randomised
from flax import nnx
from support import KEY, assert_close, normal, refused

import jaxanalog as ja

NOISY = ja.TileConfig(forward=ja.IO(out_noise=0.1), backward=ja.IO(out_noise=0.1))
EACH = [ja.Saving(**{name: True}) for name in ("recompute", "offload_inputs", "offload_errors")]
ALL = ja.Saving(recompute=True, offload_inputs=True, offload_errors=True)


def converted(make, tile):
    return ja.nnx.convert(randomised(nnx.eval_shape(make)), tile, rngs=nnx.Rngs(1))


class Mixed(nnx.Module):
    """A convolution, a scanned stack, a layer that a scan shares, and one in a branch."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv, self.stack = nnx.Conv(2, 4, 2, rngs=rngs), zoo.Stack(rngs)
        self.shared = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        x = self.stack(self.conv(x))
        step = nnx.scan(lambda layer, x: (layer, layer(x)), in_axes=(nnx.Carry, 0))
        x = step(self.shared, x)[1]
        return nnx.cond(x.sum() < 1e9, lambda layer: layer(x), lambda layer: x, self.shared)


def gradient(saving, **options):
    def function(model, x):
        loss, grads = ja.nnx.value_and_grad(lambda m: (m(x) ** 2).sum(), saving=saving, **options)(
            model
        )
        return loss, grads, nnx.state(model, nnx.RngCount)

    return function


def test_results_do_not_change():
    model, x = converted(Mixed, NOISY), normal(0, 3, 5, 2)

    def results(saving, **options):
        loss, grads, counts = jax.jit(gradient(saving, **options))(model, x)
        return loss, jax.tree.leaves(ja.traces.dense(grads)), counts

    expected = results(ja.Saving())
    assert_close(results(ALL), expected)
    assert_close(results(EACH[0], traces=False), expected)


def step_of(saving):
    model = converted(lambda: zoo.Stack(nnx.Rngs(0)), ja.TileConfig())
    optimizer = nnx.Optimizer(model, ja.optim.sgd(0.01, DEVICE, key=KEY), wrt=nnx.Param)
    leaves, structure = jax.tree.flatten((model, optimizer))

    @jax.jit
    def step(leaves, x):
        model, optimizer = jax.tree.unflatten(structure, leaves)
        optimizer.update(model, gradient(saving)(model, x)[1])
        return jax.tree.leaves(model)

    return step, leaves, normal(0, 7, 4)


def test_offloaded_rows_give_the_same_pulses():
    found, expected = (step(*arguments) for step, *arguments in map(step_of, (ALL, ja.Saving())))
    assert_close(found, expected, 1e-6)


@pytest.mark.parametrize("saving", [ja.Saving(), *EACH], ids=repr)
def test_each_offload_is_in_the_programs_for_accelerators(saving):
    step, *arguments = step_of(saving)
    for platform in ("cuda", "tpu"):
        text = jax.export.export(step, platforms=[platform])(*arguments).mlir_module()
        assert ("pinned_host" in text) == (saving.offload_inputs or saving.offload_errors)


def test_recomputing_a_scanned_stack_needs_less_memory():
    model = converted(
        lambda: zoo.Stack(nnx.Rngs(0), layers=24, width=16), ja.TileConfig(out_scale="column")
    )
    programs = (jax.jit(gradient(saving, traces=False)) for saving in (ja.Saving(), EACH[0]))
    x = jnp.ones((512, 16))
    kept, recomputed = (f.lower(model, x).compile().memory_analysis() for f in programs)
    assert recomputed.temp_size_in_bytes < 0.5 * kept.temp_size_in_bytes


def test_a_convolutions_trace_holds_its_image():
    tile = ja.TileConfig(input_range=ja.InputRange(), max_inputs=9)
    layer = converted(lambda: nnx.Conv(2, 1, (3, 3), rngs=nnx.Rngs(0)), tile)
    images = 2 * normal(0, 2, 4, 8, 8, 2)
    layer.input_range[...] = jnp.array([0.5, 2.0])

    def loss(layer):
        return (jax.vmap(layer)(images) ** 2).sum() + layer(images[0]).sum()

    trace = ja.traces.get(nnx.jit(ja.nnx.grad(loss))(layer), "kernel")
    assert trace.n_rows == 12 * 64
    assert max(leaf.size for leaf in jax.tree.leaves(trace)) == 12 * 64 * 2
    assert_close(trace.dense(), nnx.jit(nnx.grad(loss))(layer).kernel[...], 1e-4)
    # With errors of 1, the gradient of the last tap is the sum of the clipped pixels that it meets.
    summed = nnx.jit(ja.nnx.grad(lambda layer: layer(images).sum()))(layer)
    expected = images[..., 1:, 1:, :].clip(-2, 2).sum((0, 1, 2, 3))
    assert_close(ja.traces.get(summed, "kernel").dense()[2, 2, :, 0], expected, 1e-4)


def test_bad_settings():
    with refused("use ja.Saving"):
        ja.grad(jnp.sum, saving="recompute")
    with refused("offload_errors is set, which needs traces=True"):
        ja.grad(jnp.sum, saving=EACH[2], traces=False)

"""The forms that are there for speed give exactly what the plain ones do."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import trainers
from flax import nnx
from support import KEY, assert_close, normal, refused

import jaxanalog as ja
from jaxanalog._src.base import arrays, prng
from jaxanalog._src.cli.network import max_pool
from jaxanalog._src.read import periphery
from jaxanalog._src.tile.tile_state import crossbar_of
from jaxanalog._src.write.pulses.drives import Batch
from jaxanalog._src.write.pulses.trains import make_trains


@pytest.mark.parametrize("size", [32, 33, 100, 1024, 1025])
def test_the_largest_magnitude_is_found_in_every_place(size):
    x = -2 * np.eye(size, dtype="f") + 1 / size
    np.testing.assert_array_equal(arrays.abs_max(jnp.asarray(x), -1), np.abs(x).max(-1))
    assert np.isnan(arrays.abs_max(jnp.where(x < 0, jnp.nan, x), -1)).all()


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (
            nnx.Conv,
            (2, 7, 6, 8),
            {"kernel_size": (3, 2), "strides": (2, 1), "kernel_dilation": (1, 2)},
        ),
        (nnx.Conv, (2, 5, 9), {"kernel_size": 3, "padding": "CIRCULAR"}),
        (
            nnx.ConvTranspose,
            (1, 3, 2, 2, 8),
            {"kernel_size": (2, 3, 1), "strides": (2, 1, 1), "transpose_kernel": True},
        ),
    ],
)
def test_gathered_patches_give_the_convolution(kind, shape, options):
    digital, x = kind(shape[-1], 3, rngs=nnx.Rngs(0), **options), normal(0, *shape)

    @jax.jit
    def results(model):
        grads = jax.grad(lambda model, x: jnp.sum(jnp.sin(model(x))), (0, 1))(model, x)
        return [model(x), *jax.tree.leaves(grads)]

    assert_close(results(ja.nnx.convert(digital, ja.TileConfig())), results(digital))


@pytest.mark.parametrize("management", ["iterative", "worst_case"])
def test_clipped_rows_are_read_again_alike_in_small_and_large_batches(management):
    io = ja.IO(dac_bits=9, dac_bound=1, adc_bits=9, adc_bound=2, bound_management=management)
    config = ja.TileConfig(forward=io.replace(input_scaling="abs_max"), max_inputs=40)
    tile, x = ja.tile.init(None, normal(0, 70, 5), config), normal(1, 2 * periphery._FEW, 70)
    parts = [ja.tile.forward(None, tile, part) for part in np.split(x, 2)]
    assert np.abs(parts).max() > 20
    assert_close(ja.tile.forward(None, tile, x), np.concatenate(parts))


def test_a_huge_rate_needs_no_more_slots_than_full_trains():
    x, d, pulses = jnp.ones((16, 1, 3)), jnp.ones((16, 2)), ja.Pulses()
    layout = crossbar_of(ja.tile.init(None, jnp.zeros((3, 2)))).placement.layout
    batch = Batch.of(prng.seeds(KEY), x, 1e30 * d, jnp.ones(16, bool), layout, pulses)
    for rate in (1, 1e30):
        assert make_trains(batch.times(rate), 0.001).ends.max() == 16 * pulses.max_length


@pytest.mark.parametrize("method", trainers.METHODS)
def test_no_array_has_a_value_for_each_row_and_weight(method):
    tile, tx = trainers.tile_for(method), trainers.optimizer(method)
    params, x = ja.tile.init(KEY, normal(0, 96, 80), tile), normal(1, 1024, 96)

    def step(params, state):
        grads = ja.grad(lambda params: jnp.sum(ja.tile.mvm(KEY, params, x) ** 2))(params)
        return tx.update(grads, state, params)

    program = jax.jit(step).lower(params, jax.eval_shape(tx.init, params)).as_text()
    shapes = re.findall(r"tensor<((?:\d+x)+)", program)
    largest = max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)
    assert x.size <= largest < x.size * 80 / 10


def test_pooling_is_flaxs_even_among_equal_values():
    x, d = np.round(normal(0, 2, 7, 6, 3)), normal(1, 2, 3, 3, 3)
    pools = max_pool, lambda x: nnx.max_pool(x, (2, 2), (2, 2))
    (ours, our_back), (theirs, their_back) = (jax.vjp(pool, jnp.asarray(x)) for pool in pools)
    assert_close((ours, our_back(d)), (theirs, their_back(d)), 0)
    assert np.isnan(max_pool(jnp.where(np.eye(4).reshape(4, 2, 2, 1), jnp.nan, 0))).all()


def test_too_many_tiles_are_refused_at_once():
    tile = ja.TileConfig(max_inputs=1, max_outputs=1)
    assert ja.tile.init(None, jnp.zeros((256, 256)), tile).weights.shape == (256, 256)
    with refused("257 x 256 matrix on 65,792 tiles; use larger ones.*at most 65,536"):
        ja.tile.init(None, jnp.zeros((257, 256)), tile)


def test_the_fast_engine_keeps_a_devices_whole_numbers():
    class TwoKinds(ja.devices.Device):
        shortcut = "linear"

        def parameters(self, key, shape):
            return {"kind": jax.random.randint(key, shape, 0, 2)}

        def response(self, w, own):
            gain = jnp.array([1.0, 0.5])[own["kind"]]
            return gain * own["step_up"], -gain * own["step_down"]

    state = ja.tile.init(KEY, jnp.zeros((64, 64)), device=TwoKinds())
    new = ja.tile.update(KEY, state, jnp.ones((1, 64)), -jnp.ones((1, 64)), 1.0)
    assert_close(new.weights, 0.031 / (1 + ja.probe.hidden(state)["kind"]))


def test_gathered_patches_have_a_hessian():
    x = normal(0, 1, 3, 3, 8)
    layers = (kind(8, 2, (2, 2), rngs=nnx.Rngs(0)) for kind in (ja.nnx.AnalogConv, nnx.Conv))
    assert_close(*(jax.jit(jax.hessian(lambda x, f=f: jnp.sin(f(x)).sum()))(x) for f in layers))


def test_mixed_precision_saturates_at_any_rate():
    params = ja.tile.init(None, jnp.zeros((1, 2)))
    tx = ja.optim.mixed_precision(optax.sgd(1e37), ja.devices.ConstantStep(), key=KEY)
    grads = ja.grad(lambda params: ja.tile.mvm(None, params, jnp.ones(1)).sum())(params)
    updates, state = tx.update(grads, tx.init(params), params)
    assert_close(updates.weights, np.full((1, 2), -0.031))
    assert np.isfinite(ja.probe.hidden((params, state))["buffer"]).all()


def test_too_many_groups_are_named():
    with refused("feature_group_count is 70,000"):
        layer = ja.nnx.AnalogConv(70_000, 70_000, 1, feature_group_count=70_000, rngs=nnx.Rngs(0))
        layer(jnp.ones((1, 1, 70_000)))

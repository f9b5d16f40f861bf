"""Reads of different inputs have independent noise, whatever a transformation does to their key."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import KEY, assert_close, assert_uncorrelated, normal, refused

import jaxanalog as ja

IO = ja.IO(out_noise=0.1)
READS = ja.TileConfig(forward=IO, backward=IO)
WEIGHTS = ja.TileConfig(weight_noise=ja.WeightNoise(additive=0.2))
XS, W = normal(0, 3, 32, 16), normal(1, 16, 16) / 4
EYES = np.stack([scale * np.eye(16, dtype="f") for scale in (1, 2, 4)])


def linear(tile):
    layer = ja.nnx.AnalogLinear(16, 16, tile=tile, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.asarray(W)
    return layer


def reader(front_end, tile):
    """Return a function of the inputs alone, which always starts from the same key."""
    if front_end == "nnx":
        graph, state = nnx.split(linear(tile))
        return lambda x: nnx.merge(graph, state, copy=True)(x)
    if front_end == "linen":
        dense = ja.linen.AnalogDense(16, tile=tile, use_bias=False)
        variables = ja.linen.with_weights(dense.init(KEY, XS[0]), {"params": {"kernel": W}})
        return lambda x: dense.apply(variables, x, rngs={"noise": KEY})
    if front_end == "matrix":
        return lambda x: (ja.AnalogMatrix(W.T, tile).with_key(KEY) @ x.T).T
    return lambda x: ja.tile.forward(KEY, ja.tile.init(None, W, tile), x)


OVER = {
    "loop": lambda read, xs: jnp.stack(list(map(read, xs))),
    "jit": lambda read, xs: jnp.stack(list(map(jax.jit(read), xs))),
    "scan": jax.lax.map,
    "vmap": lambda read, xs: jax.vmap(read)(xs),
}


@pytest.mark.parametrize("over", OVER)
@pytest.mark.parametrize("front_end", ["nnx", "linen", "tile", "matrix"])
def test_one_key_gives_other_noise_for_other_inputs(front_end, over):
    noise = OVER[over](reader(front_end, READS), XS) - XS @ W
    assert noise.std() == pytest.approx(0.1, rel=0.1)
    assert_uncorrelated(*noise)


@pytest.mark.parametrize(
    "transform",
    [
        lambda read: nnx.scan(read, in_axes=(None, 0), out_axes=0),
        lambda read: nnx.vmap(read, in_axes=(None, 0)),
    ],
    ids=["scan", "vmap"],
)
def test_a_broadcast_nnx_layer_draws_reads_and_weights_anew(transform):
    read = transform(lambda layer, x: layer(x))
    assert_uncorrelated(*(read(linear(READS), XS) - XS @ W))
    assert_uncorrelated(*(read(linear(WEIGHTS), EYES) - EYES @ W))


def test_inputs_that_differ_a_little_or_only_in_order_are_told_apart():
    x = XS[0]
    xs = np.stack(
        [x, x[::-1], x[:, ::-1], -x, 2 * x, x + 0.01 * np.eye(32, 16, 15, dtype="f") * 10]
    )
    assert_uncorrelated(*(OVER["jit"](reader("tile", READS), xs) - xs @ W))


def test_lanes_with_equal_inputs_differ_as_rows_do():
    xs = np.broadcast_to(XS[0], (2, 3, 32, 16))
    noise = jax.vmap(jax.vmap(reader("tile", READS)))(xs) - xs @ W
    assert_uncorrelated(*noise.reshape(6, -1))


def test_the_backward_pass_follows_its_errors():
    def errors(d):
        return jax.vjp(reader("nnx", READS), XS[0])[1](d)[0]

    assert_uncorrelated(*(OVER["jit"](errors, XS) - XS @ W.T))


@pytest.mark.parametrize("tile", [READS, WEIGHTS], ids=["reads", "weights"])
def test_training_on_one_batch_meets_new_noise_though_the_stream_is_dropped(tile):
    layers = [linear(tile) for _ in range(2)]
    layers[1].kernel[...] += 0.01
    assert_uncorrelated(*(layer(XS[0]) - XS[0] @ layer.kernel[...] for layer in layers))


def test_the_same_state_and_inputs_give_the_same_noise_however_they_round():
    read = reader("nnx", READS)

    def deep(x):
        return read(jnp.tanh(read(x)))

    assert (deep(XS[0]) == deep(XS[0])).all()
    assert_close(jax.jit(deep)(XS[0]), deep(XS[0]))
    assert_close(read(np.nextafter(XS[0], np.float32(9))), read(XS[0]))
    plain, again = (
        jax.grad(lambda x, f=f: (f(x) ** 2).sum())(XS[0]) for f in (deep, jax.remat(deep))
    )
    assert_close(plain, again, 1e-4)


def test_a_sweep_pairs_the_noise_of_later_layers_and_tells_their_steps_apart():
    def metric(state, key, xs):
        def second_noise(x):
            hidden = ja.tile.forward(key, state, x)
            return ja.tile.forward(key, state, hidden) - hidden @ W

        first, second, _ = jax.lax.map(second_noise, xs)
        lanes = jax.vmap(second_noise)(xs)
        pairs = {"steps": (first, second), "lanes": lanes[:2], "calls": (first, lanes[0])}
        shared = {k: jnp.corrcoef(a.ravel(), b.ravel())[0, 1] for k, (a, b) in pairs.items()}
        return {"draw": first[0, 0], **shared}

    state, over = ja.tile.init(None, W, READS), {"forward.out_noise": [0.1, 0.3]}
    table = ja.sweep(metric, state, key=KEY, chips=2, over=over, data=XS, progress=False)
    is_draw = table["metric"] == "draw"
    low, high = table.samples[is_draw]
    assert_close(high, 3 * low, 1e-4)
    assert abs(low[0] - low[1]) > 1e-3
    assert np.abs(table.samples[~is_draw]).max() < 5 / np.sqrt(32 * 16)


def test_a_converted_linen_model_may_use_jax_vmap():
    class Mapped(nn.Module):
        @nn.compact
        def __call__(self, xs):
            dense = nn.Dense(16, use_bias=False, name="dense")
            dense(xs[0])
            return jax.vmap(dense)(xs)

    module, variables = ja.linen.convert(Mapped(), READS, {"params": {"dense": {"kernel": W}}}, XS)
    assert_uncorrelated(*(module.apply(variables, XS, rngs={"noise": KEY}) - XS @ W))


class Step(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        return carry, ja.linen.AnalogDense(16, tile=WEIGHTS, use_bias=False, name="dense")(x)


def weight_noise_in(module, xs, key=KEY):
    variables = module.init(KEY, 0.0, xs)
    exact = module.apply(variables, 0.0, xs)[1]
    assert_close(exact, xs @ jax.tree.leaves(variables)[0])
    return module.apply(variables, 0.0, xs, rngs={"weight_noise": key})[1] - exact


def test_weight_noise_reaches_a_linen_scan_that_does_not_name_its_stream():
    xs = np.broadcast_to(EYES[0], (3, 16, 16))
    shared = nn.scan(Step, variable_broadcast="params", split_rngs={"params": False})
    first, second, _ = weight_noise_in(shared(), xs)
    assert_close(first, second)  # One draw lasts for a sequence.
    assert_uncorrelated(first, weight_noise_in(shared(), xs, jax.random.key(1))[0])

    stacked = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True})
    assert_uncorrelated(*weight_noise_in(stacked(), xs))

    nested = nn.vmap(
        shared, variable_axes={"params": None}, split_rngs={"params": False}, in_axes=(None, 0)
    )
    assert weight_noise_in(nested(), xs[None]).std() > 0.05


class Cell(nn.RNNCellBase):
    num_feature_axes = 1

    @nn.compact
    def __call__(self, carry, x):
        return Step()(carry, x)

    def initialize_carry(self, key, shape):
        return jnp.zeros(())


SHARED = {"variable_broadcast": "params", "split_rngs": {"params": False}}
LIFTS = {
    "scan": lambda carry, xs: nn.scan(Step, **SHARED)()(carry, xs),
    "remat": lambda carry, xs: nn.scan(nn.remat(Step), **SHARED)()(carry, xs),
    "function": lambda carry, xs: nn.scan(lambda m, *a: m(*a), **SHARED)(Step(), carry, xs),
    "rnn": lambda carry, xs: (carry, nn.RNN(Cell(), time_major=True)(xs)),
}


@pytest.mark.parametrize("lift", LIFTS)
def test_and_a_scan_that_lies_deep_in_a_model(lift):
    class Parent(nn.Module):
        depth: int

        @nn.compact
        def __call__(self, carry, xs):
            return (Parent(self.depth - 1) if self.depth else LIFTS[lift])(carry, xs)

    first, second, _ = weight_noise_in(Parent(1), np.broadcast_to(EYES[0], (3, 16, 16)))
    assert first.std() > 0.05
    assert_close(first, second)


@pytest.mark.parametrize("front_end", ["nnx", "linen"])
def test_equal_errors_of_different_inputs_have_their_own_backward_noise(front_end):
    """A bare tile's gradient is `ja.tile.backward`, which sees the errors alone."""
    read = reader(front_end, READS)
    slopes = jax.grad(lambda x: read(x).sum())
    for found in (jax.vmap(slopes)(XS), [jax.jit(slopes)(x) for x in XS]):
        assert_uncorrelated(*(one - W.sum(1)[None] for one in found))


def test_weight_noise_is_refused_where_a_compiled_step_would_keep_one_key():
    module = nn.scan(nn.jit(Step), variable_broadcast="params", split_rngs={"params": False})()
    variables = module.init(KEY, 0.0, XS)
    with refused("drops the stream 'weight_noise'; name that in the lift's split_rngs"):
        module.apply(variables, 0.0, XS, rngs={"weight_noise": KEY})

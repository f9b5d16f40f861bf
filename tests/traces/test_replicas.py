"""One chip on several devices, and independent chips. `data_parallel.py` has every combination."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trainers
import zoo
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P
from support import KEY, assert_close, assert_uncorrelated, keys, normal, refused
from trainers import Trainer, assert_same_bits, batch, mapped, replicas, replicated, trained

import jaxanalog as ja

MAPS = ["pmap", "shard_map"]
NOISY = ja.TileConfig(forward=ja.IO(out_noise=0.05), backward=ja.IO(out_noise=0.05))


def as_map(way, function, *specs):
    """Return a function of what each of two replicas gets, with their results stacked."""
    if way == "pmap":
        return jax.pmap(function, "data", in_axes=specs)

    def own(*arguments):
        parts = (
            a if s is None else jax.tree.map(lambda a: a[0], a)
            for a, s in zip(arguments, specs, strict=True)
        )
        return jax.tree.map(lambda a: a[None], function(*parts))

    in_specs = tuple(P() if spec is None else P("data") for spec in specs)
    return jax.jit(
        jax.shard_map(
            own, mesh=trainers.mesh_of("auto", data=2), in_specs=in_specs, out_specs=P("data")
        )
    )


@pytest.mark.parametrize(
    ("api", "method", "way", "count"),
    [
        ("nnx", "sgd", "pmap", 8),
        ("linen", "tiki_taka", "auto", 2),
        ("linen", "agad", "shard_map", 8),
        ("nnx", "mixed_precision", "explicit", 2),
        ("linen", "hardware_aware", "pmap", 2),
        ("nnx", "hardware_aware", "shard_map", 8),
    ],
)
def test_replicas_learn_and_stay_identical(api, method, way, count, as_if_large):
    trainer = Trainer(api, method, None if method == "hardware_aware" else NOISY)
    start = replicated(way, count, trainer.start())
    state, losses = trained(mapped(way, count, trainer.step), start, 60)
    first, *others = replicas(way, state)
    assert len(others) == count - 1
    for other in others:
        assert_same_bits(other, first)
    assert losses[-10:].mean() < losses[0] / 2


@pytest.mark.parametrize(("way", "count"), [("pmap", 2), ("shard_map", 8)])
def test_without_read_noise_the_pulses_are_those_of_one_device(way, count):
    trainer = Trainer("nnx", "sgd", ja.TileConfig())
    state, losses = trained(
        mapped(way, count, trainer.step), replicated(way, count, trainer.start()), 3
    )
    alone = trained(jax.jit(trainer.step), trainer.start(), 3)
    assert_close((list(replicas(way, state)[0]), losses), (trainers.arrays(alone[0]), alone[1]))


def test_a_sharded_jit_gathers_the_rows_and_leaves_the_passes_split():
    trainer = Trainer("linen", "sgd", ja.TileConfig(), names=(None, None))
    with jax.set_mesh(trainers.mesh_of("auto", data=8)):
        step = jax.jit(trainer.step).lower(trainer.start(), *jax.device_put(batch(0), P("data")))
    gathered = [
        shape for kind, _, shape in trainers.collectives(step.compile()) if "gather" in kind
    ]
    assert list(map(np.prod, gathered)) == [trainers.BATCH * trainers.WIDTH] * 4


class Winding(nnx.Module):
    """A kernel that is used twice, in a branch and in a recomputed part, after a batch norm."""

    def __init__(self, rngs):
        self.norm, self.dense = nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        self.norm(x)
        x = nnx.remat(lambda dense, x: jnp.tanh(dense(x)))(self.dense, x)
        return nnx.cond(
            self.norm.scale[0] > 0, lambda dense, x: dense(x), lambda _, x: x, self.dense, x
        )


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *(("depthwise", "pmap"), ("attention", "explicit"), ("stack", "shard_map")),
        *(("winding", "pmap"), ("winding", "shard_map"), ("transposed", "auto")),
    ],
)
def test_gradients_and_traces_are_those_of_the_mean_loss(name, way):
    make, shape = (zoo.NNX | {"winding": (Winding, (2, 4))})[name]
    limits = ja.InputRange(initial=1.0)
    tile = ja.TileConfig(max_inputs=3, analog_bias=True, out_scale="column", input_range=limits)
    model, x = ja.nnx.convert(make(nnx.Rngs(0)), tile), normal(0, 4, *shape[1:])

    def results(model, x, axis_name=None):
        model = nnx.clone(model)
        both = ja.nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2), axis_name=axis_name)
        loss, grads = both(model)
        means = nnx.state(model, nnx.All(nnx.BatchStat, nnx.PathContains("mean")))
        return jax.tree.leaves((loss, ja.traces.dense(grads), means))

    expected = jax.jit(results)(model, x)
    for found in replicas(way, mapped(way, 2, results)(replicated(way, 2, model), x)):
        assert_close(list(found), expected)


@pytest.mark.parametrize("way", MAPS)
def test_replicas_have_their_own_read_noise_and_one_draw_of_weight_noise(way):
    def read(state, x):
        y, back = jax.vjp(lambda x: ja.tile.mvm(KEY, state, x, training=True), x)
        return y, back(x)[0]

    zeros, x = jnp.zeros((16, 16)), np.stack([normal(0, 64, 16)] * 2)
    y, z = as_map(way, read, None, 0)(ja.tile.init(None, zeros, NOISY), x)
    assert_uncorrelated(*np.asarray(y), *np.asarray(z))
    aware = ja.TileConfig(weight_noise=ja.WeightNoise(additive=0.1))
    y = np.asarray(as_map(way, read, None, 0)(ja.tile.init(None, zeros + 1, aware), x)[0])
    assert_same_bits(y[0], y[1])
    assert np.std(y[0] - x[0].sum(1, keepdims=True)) > 0.1


@pytest.mark.parametrize("way", MAPS)
def test_plain_gradients_can_be_averaged_as_usual(way):
    module = ja.linen.AnalogDense(8, tile=ja.TileConfig(input_range=ja.InputRange(initial=1.0)))
    variables, x = module.init(KEY, batch(0)[0]), batch(0)[0]

    def loss(variables, x):
        return jnp.mean(module.apply(variables, x) ** 2)

    def gradient(variables, x):
        if way == "pmap":
            return lax.pmean(jax.grad(loss)(variables, x), "data")
        return jax.grad(lambda variables: lax.pmean(loss(variables, x), "data"))(variables)

    found = as_map(way, gradient, None, 0)(variables, x.reshape(2, -1, 8))
    assert_close(
        [a[1] for a in trainers.arrays(found)], jax.tree.leaves(jax.grad(loss)(variables, x))
    )


@pytest.mark.parametrize("way", MAPS)
@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_a_missing_or_wrong_axis_name(api, way):
    trainer, data = Trainer(api, "sgd"), [a.reshape(2, -1, 8) for a in batch(0)]
    for name, message in [
        (None, "axis_name is None under pmap"),
        ("batch", "no pmap or shard_map"),
    ]:
        with refused(f"{message}.*pass 'data'"):
            as_map(way, functools.partial(trainer.step, axis_name=name), None, 0, 0)(
                trainer.start(), *data
            )


@pytest.mark.parametrize("way", MAPS)
def test_independent_chips_train_as_they_would_alone(way):
    def final(key):
        trainer = Trainer("linen", "sgd", NOISY, trainers.optimizer("sgd", key=key))
        return trainer.step(trainer.start(key), *batch(0), axis_name=())[0][0]

    found, alone = trainers.arrays(as_map(way, final, 0)(keys(2))), jax.jit(final)(keys(2)[1])
    assert_close([a[1] for a in found], trainers.arrays(alone))
    assert not np.allclose(*found[-1])


@pytest.mark.parametrize("way", MAPS)
def test_independent_chips_share_no_range_and_keep_their_own_noise(way):
    tile = NOISY.replace(input_range=ja.InputRange(warm_up=5))
    model = ja.nnx.AnalogLinear(8, 8, tile=tile, rngs=nnx.Rngs(0))
    x = np.stack([normal(0, 4, 8), 9 * normal(1, 4, 8)])

    def read(model, x):
        with ja.independent_chips():
            return (model := nnx.clone(model))(x), model.input_range[...]

    found = as_map(way, read, None, 0)(model, x)
    assert_close([a[1] for a in trainers.arrays(found)], list(read(model, x[1])))


def test_a_sweep_is_the_same_on_any_devices():
    model = ja.nnx.AnalogLinear(8, 8, tile=NOISY, rngs=nnx.Rngs(0))
    model.eval()

    def swept(devices):
        options = {"chips": 11, "seconds": [1, 1e4], "data": batch(0)[:1], "progress": False}
        metric = lambda chip, x: chip(x).std()  # noqa: E731
        return ja.sweep(
            metric, model, ja.presets.pcm_memory, key=KEY, devices=devices, **options
        ).samples

    assert_close(swept(None), swept(jax.devices()[:1]))
    with refused(r"devices\[0\] is 0; use a JAX device"):
        swept([0])


def test_a_bare_tile_is_not_updated_by_each_replica_alone():
    state = ja.tile.init(KEY, jnp.zeros((8, 8)), device=trainers.DEVICE)
    x, d = (a.reshape(2, -1, 8) for a in batch(0))

    def update(state, x, d, **options):
        return ja.tile.update(KEY, state, x, d, learning_rate=0.1, **options).weights

    with refused("axis_name is None under pmap"):
        as_map("pmap", update, None, 0, 0)(state, x, d)
    for way in MAPS:
        found = as_map(way, functools.partial(update, axis_name="data"), None, 0, 0)(state, x, d)
        assert_close(np.asarray(found)[1], update(state, *batch(0)))

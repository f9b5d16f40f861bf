import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import KEY, assert_close, assert_uncorrelated, normal, refused, running_sums

import jaxanalog as ja

TILE = ja.presets.training_tile
NOISE = ja.TileConfig(forward=ja.IO(out_noise=1), backward=ja.IO(out_noise=1))
STEP = 2.0**-7


def pulsed(model, rate=0.1, device=ja.presets.gokmen_vlasov):
    return nnx.Optimizer(model, ja.optim.sgd(rate, device, key=KEY), wrt=nnx.Param)


def test_a_model_starts_with_its_twins_parameters():
    def build(linear, conv, **tile):
        rngs = nnx.Rngs(0)
        options = {"rngs": rngs, "kernel_metadata": {"note": "kept"}, **tile}
        return nnx.Sequential(conv(2, 3, (3, 3), **options), linear(3, 4, **options))

    analog = build(ja.nnx.AnalogLinear, ja.nnx.AnalogConv, tile=TILE)
    digital = build(nnx.Linear, nnx.Conv)
    chex.assert_trees_all_equal(
        *(nnx.to_pure_dict(nnx.state(m, nnx.Param)) for m in (analog, digital))
    )
    assert analog.layers[1].kernel.note == "kept"
    nnx.update(analog, nnx.state(digital))
    assert ja.optim.labels(nnx.state(analog, nnx.Param))["layers"][1]["kernel"] == "analog"


@pytest.mark.parametrize(
    "streams", [{"default": 0}, {"params": 0, "noise": 1}, {"default": 0, "params": 1}]
)
def test_noise_is_independent_between_layers_calls_steps_and_passes(streams):
    rngs, x = nnx.Rngs(**streams), jnp.zeros((50, 40))
    options = {"tile": NOISE, "rngs": rngs, "kernel_init": nnx.initializers.zeros}
    first, second = (ja.nnx.AnalogLinear(40, 40, **options) for _ in range(2))
    first.eval()
    call = nnx.jit(lambda layer: layer(x))
    scan = nnx.scan(lambda layer: (layer, layer(x)), in_axes=nnx.Carry, length=2)
    backward = ja.nnx.grad(lambda layer, x: layer(x).sum(), argnums=1)
    samples = [first(x), second(x), call(first), call(first), *scan(first)[1]]
    assert_uncorrelated(*samples, backward(first, x), backward(first, x), first(x))
    np.testing.assert_array_equal(first(x, rngs=nnx.Rngs(3)), second(x, rngs=nnx.Rngs(3)))


def test_convolutions_split_by_position_then_channel_and_by_group():
    tile = ja.TileConfig(forward=ja.IO(adc_bound=1), max_inputs=2)
    conv = ja.nnx.AnalogConv(
        4, 2, 2, padding="VALID", feature_group_count=2, tile=tile, rngs=nnx.Rngs(0)
    )
    conv.kernel[...] = jnp.ones((2, 2, 2))
    x = jnp.array([[3, 4, 3, -2.5], [-0.25, -0.25, 0.5, 0.25]])
    np.testing.assert_array_equal(conv(x), [[1 - 0.5, 0.5 + 0.75]])


@pytest.mark.parametrize("analog", [False, True])
def test_the_bias_is_digital_unless_asked(analog):
    tile = ja.TileConfig(forward=ja.IO(adc_bound=1), max_inputs=2, analog_bias=analog)
    layer = ja.nnx.AnalogLinear(3, 1, tile=tile, rngs=nnx.Rngs(0))
    layer.kernel[...], layer.bias[...] = jnp.full((3, 1), 0.25), jnp.array([3.0])
    assert layer(jnp.ones(3)) == (0.5 + 1 if analog else 0.75 + 3)

    optimizer = pulsed(layer, 2 * STEP, ja.devices.ConstantStep(step=STEP))
    optimizer.update(layer, ja.nnx.grad(lambda layer: layer(jnp.ones(3)).sum())(layer))
    assert layer.bias[...] == (1 if analog else 3) - 2 * STEP
    assert (layer.kernel[...] == 0.25 - 2 * STEP).all()


def test_a_grouped_masked_convolution_trains_at_several_image_sizes():
    mask = jnp.asarray(normal(0, 2, 2, 2, 6) > -0.5)
    tile = ja.TileConfig(max_inputs=3, max_outputs=2)
    conv = ja.nnx.AnalogConv(
        4, 6, (2, 2), feature_group_count=2, mask=mask, tile=tile, rngs=nnx.Rngs(0)
    )
    # With signs for inputs and errors, and a rate of one step, the pulses are certain.
    images = [np.sign(normal(n, 2, n, n, 4)) for n in (3, 5)]

    def loss(conv):
        return sum((conv(x) * np.sign(normal(1, *x.shape[:-1], 6))).sum() for x in images)

    before, expected = conv.kernel[...], nnx.grad(loss)(conv)["kernel"][...]
    grads = nnx.jit(ja.nnx.grad(loss))(conv)
    assert ja.traces.get(grads, "kernel").n_rows == 2 * 9 + 2 * 25
    pulsed(conv, STEP, ja.devices.ConstantStep(step=STEP, w_min=-9, w_max=9)).update(conv, grads)
    assert_close(conv.kernel[...] - before, -STEP * expected)
    assert (conv.kernel[...] == before)[~mask].all()


def test_gradients_and_side_effects_are_those_of_nnx():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first = self.shared = ja.nnx.AnalogLinear(3, 3, tile=TILE, rngs=rngs)
            self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            y = self.shared(self.drop(self.norm(self.first(x))))
            self.seen = nnx.Intermediate(y)
            return y

    def loss(scale, models, x):
        y = models["m"](x)
        return scale * jnp.sin(y).sum(), y

    def run(value_and_grad, argnums):
        model = Model(nnx.Rngs(0))
        result = value_and_grad(argnums=argnums, has_aux=True)(loss)(
            2.0, {"m": model}, x=normal(0, 5, 3)
        )
        return ja.traces.dense(result), nnx.state(model, nnx.Not(nnx.RngKey))

    for argnums in (1, (0, nnx.DiffState(1, ja.nnx.AnalogParam))):
        assert_close(run(ja.nnx.value_and_grad, argnums), run(nnx.value_and_grad, argnums))


def test_a_recurrent_network_trains_in_memory_and_compiles_once():
    class Recurrent(nnx.Module):
        def __init__(self, rngs):
            self.cell = ja.nnx.AnalogLinear(9, 8, tile=TILE, rngs=rngs)
            self.head = nnx.Linear(8, 1, rngs=rngs)

        def __call__(self, xs):
            @nnx.scan(in_axes=(nnx.Carry, 0))
            def step(carry, x):
                cell, h = carry
                h = jnp.tanh(cell(jnp.concatenate([x, h], -1)))
                return (cell, h), h

            return self.head(step((self.cell, jnp.zeros((xs.shape[1], 8))), xs)[1][-1])

    model = Recurrent(nnx.Rngs(0))
    tx = ja.optim.sgd(0.2, ja.presets.gokmen_vlasov, key=KEY, digital=optax.set_to_zero())
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    model = ja.optim.settle(model, optimizer.opt_state)

    @nnx.jit(donate_argnums=(0, 1))
    @chex.assert_max_traces(n=1)
    def step(model, optimizer, xs, y):
        loss, grads = ja.nnx.value_and_grad(lambda model: ((model(xs) - y) ** 2).mean())(model)
        assert ja.traces.get(grads, "cell/kernel").n_rows == 4 * 32
        optimizer.update(model, grads)
        return loss

    for seed in range(300):
        step(model, optimizer, *running_sums(seed))
    model.cell.tile = ja.TileConfig()  # Judge the weights, without the read noise.
    xs, y = running_sums(300)
    assert ((model(xs) - y) ** 2).mean() < 0.2 * y.var()


def test_settle_keeps_shared_kernels_shared_and_its_argument_unchanged():
    options = {"kernel_init": nnx.initializers.constant(3), "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(*(ja.nnx.AnalogLinear(2, 2, **options) for _ in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    first, second = ja.optim.settle(
        model, pulsed(model, device=ja.devices.SoftBounds()).opt_state
    ).layers
    assert first.kernel is second.kernel
    assert (second.kernel[...] == 1).all()
    assert (model.layers[1].kernel[...] == 3).all()
    assert first.bias is not model.layers[0].bias


def test_optax_recipes():
    model = ja.nnx.AnalogLinear(3, 2, rngs=nnx.Rngs(0))
    before = model.kernel[...]

    def loss(model):
        return model(jnp.ones(3)).sum()

    nnx.Optimizer(model, optax.adam(0.25), wrt=nnx.Param).update(model, nnx.grad(loss)(model))
    dense = optax.chain(ja.optim.to_dense(), optax.adam(0.25))
    nnx.Optimizer(model, dense, wrt=nnx.Param).update(model, ja.nnx.grad(loss)(model))
    sgd = ja.optim.sgd(STEP, ja.devices.ConstantStep(step=STEP, w_min=-9, w_max=9), key=KEY)
    both = optax.partition({"analog": sgd, "digital": optax.adam(0.25)}, ja.optim.labels)
    nnx.Optimizer(model, both, wrt=nnx.Param).update(model, ja.nnx.grad(loss)(model))
    assert_close(model.kernel[...], before - 0.5 - STEP)
    assert_close(model.bias[...], jnp.full(2, -0.75))


def test_layers_stacked_by_vmap_train_under_scan():
    @nnx.split_rngs(splits=2)
    @nnx.vmap
    def build(rngs):
        return ja.nnx.AnalogLinear(
            30, 30, tile=NOISE, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    stack = build(nnx.Rngs(0))
    run = nnx.scan(lambda x, layer: (x, layer(x)), in_axes=(nnx.Carry, 0))
    assert_uncorrelated(*run(jnp.zeros((30, 30)), stack)[1])
    grads = ja.nnx.grad(lambda stack: jnp.subtract(*run(jnp.ones(30), stack)[1]).sum())(stack)
    pulsed(stack, STEP, ja.devices.ConstantStep(step=STEP)).update(stack, grads)
    assert [set(np.ravel(w)) for w in stack.kernel[...]] == [{-STEP}, {STEP}]


def test_output_type_and_sharding():
    options = {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32, "use_bias": False}
    layer = ja.nnx.AnalogLinear(3, 2, **options, rngs=nnx.Rngs(0))
    mesh = jax.make_mesh((1,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    with jax.set_mesh(mesh):
        y = layer(jnp.ones((4, 3)), out_sharding=sharding)
    assert (y.dtype, y.sharding.spec[0]) == (jnp.float32, "data")


def test_bad_use():
    rngs = nnx.Rngs(0)
    linear = ja.nnx.AnalogLinear(4, 2, tile=TILE, rngs=rngs)
    conv = ja.nnx.AnalogConv(4, 2, (3, 3), padding="VALID", rngs=rngs)
    linear(jnp.ones((2, 4)))
    conv(jnp.ones((1, 5, 5, 4)))
    for shape in [(4, 2), (8,), ()]:
        with refused(r"this layer takes \[..., 4\]"):
            linear(jnp.ones(shape))
    for shape in [(1, 4, 5, 5), (5, 4)]:
        with refused(r"this layer takes \[..., size, size, 4\]"):
            conv(jnp.ones(shape))
    with refused("use larger inputs"):
        conv(jnp.ones((1, 2, 5, 4)))
    with refused(r"RNG stream 'noise'.*nnx.Rngs\(params=0, noise=1\)"):
        ja.nnx.AnalogLinear(4, 2, tile=TILE, rngs=nnx.Rngs(params=0))
    with refused("in NNX ja.nnx.value_and_grad"):
        pulsed(linear).update(linear, nnx.grad(lambda m: m(jnp.ones(4)).sum())(linear))
    with refused("same noise at every step; use ja.nnx.value_and_grad"):
        ja.grad(lambda m: m(jnp.ones(4)).sum())(linear)
    with refused("use ja.TileConfig"):
        ja.nnx.AnalogLinear(4, 2, tile=ja.IO(), rngs=rngs)
    with refused("dot_general is given"):
        ja.nnx.AnalogLinear(4, 2, dot_general=print, rngs=rngs)
    for options, message in [
        ({"feature_group_count": 3}, "divides both"),
        ({"feature_group_count": 0}, "feature_group_count is 0"),
        ({"padding": "SAEM"}, "did you mean 'SAME'"),
        ({"padding": "CAUSAL"}, "use it on one"),
        ({"padding": [(1, 1)]}, r"2 \(low, high\) pairs"),
        ({"strides": (1, 1, 1)}, "give one number, or 2"),
        ({"input_dilation": 2}, "give the padding as numbers"),
        ({"mask": jnp.ones(3)}, "use the kernel's"),
    ]:
        with refused(message):
            ja.nnx.AnalogConv(4, 2, (3, 3), **options, rngs=rngs)(jnp.ones((1, 5, 5, 4)))

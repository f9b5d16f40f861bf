"""What optax's own transformations and `jax.tree.map` may do around the analog optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import KEY, assert_close, normal, refused

import jaxanalog as ja

DEVICE, X = ja.devices.ConstantStep(step=0.01, w_min=-5, w_max=5), normal(0, 2, 16, 8)
SCALED = ja.TileConfig(
    weight_scaling=ja.WeightScaling(), out_scale="column", input_range=ja.InputRange(learned=True)
)
ADAMW, L2 = optax.adamw(0.1, weight_decay=0.5), optax.add_decayed_weights(0.5)
NAMES = ("weight_scale", "out_scale", "input_range")


def linear(tile=ja.TileConfig()):  # noqa: B008
    return ja.nnx.AnalogLinear(8, 4, tile=tile, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))


def traces(model, x=X[0]):
    return ja.nnx.grad(lambda model: jnp.mean((model(x) - 2) ** 2))(model)


@pytest.mark.parametrize(
    ("tx", "spared"),
    [
        (ja.optim.hardware_aware(ADAMW, remap=False), NAMES),
        (ja.optim.hardware_aware(optax.chain(L2, optax.adam(0.1)), remap=False), NAMES),
        (ja.optim.sgd(0.1, DEVICE, key=KEY, digital=ADAMW), NAMES),
        (ja.optim.mixed_precision(ADAMW, DEVICE, key=KEY), NAMES),
        (optax.chain(ja.optim.to_dense(), ADAMW), NAMES[:1]),
    ],
    ids=["adamw", "l2", "digital", "mixed_precision", "plain"],
)
def test_weight_decay_spares_ranges_and_scales(tx, spared):
    model = ja.models.remap(linear(SCALED))
    before, optimizer = nnx.clone(model), nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda m, optimizer: optimizer.update(m, ja.traces.empty(traces(m))))(model, optimizer)
    assert (model.bias[...] < 0.96).all()
    for name in spared:
        assert_close(getattr(model, name)[...], getattr(before, name)[...])


@pytest.mark.parametrize("inner", [optax.adam(0.01), optax.contrib.schedule_free_sgd(0.01)])
def test_sparing_changes_no_optimizer_that_has_no_decay(inner):
    def trained(tx):
        model = linear(SCALED)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda m, optimizer: optimizer.update(m, ja.traces.dense(traces(m))))
        for _ in range(4):
            step(model, optimizer)
        return model.out_scale[...], model.input_range[...]

    assert_close(trained(ja.optim.hardware_aware(inner)), trained(inner))


def test_weight_scales_can_still_be_loaded():
    model = ja.models.remap(linear(SCALED))
    nnx.update(model, {"weight_scale": (halved := model.weight_scale[...] / 2)})
    assert_close(model.weight_scale[...], halved)


def step(tx, model, jit):
    update = jit(lambda model, optimizer: optimizer.update(model, traces(model)))
    return update(model, nnx.Optimizer(model, tx, wrt=nnx.Param))


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f], ids=["compiled", "eager"])
def test_nothing_alters_what_the_devices_did_or_computes_on_traces(jit):
    pulsed = ja.optim.sgd(0.1, DEVICE, key=KEY)
    own = ja.optim.clip_by_global_norm(0.01), ja.optim.to_dense()
    for after in (optax.scale(0.37), L2, optax.clip_by_global_norm(1.0), optax.ema(0.9), *own):
        with pytest.raises((TypeError, ValueError), match="end the chain with the in-memory"):
            step(optax.chain(pulsed, after), linear(), jit)
    with pytest.raises(TypeError, match=r"use ja\.traces\.join, scale or clip_by_global_norm"):
        step(optax.chain(optax.clip_by_global_norm(1.0), pulsed), linear(), jit)

    model = linear()
    updates = step(optax.chain(pulsed, optax.identity()), model, jit)
    moved = model.kernel[...] - linear().kernel[...]
    assert moved.any()
    assert_close(moved, 0.01 * np.round(moved / 0.01))
    assert_close(
        (np.asarray(updates["kernel"]), ja.traces.dense(updates)["kernel"]), (moved, moved)
    )


def on_floats(function, *trees):
    def one(*leaves):
        return function(*leaves) if jnp.issubdtype(leaves[0].dtype, jnp.floating) else leaves[0]

    return ja.traces.get(jax.tree.map(one, *trees), "kernel").dense()


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["compiled", "eager"])
def test_scaling_a_traces_floats_scales_its_gradient(jit):
    grads = traces(linear(SCALED))
    gradient = ja.traces.get(grads, "kernel").dense()
    for factor in (0.37, -2, 0):
        found = jit(lambda grads, factor=factor: on_floats(lambda a: factor * a, grads))(grads)
        assert_close(found, factor * gradient)
    assert_close(jit(lambda grads: on_floats(jnp.add, grads, grads))(grads), 2 * gradient)


@pytest.mark.parametrize(
    "function",
    [
        jnp.add,
        lambda a, b: (a + b) / 2,
        lambda a, b: a.clip(-3, 3),
        lambda a, b: a * a,
        lambda a, b: a / 2 if a.ndim > 1 else a,
        lambda a, b: a.clip(-3, 3) if a.ndim else a,
        lambda a, b: jnp.where(abs(a) < 0.05, 0, a),
    ],
)
def test_any_other_map_over_a_traces_floats_is_refused_or_under_jit_gives_nan(function):
    both = [traces(linear(), x) for x in X]
    with refused("a map over a trace's floats has spoilt it"):
        on_floats(function, *both)
    assert np.isnan(jax.jit(on_floats, static_argnums=0)(function, *both)).all()


def test_a_step_that_rounding_would_lose_is_refused():
    tiny, w = ja.devices.ConstantStep(step=1e-8), jnp.full((2, 2), 0.5)
    with refused("step is 1e-08, which float32 rounds away on a weight of 1; use 1.9e-06"):
        ja.tile.init(KEY, w, device=tiny)
    with refused("step is 1e-08"):
        ja.optim.ttv2(0.1, DEVICE, fast_device=tiny, key=KEY).init(ja.tile.init(None, w))
    with refused("step is 0.001, which float32 rounds away on a weight of 5000"):
        ja.tile.init(KEY, 1e4 * w, device=tiny.replace(step=1e-3, w_max=1e4))
    narrow = ja.tile.init(KEY, 1e-4 * w, device=tiny.replace(w_min=-1e-4, w_max=1e-4))
    moved = ja.tile.update(KEY, narrow, jnp.ones(2), -jnp.ones(2), 1e-8).weights - narrow.weights
    np.testing.assert_allclose(moved, 1e-8, rtol=0.001)


def test_settings_of_pulses_that_only_ideal_devices_get_are_refused():
    ideal, short = ja.devices.Ideal(), ja.Pulses(max_length=2)
    with refused("pulses is Pulses.max_length=2., but an Ideal device"):
        ja.optim.sgd(0.1, ideal, key=KEY, pulses=short)
    with refused("transfer_pulses is .* but an Ideal device"):
        ja.optim.tiki_taka(0.1, ideal, fast_device=DEVICE, key=KEY, transfer_pulses=short)
    with refused("pulses is .* but an Ideal device"):
        ja.tile.update(KEY, ja.tile.init(KEY, X[0], device=ideal), X[0, :, 0], X[0, 0], 0.1, short)
    ja.optim.tiki_taka(0.1, ideal, fast_device=DEVICE, key=KEY, pulses=short)
    ja.optim.ttv2(0.1, ideal, key=KEY, pulses=short)  # Its rate follows from the length.
    config = {"class": "SingleRPUConfig", "device": {"class": "IdealDevice"}}
    config["update"] = {"class": "UpdateParameters", "desired_bl": 2}
    assert "pulses" not in ja.aihwkit.from_dict(config).settings

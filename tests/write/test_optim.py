import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KEY, assert_close, assert_uncorrelated, keys, normal, refused

import jaxanalog as ja

STEP = 2.0**-7
EXACT = ja.devices.ConstantStep(step=STEP)
ZEROS = np.zeros((40, 30), "f")
PARAMS = {"a": ja.tile.init(None, ZEROS), "b": ja.tile.init(None, ZEROS), "bias": jnp.zeros(3)}


def loss(params, x):
    """With inputs of 1, every gradient is 1, and a rate of whole steps has no pulse noise."""
    return sum(ja.tile.mvm(None, params[name], x).sum() for name in "ab") + params["bias"].sum()


GRADS = ja.grad(loss)(PARAMS, jnp.ones(40))


def train(tx, steps=1, params=PARAMS, grads=GRADS):
    @jax.jit
    def step(params, state):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def sgd(rate=2 * STEP, device=EXACT, key=KEY, **options):
    return ja.optim.sgd(rate, device, key=key, **options)


def own(state, path):
    return state.hidden[path].fixed["only"]["only"]


def values(params):
    return [*np.unique(params["a"].weights), *np.unique(params["b"].weights), params["bias"][0]]


def test_a_schedule_drives_both_the_pulses_and_the_digital_parameters():
    params, state = train(sgd(lambda count: STEP * (count + 1)), steps=3)
    assert values(params) == [-6 * STEP] * 3
    assert state.count == 3


def test_injected_hyperparameters():
    tx = optax.inject_hyperparams(ja.optim.sgd)(2 * STEP, EXACT, key=KEY)
    state = tx.init(PARAMS)
    state.hyperparams["learning_rate"] *= 2
    assert values(jax.jit(tx.update)(GRADS, state, PARAMS)[0]) == [-4 * STEP] * 3


def test_digital_parameters_can_have_their_own_optimizer():
    params, _ = train(sgd(digital=optax.adam(0.5)))
    assert_close(values(params), [-2 * STEP, -2 * STEP, -0.5])


def test_layers_can_differ_in_device_or_be_frozen_or_trained_digitally():
    adam = optax.chain(ja.optim.to_dense(), optax.adam(0.5))
    tx = optax.partition({"analog": sgd(), "digital": optax.set_to_zero()}, ja.optim.labels)
    assert values(train(tx)[0]) == [-2 * STEP, -2 * STEP, 0]

    def by_name(tree):
        return ja.optim.labels(tree, lambda path: "b" if path.startswith("b/") else "rest")

    bounded = sgd(device=EXACT.replace(w_min=-STEP))
    for other, expected in [(bounded, -STEP), (adam, -0.5)]:
        params, _ = train(optax.partition({"rest": sgd(), "b": other}, by_name))
        assert_close(values(params), [-2 * STEP, expected, -2 * STEP])
    frozen = optax.chain(ja.optim.to_dense(), optax.set_to_zero())
    assert values(train(optax.partition({"rest": sgd(), "b": frozen}, by_name))[0])[1] == 0


def test_clipping_in_a_chain():
    half = float(ja.traces.global_norm(GRADS)) / 2
    params, _ = train(optax.chain(ja.optim.clip_by_global_norm(half), sgd()))
    assert params["a"].weights.mean() == pytest.approx(-STEP, rel=1e-2)
    assert params["bias"][0] == pytest.approx(-STEP)


def test_pulses_and_devices_differ_between_layers_steps_and_keys():
    device = ja.presets.gokmen_vlasov
    tx = sgd(2 * device.step, device)
    (one, state), (two, _) = train(tx), train(tx, 2)
    other, other_state = train(sgd(2 * device.step, device, keys(1)[0]))
    chips = [own(state, "a/kernel"), own(state, "b/kernel"), own(other_state, "a/kernel")]
    assert_uncorrelated(*(cells["step_down"] for cells in chips))
    moves = [
        one["a"].weights,
        one["b"].weights,
        other["a"].weights,
        two["a"].weights - one["a"].weights,
    ]
    noise = [move + 2 * c["step_down"] for move, c in zip(moves, [*chips, chips[0]], strict=True)]
    assert_uncorrelated(*noise)
    jax.tree.map(np.testing.assert_array_equal, train(tx), (one, state))


def test_device_key_holds_the_chip_while_the_pulses_vary():
    def run(key):
        tx = sgd(0.01, ja.presets.gokmen_vlasov, key, device_key=KEY)
        state = tx.init(PARAMS)
        return tx.update(GRADS, state, PARAMS)[0]["a"].weights, own(state, "a/kernel")["w_max"]

    updates, bounds = jax.jit(jax.vmap(run))(keys(2))
    np.testing.assert_array_equal(*bounds)
    assert (updates[0] != updates[1]).mean() > 0.9


def test_settle_writes_the_weights_as_the_first_update_would():
    device = ja.presets.gokmen_vlasov.replace(stuck_fraction=0.1)
    params = PARAMS | {"a": ja.tile.init(None, normal(0, 40, 30))}
    tx = optax.chain(ja.optim.clip_by_global_norm(1), sgd(device=device))
    stepped, state = train(tx, params=params, grads=ja.traces.empty(GRADS))
    settled, cells = ja.optim.settle(params, state), own(state[1], "a/kernel")
    expected = np.clip(params["a"].weights, cells["w_min"], cells["w_max"])
    np.testing.assert_array_equal(settled["a"].weights, expected)
    assert_close(stepped, settled, 1e-6)


def test_stacked_layers_get_their_own_rows_and_pulses():
    stack = jax.vmap(lambda w: ja.tile.init(None, w))(np.stack([ZEROS] * 3))
    x = jnp.array([1.0, 1.0, -1.0])[:, None] * jnp.ones((3, 40))
    grads = ja.grad(lambda s: jax.vmap(ja.tile.mvm, (None, 0, 0))(None, s, x).sum())(stack)
    w = train(sgd(device=EXACT.replace(cycle_noise=0.1)), params=stack, grads=grads)[0].weights
    np.testing.assert_allclose(w.mean((1, 2)) / STEP, [-2, -2, 2], atol=0.02)
    assert_uncorrelated(*w)


def test_indirect_gradient_is_applied_exactly():
    def penalised(params):
        return loss(params, jnp.ones(40)) + 0.3 * params["a"].weights.sum()

    params, _ = train(sgd(), grads=ja.grad(penalised, indirect="digital")(PARAMS))
    assert_close(values(params), [-2.6 * STEP, -2 * STEP, -2 * STEP], 1e-7)


def test_leaves_without_a_gradient_are_left_alone():
    extras = {"count": jnp.int32(2**30 + 1), "on": jnp.array([True, False]), "key": KEY}
    params = PARAMS | extras
    grads = ja.grad(loss)(params, jnp.ones(40))
    new, _ = train(sgd(digital=optax.adam(1.0)), params=params, grads=grads)
    assert all((new[name] == value).all() for name, value in extras.items())

    params = PARAMS | {"count": jnp.int32(7)}
    tx = optax.chain(ja.optim.to_dense(), optax.sgd(1.0))
    assert train(tx, params=params, grads=ja.grad(loss)(params, jnp.ones(40)))[0]["count"] == 7


def test_a_bad_gradient_shows_in_its_layer_and_stays():
    bad = ja.Trace.from_rows(np.ones((1, 40)), np.full((1, 30), np.inf))
    params, _ = train(sgd(), grads=ja.traces.replace(GRADS, "a/kernel", bad))
    assert np.isnan(train(sgd(), params=params)[0]["a"].weights).all()
    assert np.isfinite(params["b"].weights).all()


def test_an_infinite_indirect_gradient_is_not_clipped_away():
    grads = ja.grad(lambda p: jnp.sqrt(p["a"].weights).sum(), indirect="digital")(PARAMS)
    assert np.isnan(train(sgd(), grads=grads)[0]["a"].weights).all()


def test_bad_use():
    tx = sgd()
    state = tx.init(PARAMS)
    with refused("a/kernel has a plain gradient.*use ja.value_and_grad"):
        tx.update(jax.grad(loss)(PARAMS, jnp.ones(40)), state, PARAMS)
    with refused("params is None"):
        tx.update(GRADS, state)
    with refused("join_stacked"):
        tx.update(jax.vmap(ja.grad(loss), (None, 0))(PARAMS, jnp.ones((2, 40))), state, PARAMS)
    with refused("the gradients lack a/kernel"):
        tx.update({"params": GRADS}, state, PARAMS)
    with refused("no analog parameter"):
        tx.init({"w": ZEROS})
    with refused("a/kernel has dtype bfloat16.*keep it in float32"):
        tx.init(jax.tree.map(lambda a: a.astype(jnp.bfloat16), PARAMS))
    with refused("learning_rate is -1"):
        sgd(-1)
    with refused("use a device"):
        sgd(device=ja.presets.training_tile)
    with refused("key is 0; use one PRNG key"):
        sgd(key=0)
    with refused("digital is"):
        sgd(digital=optax.adam)
    with refused("holds no devices"):
        ja.optim.settle(PARAMS, optax.adam(1).init(PARAMS))
    with refused("params lacks a/kernel"):
        ja.optim.settle({"params": PARAMS}, state)


def test_the_state_of_other_devices_is_refused():
    params = ja.tile.init(None, np.zeros((2, 2), "f"))
    fine, coarse = (ja.optim.sgd(1, ja.devices.SoftBounds(step=s), key=KEY) for s in (0.01, 0.1))
    grads = ja.grad(lambda p: ja.tile.mvm(None, p, np.ones(2)).sum())(params)
    with refused("for other devices"):
        coarse.update(grads, fine.init(params), params)

"""Many layers of one shape are compiled sooner, and give what they give one by one."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from support import KEY, assert_close, normal

import jaxanalog as ja
from jaxanalog._src.base.jax import repeats, shared_calls

X, DEPTH = normal(0, 3, 4), 12
NOISY = ja.TileConfig(forward=ja.IO(out_noise=0.1), backward=ja.IO(out_noise=0.1))


def test_layers_past_the_loss_get_no_rows_and_a_rule_may_close_over_a_value():
    """A scan over the layers would read zeros backward through the unused ones, with noise."""

    def loss(tiles, x):
        states, mask = [x], jnp.float32(x > 0)
        for tile in tiles:
            states.append(jnp.tanh(ja.tile.mvm(KEY, tile, states[-1])))
        gate = jax.custom_vjp(lambda h: h)
        gate.defvjp(lambda h: (h, None), lambda _, d: (d * mask,))
        return gate(states[3]).sum()

    tiles = [ja.tile.init(KEY, normal(i, 4, 4), NOISY) for i in range(6)]
    grads = jax.jit(ja.grad(loss))(tiles, X)
    assert [tile.kernel.n_rows for tile in grads] == [3, 3, 3, 0, 0, 0]


def test_kernels_of_one_shape_share_an_update_that_gives_the_same(monkeypatch):
    tx = ja.optim.sgd(0.1, ja.presets.gokmen_vlasov, key=KEY)

    def stepped(depth):
        digital = nn.Sequential([part for _ in range(depth) for part in (nn.Dense(4), nn.tanh)])
        model, variables = ja.linen.convert(digital, NOISY, digital.init(KEY, X), X)

        def step(params, state):
            def loss(params):
                return model.apply(variables | {"params": params}, X, rngs={"noise": KEY}).sum()

            return jax.tree.leaves(
                ja.traces.dense(tx.update(ja.grad(loss)(params), state, params)[0])
            )

        arguments = variables["params"], tx.init(variables["params"])
        return jax.jit(step).lower(*arguments), arguments

    def calls(program):
        return program.as_text().count("call @update")

    program, arguments = stepped(5)
    assert calls(program) == calls(stepped(10)[0])
    monkeypatch.setattr(shared_calls, "_FEWEST", 1000)
    apart = stepped(5)[0]
    assert calls(apart) == 5 * calls(program) > 0
    assert_close(program.compile()(*arguments), apart.compile()(*arguments))


def shifted(slope):
    """Return the identity, with a derivative of its own."""
    f = jax.custom_jvp(lambda h: h)
    f.defjvp(lambda h, t: (f(*h), slope * t[0]))
    return f


def plain(read, x):
    for i in range(DEPTH):
        x = x + jax.nn.relu(read(i, x)) / (i + 1)
    return x


def with_skips(read, x):
    """Its second half uses the first half's results in reverse, as a U-Net does."""
    states = [x]
    for i in range(DEPTH):
        skip = states[DEPTH - 1 - i] if i >= DEPTH // 2 else 0
        states.append(jnp.tanh(read(i, states[-1] + skip)))
    return states[-1] + states[3]


def two_back(read, x):
    states = [x, -x]
    for i in range(DEPTH):
        states.append(jnp.tanh(read(i, states[-1])) + (states[-2] if i % 2 else states[-1]) / 2)
    return states[-1]


def tied(read, x):
    for i in range(DEPTH):
        x = jnp.tanh(read(i, x) + read(0, x))
    return x


def partly_used(read, x):
    states = [x]
    for i in range(DEPTH):
        states.append(jnp.tanh(read(i, states[-1])))
    return states[-3]


def own_slopes(read, x):
    for i in range(DEPTH):
        x = jnp.tanh(shifted(1 + i / 8)(read(i, x)))
    return x


def unlike_inside(read, x):
    """The blocks differ only by a number inside a call."""
    for i in range(DEPTH):
        x = jax.jit(lambda h, i=i: jnp.tanh(h * (1 + (i == DEPTH - 2))))(read(i, x))
    return x


def loss_of(network):
    def loss(tiles, x):
        y = network(lambda i, h: ja.tile.mvm(jax.random.fold_in(KEY, i), tiles[i], h), x)
        return (y**2).mean(), {"outputs": y, "name": 3}

    return loss


def tiles_of(depth=DEPTH):
    return [ja.tile.init(KEY, normal(i, 4, 4) / 2, NOISY) for i in range(depth)]


def reads_in(program):
    return program.as_text().count("call @forward") + program.as_text().count("call @analog_prod")


@pytest.mark.parametrize(
    "network", [plain, with_skips, two_back, tied, partly_used, own_slopes, unlike_inside]
)
def test_rolled_blocks_give_the_rows_and_gradients_of_unrolled_ones(network, monkeypatch):
    def lowered():
        def both(tiles, x):
            result, (traces, d_x) = ja.value_and_grad(loss_of(network), (0, 1), True)(tiles, x)
            return result, [tile.kernel.n_rows for tile in traces], ja.traces.dense(traces), d_x

        return jax.jit(both).lower(tiles_of(), X)

    rolled = lowered()
    monkeypatch.setattr(repeats, "FEWEST", 1000)
    unrolled = lowered()
    assert reads_in(rolled) < reads_in(unrolled)
    assert_close(*(program.compile()(tiles_of(), X) for program in (rolled, unrolled)))


def test_a_derivative_of_rolled_gradients_follows_each_layer_s_own_rule():
    """The layers compute the same, so only the rules tell them apart."""
    kernels = [normal(i, 4, 4) / 2 for i in range(DEPTH)]
    layer = jax.jit(lambda h, w: functools.reduce(lambda h, _: jnp.sin(h), range(60), h @ w))

    def loss(kernels, x):
        return own_slopes(lambda i, h: layer(h, kernels[i]), x).sum()

    def penalty(grad, x):
        return sum(jnp.sum(g**2) for g in grad(loss)(kernels, x))

    assert jax.jit(functools.partial(penalty, ja.grad)).lower(X).as_text().count("while") > 0
    ours, theirs = (jax.grad(jax.jit(functools.partial(penalty, g))) for g in (ja.grad, jax.grad))
    assert_close(ours(X), theirs(X))


def test_under_a_derivative_a_rule_may_close_over_a_value_of_the_loss():
    kernels = [normal(i, 4, 4) / 2 for i in range(DEPTH)]

    def penalty(grad, x, slope):
        def loss(kernels):
            own = shifted(2 * slope)
            return functools.reduce(lambda h, w: jnp.tanh(own(h @ w)), kernels, x).sum()

        return sum(jnp.sum(g**2) for g in grad(loss)(kernels))

    both = (jax.jit(jax.grad(functools.partial(penalty, g))) for g in (ja.grad, jax.grad))
    assert_close(*(one(X, 0.5) for one in both))


def test_the_program_holds_as_many_reads_at_any_depth():
    def loss(tiles, x):
        return functools.reduce(lambda h, tile: jnp.tanh(ja.tile.mvm(KEY, tile, h)), tiles, x).sum()

    few, many = (reads_in(jax.jit(ja.grad(loss)).lower(tiles_of(n), X)) for n in (DEPTH, 3 * DEPTH))
    assert 0 < few == many


def test_an_update_of_stacked_layers_copies_no_stack_for_each_layer():
    tx = ja.optim.sgd(0.1, ja.presets.reram_sb, key=KEY)
    params = jax.vmap(lambda w: ja.tile.init(None, w))(normal(0, 7, 4, 4))

    def step(params, state):
        def loss(params):
            return jax.lax.scan(lambda h, p: (ja.tile.mvm(None, p, h), None), X, params)[0].sum()

        updates, state = tx.update(ja.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    text = jax.jit(step).lower(params, tx.init(params)).compile().as_text()
    in_loops = text.partition("\nENTRY")[0]
    assert "f32[7,4,4]" in in_loops
    assert not re.search(r"= f32\[7,4,4\]\S* copy\(", in_loops)

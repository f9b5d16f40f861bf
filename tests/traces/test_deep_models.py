"""Many layers of one shape are compiled sooner, and give what they give one by one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from support import KEY, assert_close, normal

import jaxanalog as ja
from jaxanalog._src.base.jax import shared_calls

X = normal(0, 3, 4)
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

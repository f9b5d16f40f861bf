"""A deep model's repeated blocks are compiled once, and give what they give one by one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import KEY, assert_close, normal, refused

import jaxanalog as ja
from jaxanalog._src.base.jax import shared_calls
from jaxanalog._src.traces import repeats
from jaxanalog._src.traces.trace import is_trace, rows_of

X = normal(0, 3, 4)
NOISY = ja.TileConfig(forward=ja.IO(out_noise=0.1), backward=ja.IO(out_noise=0.1))


class Deep(nnx.Module):
    """Layers between a stem and a head. `wiring(layers, x)` says how they are used."""

    def __init__(self, wiring, depth, rngs, **options):
        self.stem, self.head = nnx.Linear(4, 5, rngs=rngs), nnx.Linear(5, 2, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(5, 5, rngs=rngs, **options) for _ in range(depth)])
        self.wiring = wiring

    def __call__(self, x):
        return self.head(self.wiring(self.layers, self.stem(x)))


def chain(layers, x):
    for number, layer in enumerate(layers):
        x = x + nnx.relu(layer(x)) / (number + 2)
    return x


def every_output(layers, x):
    outputs, side = [], x
    for layer in layers:
        outputs.append(x := jnp.tanh(layer(x)) * side)
    return jnp.stack(outputs).mean(0)


def long_skips(layers, x):
    outputs = [x, -x, 2 * x]
    for layer in layers:
        outputs.append(layer(outputs[-1]) + outputs[-3])
    return outputs[-1]


def twice(layers, x):
    return chain([*layers, *layers], x)


def own_gradients(layers, x):
    for number, layer in enumerate(layers):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, d, number=number: (d * (number + 1),))
        x = scaled(layer(x))
    return x


def deep(wiring, tile=NOISY, depth=5, **options):
    return ja.nnx.convert(Deep(wiring, depth, nnx.Rngs(0), **options), tile, rngs=nnx.Rngs(1))


def gradients(model, **options):
    """Return the compiled gradients with the model's new state, and the program's reads."""

    def both(model):
        model = nnx.clone(model)
        found = ja.nnx.value_and_grad(lambda model: jnp.sum(model(X) ** 2), **options)(model)
        found = jax.tree.map(lambda a: rows_of(a) if is_trace(a) else a, found, is_leaf=is_trace)
        leaves = jax.tree.leaves((found, model))
        return [a for a in leaves if not jnp.issubdtype(a.dtype, jax.dtypes.prng_key)]

    traced = jax.jit(both).trace(model)
    return traced.lower().compile()(model), traced.lower().as_text().count("call @analog_product")


@pytest.mark.parametrize(
    ("wiring", "is_rolled"),
    [
        (chain, True),
        (every_output, True),
        (long_skips, False),
        (twice, True),
        (own_gradients, False),
    ],
)
def test_rolling_up_changes_no_row_and_no_state(wiring, is_rolled, monkeypatch):
    found, reads = gradients(deep(wiring))
    monkeypatch.setattr(repeats, "_FEWEST", 1000)
    expected, all_reads = gradients(deep(wiring))
    assert_close(found, expected, 1e-4)
    assert (reads < all_reads) == is_rolled


def test_a_frozen_layer_stays_without_weight_noise_and_warm_up(monkeypatch):
    tile = ja.TileConfig(
        weight_noise=ja.WeightNoise(additive=0.3), input_range=ja.InputRange(warm_up=3)
    )
    thawed = nnx.DiffState(0, nnx.All(nnx.Param, nnx.Not(nnx.PathContains(1))))
    found, reads = gradients(deep(chain, tile, 7), argnums=thawed, traces=False)
    monkeypatch.setattr(repeats, "_FEWEST", 1000)
    expected, all_reads = gradients(deep(chain, tile, 7), argnums=thawed, traces=False)
    assert_close(found, expected, 1e-4)
    assert reads < all_reads


def test_a_penalty_on_one_kernel_is_still_refused():
    def loss(model):
        return model(X).sum() + jnp.sum(model.layers[2].kernel[...] ** 2)

    with refused("layers/2/kernel also gets gradient from outside"):
        nnx.jit(ja.nnx.grad(loss))(deep(chain))


def test_a_linen_step_is_as_long_for_a_deeper_model_and_gives_the_same(monkeypatch):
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
        return [program.as_text().count(f"call @{name}") for name in ("analog_product", "update")]

    program, arguments = stepped(5)
    assert calls(program) == calls(stepped(10)[0])
    monkeypatch.setattr(repeats, "_FEWEST", 1000)
    monkeypatch.setattr(shared_calls, "_FEWEST", 1000)
    apart = stepped(5)[0]
    assert calls(apart)[1] == 5 * calls(program)[1] > 0
    assert_close(program.compile()(*arguments), apart.compile()(*arguments))

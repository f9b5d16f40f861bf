"""`ja.grad` must keep the rows of every use, whatever transformation the use is under."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import KEY, assert_close, normal, refused

import jaxanalog as ja
from jaxanalog._src.traces.trace import rows_of

X = jnp.asarray(normal(0, 3, 4, 5))
STATE = ja.tile.init(None, 0.5 * normal(1, 5, 5))
STACK = jax.vmap(lambda w: ja.tile.init(None, w))(0.5 * normal(2, 3, 5, 5))


def layer(state, x):
    return jnp.tanh(ja.tile.mvm(None, state, x))


def scanned(state, x, **options):
    return lax.scan(lambda h, x: (layer(state, h + x), None), x[0], x, **options)[0]


def carried(state, x):
    return lax.fori_loop(0, 3, lambda i, c: (c[0], layer(c[0], c[1] + x[i])), (state, x[0]))[1]


def branched(state, x, flag):
    return lax.cond(flag, lambda s: layer(s, layer(s, x)), lambda s: layer(s, x[::-1]), state)


def sometimes(state, x):
    def body(h, step):
        return lax.cond(step % 2 == 0, lambda: layer(state, h), lambda: 2 * h), None

    return lax.scan(body, x[0], jnp.arange(3))[0]


def through(stack, x):
    return lax.scan(lambda h, state: (layer(state, h), None), x, stack)[0]


def pick(stack, index):
    return jax.tree.map(lambda a: a[index], stack)


# The function, its parameter, and the rows that it holds and that are real, for each kernel.
USES = {
    "once": (layer, STATE, 12, 12),
    "call sites": (lambda s, x: layer(s, layer(s, x)[0]) + layer(s, x[0, 0])[None], STATE, 17, 17),
    "jit": (jax.jit(lambda s, x: jax.jit(layer)(s, layer(s, x))), STATE, 24, 24),
    "remat": (jax.checkpoint(lambda s, x: layer(s, layer(s, x))), STATE, 24, 24),
    "scan": (scanned, STATE, 12, 12),
    "reversed scan": (lambda s, x: scanned(s, x, reverse=True, unroll=2), STATE, 12, 12),
    "around a scan": (lambda s, x: layer(s, scanned(s, layer(s, x))), STATE, 28, 28),
    "nested scans": (lambda s, x: lax.map(lambda x: scanned(s, x), x), STATE, 12, 12),
    "remat in scan": (
        lambda s, x: lax.map(jax.checkpoint(lambda x: layer(s, x)), x),
        STATE,
        12,
        12,
    ),
    "carried": (carried, STATE, 12, 12),
    "cond, true": (lambda s, x: branched(s, x, x.sum() < 1e9), STATE, 36, 24),
    "cond, false": (lambda s, x: branched(s, x, x.sum() > 1e9), STATE, 36, 12),
    "cond in scan": (sometimes, STATE, 12, 8),
    "vmap": (jax.vmap(layer, (None, 1)), STATE, 12, 12),
    "two vmaps": (jax.vmap(jax.vmap(layer, (None, 0)), (None, 0)), STATE, 12, 12),
    "vmap of scan": (jax.vmap(scanned, (None, 0)), STATE, 12, 12),
    "vmap of cond": (
        lambda s, x: jax.vmap(branched, (None, 0, 0))(s, x, jnp.arange(3) == 0),
        STATE,
        36,
        16,
    ),
    "layers in scan": (through, STACK, 12, 12),
    "layers in vmap": (jax.vmap(layer), STACK, 4, 4),
    "layers over time": (lambda s, x: lax.map(lambda x: through(s, x), x), STACK, 12, 12),
    "layers under vmap": (jax.vmap(through, (None, 0)), STACK, 12, 12),
    "layers by index": (lambda s, x: sum(layer(pick(s, i), x[i]) for i in range(3)), STACK, 12, 4),
    "layers in fori": (
        lambda s, x: lax.fori_loop(0, 3, lambda i, h: layer(pick(s, i), h), x[0]),
        STACK,
        12,
        4,
    ),
}


@pytest.mark.parametrize("use", USES)
def test_a_trace_holds_every_use(use):
    f, state, n_rows, real = USES[use]

    def loss(state, x):
        return jnp.sin(f(state, x)).sum()

    value, grads = jax.jit(ja.value_and_grad(loss, (0, 1)))(state, X)
    assert_close(
        (value, ja.traces.dense(grads)), jax.jit(jax.value_and_grad(loss, (0, 1)))(state, X)
    )
    trace = grads[0].kernel
    assert trace.n_rows == n_rows
    assert (rows_of(trace).real.sum(-1) == real).all()


def test_rows_come_in_the_order_of_the_backward_pass():
    def looped(state):
        return sum(ja.tile.mvm(None, state, x).sum() for x in X)

    def mapped(state):
        return lax.map(lambda x: ja.tile.mvm(None, state, x), X).sum()

    for loss in (looped, mapped):
        np.testing.assert_array_equal(
            rows_of(ja.grad(loss)(STATE).kernel).x[:, 0], np.vstack(X[::-1])
        )


def test_a_trace_holds_the_noisy_errors_that_arrived():
    state = ja.tile.init(None, STATE.weights, ja.presets.training_tile)

    def loss(first, second):
        return ja.tile.mvm(KEY, second, ja.tile.mvm(KEY, first, X[0])).sum()

    rows = rows_of(ja.grad(loss)(state, state).kernel)
    assert_close(rows.d, ja.tile.backward(KEY, state, jnp.ones((4, 5))))
    assert abs(rows.d - state.weights.sum(1)[None]).max() > 0.05


def test_aux_argnums_keywords_and_python_control_flow():
    def loss(scale, state, *, x):
        y = layer(state, x).sum()
        return (scale * y if y > -1e9 else y), {"note": "text", "y": y}

    (value, aux), (d_state, d_scale) = ja.value_and_grad(loss, (-1, 0), True)(2.0, STATE, x=X)
    assert (aux["note"], value, d_scale) == ("text", 2 * aux["y"], aux["y"])
    grads, aux = ja.grad(loss, argnums=1, has_aux=True)(2.0, STATE, x=X)
    assert_close(grads.kernel.dense(), d_state.kernel.dense())


def test_leaves_without_a_gradient_pass_through():
    params = {"tile": STATE, "count": jnp.int32(7), "on": jnp.array(True), "key": KEY, "n": 3}
    grads = ja.grad(lambda p: p["count"] * layer(p["tile"], X).sum())(params)
    assert all(grads[name] is params[name] for name in ("count", "on", "key", "n"))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_an_unused_kernel_has_an_empty_trace(wrap):
    def loss(params):
        def body(carry, x):
            params, h = carry
            h = lax.cond(x[0] > 0, lambda p: layer(p["used"], h), lambda p: h, params)
            return (params, layer(lax.stop_gradient(params["frozen"]), h)), None

        return lax.scan(body, (params, X[0]), X[:, 0])[0][1].sum()

    grads = ja.grad(wrap(loss))({"used": STATE, "unused": STATE, "frozen": STATE})
    assert [grads[name].kernel.is_empty for name in grads] == [True, True, False]
    np.testing.assert_array_equal(grads["unused"].kernel.dense(), np.zeros((5, 5)))


def penalised(state, x):
    return layer(state, x).sum() + (state.weights**2).sum()


@jax.custom_vjp
def with_decay(y, w):
    """Add a gradient that does not depend on the loss."""
    return y


with_decay.defvjp(lambda y, w: (y, w), lambda w, d: (d, 0.1 * w))


@pytest.mark.parametrize(
    "loss",
    [
        lambda s, x: with_decay(layer(s, x), s.weights).sum(),
        penalised,
        lambda s, x: (x @ s.weights).sum(),
        lambda s, x: lax.map(lambda x: penalised(s, x), x).sum(),
        lambda s, x: lax.map(lambda x: (x @ s.weights).sum(), x).sum() + scanned(s, x).sum(),
        lambda s, x: lax.cond(x.sum() < 1e9, penalised, lambda s, x: layer(s, x).sum(), s, x),
        lambda s, x: jax.vmap(penalised, (None, 0))(s, x).sum(),
    ],
)
def test_gradient_from_outside_the_tiles_is_refused_or_kept(loss):
    with refused("kernel also gets gradient from outside its tiles.*indirect='digital'"):
        ja.grad(loss)(STATE, X)
    grads = jax.jit(ja.grad(loss, indirect="digital"))(STATE, X)
    assert_close(ja.traces.dense(grads), jax.grad(loss)(STATE, X))


@pytest.mark.parametrize("change", [lambda w: 2 * w, jnp.transpose, jnp.tanh])
@pytest.mark.parametrize("use", [layer, scanned])
def test_a_kernel_changed_on_its_way_to_the_tiles_is_refused(change, use):
    with refused("hand it to its layer unchanged"):
        ja.grad(lambda s: use(jax.tree.map(change, s), X).sum(), indirect="digital")(STATE)


def test_rows_that_cannot_be_reached_are_refused():
    mesh = jax.sharding.Mesh(jax.devices()[:1], "i")
    whole = jax.sharding.PartitionSpec()
    hidden = jax.shard_map(layer, mesh=mesh, in_specs=whole, out_specs=whole)
    with refused("goes through 'shard_map'"):
        ja.grad(lambda s: hidden(s, X).sum(), indirect="digital")(STATE)


def test_a_kernel_on_two_kinds_of_tile_is_refused():
    def loss(state):
        other = ja.tile.init(None, state.weights, ja.TileConfig(max_inputs=2))
        return layer(other, layer(state, X)).sum()

    with refused("the same tile size"):
        ja.grad(loss)(STATE)


def test_bad_calls():
    with refused("return a real scalar"):
        ja.grad(layer)(STATE, X)
    with refused("has_aux needs"):
        ja.grad(penalised, has_aux=True)(STATE, X)
    with refused("argnums is 2"):
        ja.grad(penalised, 2)(STATE, X)
    with refused("did you mean 'digital'"):
        ja.grad(penalised, indirect="digitally")

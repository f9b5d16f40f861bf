"""`ja.convert` finds every weight product of a function, and makes it on tiles."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental.ode import odeint
from support import KEY, assert_close, assert_uncorrelated, keys, normal, refused

import jaxanalog as ja

DOUBLING = ja.TileConfig(forward=ja.IO(out_gain=2.0), max_inputs=3, max_outputs=3)
"""It shows, exactly, how many analog products lie on the way to a result."""
NOISY = ja.TileConfig(forward=ja.IO(out_noise=0.1))
X = normal(0, 5, 4)


@jax.custom_vjp
def product_with_gradient(factor, w, x):
    return x @ w


product_with_gradient.defvjp(
    lambda factor, w, x: (x @ w, (factor, w, x)),
    lambda kept, d: (0.0, kept[2].T @ d, kept[0] * d @ kept[1].T),
)


@jax.custom_jvp
def product_with_tangent(w, x):
    return x @ w


product_with_tangent.defjvp(lambda p, t: (p[1] @ p[0], p[1] @ t[0] + t[1] @ p[0]))


def scanned(w, x, **options):
    return lax.scan(lambda h, layer: (h @ layer, None), x, w, **options)[0]


def convolution(w, x, kernel="HWIO", groups=1, **options):
    images = (
        jnp.tile(x[:, :, None, None], (1, 1, 5, 2 * groups)) * jnp.arange(5.0)[None, None, :, None]
    )
    return lax.conv_general_dilated(
        images.transpose(0, 3, 1, 2), w, (2, 1), [(1, 0), (2, 1)],
        dimension_numbers=("NCHW", kernel, "NWCH"), feature_group_count=groups, **options,
    )  # fmt: skip


# The parameter's shape, the products in a row, and the function.
CASES = {
    "plain": ((4, 6), 1, lambda w, x: x @ w),
    "on the left": ((6, 4), 1, lambda w, x: w @ x.T),
    "transposed": ((6, 4), 1, lambda w, x: x @ w.T),
    "vector": ((4,), 1, lambda w, x: x @ w),
    "one column": ((4, 1), 1, lambda w, x: x @ w),
    "one row": ((1, 4), 1, lambda w, x: x[:, :1] @ w),
    "cast": ((4, 6), 1, lambda w, x: x @ jnp.copy(w.astype(jnp.float32))),
    "flat": ((24,), 1, lambda w, x: x @ w.reshape(4, 6)),
    "merged": ((4, 2, 3), 1, lambda w, x: x @ w.reshape(4, 6)),
    "shuffled rows": ((2, 2, 3), 1, lambda w, x: x @ w.transpose(1, 0, 2).reshape(4, 3)),
    "heads": ((4, 6), 1, lambda w, x: jnp.einsum("bi,ihk->hbk", x, w.reshape(4, 2, 3))),
    "groups": ((2, 2, 3), 1, lambda w, x: jnp.einsum("bgi,gio->bog", x.reshape(-1, 2, 2), w)),
    "split groups": (
        (4, 3),
        1,
        lambda w, x: jnp.einsum("bgi,gio->bgo", x.reshape(-1, 2, 2), w.reshape(2, 2, 3)),
    ),
    "broadcast": ((4, 6), 1, lambda w, x: x[:, None] @ jnp.broadcast_to(w, (len(x), 4, 6))),
    "columns": ((4, 6), 1, lambda w, x: x @ w[:, :3] - x @ w[:, 3:]),
    "rows": ((7, 6), 1, lambda w, x: x @ w[:4] + x[:, 1:] @ w[4:]),
    "strided": ((4, 6), 1, lambda w, x: x @ jnp.flip(w, 0)[:, 1::2]),
    "split": ((12, 4), 1, lambda w, x: sum(x @ part.T for part in jnp.split(w, 3))),
    "both ways": ((4, 6), 2, lambda w, x: x @ w @ w.T),
    "indexed stack": ((3, 4, 4), 2, lambda w, x: x @ w[0] @ w[2].T),
    "iterated stack": ((3, 4, 4), 3, lambda w, x: functools.reduce(jnp.matmul, w, x)),
    "scan": ((3, 4, 4), 3, scanned),
    "scan of a part": ((3, 4, 4), 2, lambda w, x: scanned(w[1:].mT, x, reverse=True)),
    "nested scans": (
        (2, 2, 4, 4),
        4,
        lambda w, x: lax.scan(lambda h, a: (scanned(a, h), 0), x, w)[0],
    ),
    "shared in a scan": ((4, 4), 3, lambda w, x: lax.scan(lambda h, _: (h @ w, 0), x, length=3)[0]),
    "counted loop": ((3, 4, 4), 3, lambda w, x: lax.fori_loop(0, 3, lambda i, h: h @ w[i], x)),
    "expert": ((3, 4, 4), 1, lambda w, x: x @ w[x.argmax() % 3]),
    "map": ((4, 6), 1, lambda w, x: jax.vmap(lambda row: w.T @ row)(x)),
    "ensemble": ((3, 4, 6), 1, lambda w, x: jax.vmap(lambda one: x @ one)(w)),
    "cond": ((4, 4), 1, lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x @ w)),
    "remat": ((6, 4), 1, jax.checkpoint(lambda w, x: x @ w.T)),
    "jit": ((6, 4), 1, lambda w, x: jax.jit(jnp.dot)(x, jax.jit(jnp.transpose)(w))),
    "custom_vjp": ((4, 6), 1, functools.partial(product_with_gradient, 1.0)),
    "custom_jvp": ((4, 6), 1, product_with_tangent),
    "convolution": ((3, 2, 2, 5), 1, convolution),
    "channels first": ((6, 2, 3, 2), 1, functools.partial(convolution, kernel="OIHW", groups=3)),
    "mirrored": (
        (3, 2, 2, 5),
        1,
        lambda w, x: convolution(jnp.flip(w, (0, 1)), x, lhs_dilation=(2, 1), rhs_dilation=(1, 2)),
    ),
    "one by one": ((5, 2, 1, 1), 1, functools.partial(convolution, kernel="OIHW")),
}


def converted(name, tile):
    shape, _, function = CASES[name]
    w = jnp.asarray(normal(1, *shape)) / 2
    return function, w, *ja.convert(function, tile, w, X[:2])


@pytest.mark.parametrize("name", CASES)
def test_each_product_is_on_tiles_for_any_batch(name):
    function, w, apply, params = converted(name, DOUBLING)
    assert_close(jax.jit(apply)(params, None, X), 2 ** CASES[name][1] * function(w, X), 1e-4)
    assert_close(ja.to_digital(params), w, 0)


@pytest.mark.parametrize("name", CASES)
def test_the_rows_for_pulses_make_the_digital_gradient(name):
    function, w, apply, params = converted(name, ja.TileConfig())
    traces, d_x = jax.jit(ja.grad(lambda p, x: jnp.sin(apply(p, None, x)).sum(), (0, 1)))(params, X)
    expected = jax.grad(lambda w, x: jnp.sin(function(w, x)).sum(), (0, 1))(w, X)
    assert isinstance(traces.kernel, ja.Trace)
    assert_close((ja.traces.dense(traces).weights.reshape(w.shape), d_x), expected, 1e-4)


def test_a_while_loop_is_followed():
    def function(w, x):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ w), (0, x))[1]

    w = normal(1, 4, 4)
    apply, params = ja.convert(function, DOUBLING, w, X)
    assert_close(apply(params, None, X), 4 * X @ w @ w, 1e-4)


def test_a_derivative_that_is_part_of_the_model_is_kept():
    reversed_gradient = jax.custom_vjp(lambda w, x: x @ w)
    reversed_gradient.defvjp(lambda w, x: (x @ w, (w, x)), lambda a, d: (a[1].T @ d, -d @ a[0].T))
    w = normal(1, 4, 6)
    apply, params = ja.convert(reversed_gradient, DOUBLING, w, X)
    value, d_x = jax.value_and_grad(lambda x: apply(params, None, x).sum())(X)
    assert_close((value, d_x), (2 * (X @ w).sum(), -np.ones((5, 6)) @ w.T), 1e-4)


def test_each_step_lane_and_call_has_its_own_noise():
    def function(w, x):
        steps = lax.scan(lambda _, __: (None, x @ w), None, length=2)[1]
        return [*steps, *jax.vmap(lambda x: x @ w)(jnp.stack([x, x])), x @ w, x @ w]

    x = jnp.ones((50, 4))
    apply, params = ja.convert(function, NOISY, jnp.zeros((4, 40)), x)
    first, second = (apply(params, key, x) for key in keys(2))
    lanes = jax.vmap(lambda x: apply(params, KEY, x)[0])(jnp.stack([x, x]))
    assert_uncorrelated(*first, *second, *lanes)
    assert np.std(first) == pytest.approx(0.1, rel=0.03)
    assert_close(jax.jit(apply)(params, keys(2)[0], x), first)
    with refused("key is None"):
        apply(params, None, x)


def test_weight_noise_is_on_only_in_training():
    tile = ja.TileConfig(weight_noise=ja.WeightNoise(additive=0.1))
    apply, params = ja.convert(lambda w, x: x @ w, tile, jnp.eye(40), jnp.eye(40))
    assert_close(apply(params, KEY, jnp.eye(40)), np.eye(40))
    noise = apply(params, KEY, jnp.eye(40), training=True) - np.eye(40)
    assert noise.std() == pytest.approx(0.1, rel=0.06)


def language_model(params, tokens, scale=1):
    hidden = jnp.tanh(
        params["embed"][tokens] @ params["block.weight"].T + params["block.bias"][None, None]
    )
    return scale * hidden @ params["embed"].T


PARAMS = {"embed": normal(1, 7, 4), "block.weight": normal(2, 4, 4), "block.bias": normal(3, 4)}
TOKENS = np.arange(12).reshape(3, 4) % 7


def test_a_tied_head_is_analog_and_its_lookups_follow_what_it_learns():
    tile = DOUBLING.replace(out_scale="column")
    apply, params = ja.convert(language_model, tile, PARAMS, TOKENS, rules=[("block", None)])
    assert list(ja.models.layers(params)) == ["embed"]
    assert_close(apply(params, None, TOKENS, scale=3), 6 * language_model(PARAMS, TOKENS))
    grads = jax.grad(lambda p: apply(p, None, TOKENS).var())(params)
    params = jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)
    assert abs(params["embed"].out_scale - 1).max() > 0.01
    assert_close(apply(params, None, TOKENS), 2 * language_model(ja.to_digital(params), TOKENS))


UNPLACEABLE = {
    "normalised": lambda p, x: x @ (p["a"] / jnp.linalg.norm(p["a"])),
    "mixed": lambda p, x: x @ (p["a"] @ p["a"]),
    "joined": lambda p, x: x @ jnp.concatenate([p["a"], p["a"]], 1),
    "folded": lambda p, x: (x @ p["a"]).sum() + (x[:, :2] @ p["a"].reshape(2, 8)).sum(),
    "chosen": lambda p, x: x @ lax.cond(x.sum() > 0, lambda: p["a"], lambda: p["a"].T),
}


@pytest.mark.parametrize("name", UNPLACEABLE)
def test_a_product_that_cannot_be_placed_is_named_until_a_rule_excludes_it(name):
    def function(p, x):
        return UNPLACEABLE[name](p, x @ p["b"])

    params = {"a": normal(1, 4, 4), "b": normal(2, 4, 4)}
    with refused(r"the product with a cannot be put on tiles.*\('a', None\)"):
        ja.convert(function, DOUBLING, params, X)
    apply, analog = ja.convert(function, DOUBLING, params, X, rules=[("a", None)])
    assert_close(apply(analog, None, X), 2 * function(params, X), 1e-4)


def test_a_product_that_only_other_shapes_reach_is_refused_then():
    def function(p, x):
        return x @ p["a"] if len(x) > 1 else x @ p["b"]

    apply, params = ja.convert(function, DOUBLING, {"a": jnp.eye(4), "b": jnp.eye(4)}, X)
    with refused("the product with b cannot"):
        apply(params, None, X[:1])


def test_bad_input_is_named():
    w = jnp.eye(4)
    with refused("control flow.*depends on the data.*lax.cond"):
        ja.convert(lambda w, x: x @ w if x.sum() > 0 else x, NOISY, w, X)
    with refused("nothing to convert.*close over"):
        ja.convert(lambda b, x: x @ w + b[None], NOISY, jnp.ones(4), X)
    with refused("analog_bias is True"):
        ja.convert(lambda w, x: x @ w, ja.TileConfig(analog_bias=True), w, X)
    with refused("'blok', which matches no weight"):
        ja.convert(language_model, NOISY, PARAMS, TOKENS, rules=[("blok", None)])
    apply, params = ja.convert(language_model, NOISY, PARAMS, TOKENS)
    with refused("no weight on tiles"):
        apply(PARAMS, KEY, TOKENS)
    with refused("holds the weights itself"):
        ja.convert(eqx.nn.Linear(4, 4, key=KEY), NOISY, X[0])
    with refused("two parameters have the path 'a/b'"):
        ja.convert(lambda p, x: x @ p["a/b"], NOISY, {"a/b": w, "a": {"b": w}}, X)
    with refused("converted already"):
        ja.convert(apply, NOISY, params, TOKENS)


def test_a_functions_own_training_and_key_keywords_reach_it():
    def function(w, x, *, key, training=True):
        return x @ w * (jax.random.normal(key) if training else 1)

    apply, params = ja.convert(function, DOUBLING, jnp.eye(4), X, key=KEY)
    assert_close(apply(params, None, X, key=KEY), 2 * X)
    assert_close(apply(params, None, X, key=KEY, training=True), 2 * X * jax.random.normal(KEY))
    bound = functools.partial(function, key=KEY, training=False)
    apply, params = ja.convert(bound, DOUBLING, jnp.eye(4), X)
    assert_close(apply(params, None, X, training=True), 2 * X)


def test_the_state_of_an_nnx_module_converts_with_its_bare_parameters():
    module = nnx.LoRA(4, 2, 3, rngs=nnx.Rngs(0), b_initializer=nnx.initializers.ones)
    graph, state = nnx.split(module)
    apply, params = ja.convert(lambda state, x: nnx.merge(graph, state)(x), DOUBLING, state, X)
    assert_close(apply(params, None, X), 4 * module(X), 1e-4)
    assert_close(nnx.merge(graph, ja.to_digital(params))(X), module(X))
    assert isinstance(ja.grad(lambda p: apply(p, None, X).sum())(params)["lora_a"].kernel, ja.Trace)


def test_a_derivative_around_a_while_loop_is_kept():
    def function(w, x):
        return odeint(lambda y, t, w: y @ w, x, jnp.array([0.0, 1.0]), w)[1]

    w = jnp.asarray(normal(1, 4, 4)) / 4
    apply, params = ja.convert(function, DOUBLING, w, X)
    value, d_x = jax.value_and_grad(lambda x: apply(params, None, x).sum())(X)
    assert_close(value, function(2 * w, X).sum(), 1e-3)
    assert_close(d_x, jax.grad(lambda x: function(w, x).sum())(X), 1e-3)


def test_a_stock_equinox_mlp_trains_in_memory():
    x = normal(0, 64, 4)
    y, model = np.tanh(x[:, :2] - x[:, 2:]), eqx.nn.MLP(4, 2, 16, 1, key=KEY)
    apply, params = ja.convert(lambda m, x: jax.vmap(m)(x), ja.presets.training_tile, model, x)
    tx = ja.optim.sgd(0.2, ja.presets.gokmen_vlasov, key=KEY)

    @jax.jit
    def step(carry, key):
        params, state = carry
        loss, grads = ja.value_and_grad(lambda p: jnp.mean((apply(p, key, x) - y) ** 2))(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    (params, _), losses = lax.scan(step, (params, tx.init(params)), keys(150))
    trained = ja.to_digital(params)
    assert losses[-1] < losses[0] / 4
    assert jnp.mean((jax.vmap(trained)(x) - y) ** 2) < losses[0] / 4
    assert trained.activation is model.activation
    with refused("nothing to convert"):
        ja.convert(lambda m, x: jax.vmap(m)(x), NOISY, model, x, rules=[(eqx.nn.Linear, None)])


@pytest.fixture(scope="module")
def model():
    apply, params = ja.convert(language_model, ja.presets.inference_tile, PARAMS, TOKENS)
    return apply, ja.inference.calibrate(params, TOKENS, apply=apply, inputs="max")


def error(apply, params, key):
    exact = language_model(PARAMS, TOKENS)
    return jnp.linalg.norm(apply(params, key, TOKENS) - exact) / jnp.linalg.norm(exact)


def test_it_is_calibrated_programmed_and_swept(model):
    apply, params = model
    assert_close(params["block.weight"].input_range, abs(PARAMS["embed"]).max()[None])
    chip = ja.inference.program(params, ja.presets.pcm_memory, key=KEY)
    aged = ja.inference.drift(chip, seconds=3600, key=KEY)
    aged = ja.inference.configure(aged, {"forward": ja.IO(), "block_clipped_errors": False})
    aged = ja.inference.configure(aged, {"input_range.initial": 9.0})
    w = {path: kernel for path, (kernel, _) in ja.models.get_weights(aged, programmed=True).items()}
    hidden = jnp.tanh(
        PARAMS["embed"][TOKENS] @ w["block.weight"].T + PARAMS["block.bias"][None, None]
    )
    assert_close(apply(aged, None, TOKENS), hidden @ w["embed"].T, 1e-4)
    assert abs(w["embed"] - PARAMS["embed"]).max() > 0.05
    with refused("is programmed, and is in training mode"):
        apply(chip, KEY, TOKENS, training=True)
    table = ja.sweep(
        functools.partial(error, apply), params, ja.presets.pcm_memory, key=KEY, chips=4,
        over={"forward.out_noise": [0.01, 0.5]}, progress=False,
    )  # fmt: skip
    assert table["mean"][1] > 2 * table["mean"][0]
    assert set(ja.diagnose(params, TOKENS, key=KEY, apply=apply).layers) == set(params) - {
        "block.bias"
    }


def test_it_is_summarised_and_costed(model):
    apply, params = model
    for inputs in ((TOKENS,), (KEY, TOKENS)):
        summary = ja.summary(apply, params, *inputs, costs=ja.costs.isaac)
        assert (summary.operations, summary.analog_operation_share) == (4 * (16 + 28), 1)
        assert (summary.parameters, summary.layers["embed"].reads) == (48, 4)
    _, counts = ja.costs.counted(apply)(params, KEY, TOKENS)
    assert counts.layers["embed"]["output_conversions"] == 12 * 7
    _, _, apply, params = converted("both ways", NOISY)
    assert ja.summary(apply, params, X).analog_operation_share == 1


def test_it_trains_hardware_aware_and_resumes_from_a_checkpoint(model, tmp_path):
    apply, params = model
    tx = ja.optim.hardware_aware(optax.adamw(0.01, weight_decay=1.0), sigmas=1.0)
    grads = jax.grad(functools.partial(error, apply))(params, KEY)
    updates, state = tx.update(grads, tx.init(params), params)
    trained = optax.apply_updates(params, updates)
    assert abs(trained["embed"].weights).max() < 0.8 * abs(params["embed"].weights).max()
    assert_close(trained["embed"]._own, params["embed"]._own, 0)
    chip = ja.inference.drift(trained, seconds=60, key=KEY, memory=ja.presets.pcm_memory)
    ja.checkpoint.save(tmp_path / "chip", chip)
    loaded = ja.checkpoint.load(tmp_path / "chip", params, hardware="saved").model
    assert_close(apply(loaded, KEY, TOKENS), apply(chip, KEY, TOKENS), 0)
    ja.checkpoint.save(tmp_path / "run", trained, state)
    loaded = ja.checkpoint.load(tmp_path / "run", params, tx.init(params))
    assert_close((loaded.model, loaded.optimizer), (trained, state), 0)


def test_replicas_under_pmap_have_their_own_noise_and_one_trace():
    apply, params = ja.convert(lambda w, x: x @ w, NOISY, jnp.zeros((4, 400)), X)
    both = ja.value_and_grad(
        lambda p, x: ((y := apply(p, KEY, x)).sum(), y), has_aux=True, axis_name="i"
    )
    (_, y), traces = jax.pmap(both, "i", in_axes=(None, 0))(params, jnp.stack([X, X]))
    assert_uncorrelated(*y)
    assert_close(ja.traces.dense(traces).weights[0], X.T @ np.ones((5, 400)))

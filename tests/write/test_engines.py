"""The engines of all platforms give the same pulses, with the same noise, in the same order."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KEY, assert_close, normal, refused

import jaxanalog as ja
from jaxanalog._src.base import prng
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.hardware.devices.sampling import sample
from jaxanalog._src.write.pulses import array_walk, engine
from jaxanalog._src.write.pulses.drives import Batch
from jaxanalog._src.write.pulses.trains import make_trains

SEED = prng.seeds(KEY)
CARD = jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda")
NOISY = ja.presets.reram_sb.replace(step=0.02, cycle_noise=1.0, write_noise=2.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wearing(ja.devices.Device):
    def hidden_states(self):
        return {"wear": 1.0}

    def advance(self, w, own, is_up):
        return {"wear": own["wear"] * jnp.where(is_up, 0.99, 0.98)}

    def response(self, w, own):
        return own["wear"] * own["step_up"] * jnp.exp(-w), -own["wear"] * own["step_down"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sorting(ja.devices.Device):
    """A response with an operation that neither a native loop nor a kernel can hold."""

    def response(self, w, own):
        return own["step_up"] * jnp.sort(jnp.stack([1 - w, 1 + w]), 0)[0], -own["step_down"]


def batch_on(layout, rate, rows=40, **pulses):
    x, d = normal(1, rows, layout.groups, layout.n_in), normal(2, rows, layout.n_out)
    x[1::3] = 0
    return Batch.of(SEED, x, d, jnp.ones(rows, bool), layout, ja.Pulses(**pulses)).times(rate)


def sent(device, layout, batch):
    w = layout.to_tiles(jnp.zeros(layout.shape))
    state = {"w": w, "pulses_up": jnp.int32(w), "pulses_down": jnp.int32(w)}
    state |= {name: w + value for name, value in device.hidden_states().items()}
    state |= {"write_error": w} if device.write_noise else {}
    fixed = sample(device, KEY, w.shape)
    return jax.jit(lambda state: engine.send(SEED, device, fixed, state, batch, device.step))(state)


@pytest.mark.parametrize("rate", [0.0005, 0.02], ids=["single pulses", "chunks"])
@pytest.mark.parametrize("kind", [ja.devices.SoftBounds, Sorting])
def test_replay_is_a_loop_over_single_pulses(kind, rate):
    device = kind(step=0.2, step_variation=0.3, w_max_variation=0.3, asymmetry=0.2)
    layout = Layout.of((45, 14))
    batch = batch_on(layout, 10 * rate, rows=120, engine="exact")
    x, d = jax.tree.map(lambda a: np.asarray(a[:, 0]), make_trains(batch, 0.2).block(0, 20))
    fixed = jax.tree.map(np.squeeze, sample(device, KEY, (1, 45, 1, 1, 14)))
    expected = np.zeros((45, 14), "f")
    for word, bit in np.ndindex(20, 32):
        fires = np.outer(x.slots[word] >> bit & 1, d.slots[word] >> bit & 1)
        is_up = (x.negative[word, :, None] ^ d.negative[word]) >> bit & 1
        step = np.where(is_up, *device.response(expected, fixed))
        expected = np.clip(expected + fires * step, fixed["w_min"], fixed["w_max"])
    assert (expected != 0).mean() > 0.3
    assert_close(sent(device, layout, batch)["w"].squeeze(), expected)


@pytest.mark.parametrize(
    ("device", "layout", "rate", "pulses"),
    [
        (NOISY, Layout.of((70, 22), 2, 40, 6), 0.1, {}),
        (NOISY, Layout.of((7, 600), 1, 4, 300), 0.001, {}),
        (NOISY, Layout.of((3, 600), 1, 4, 300), 0.05, {"input_resolution": 0.1}),
        (Wearing(step=0.01, cycle_noise=0.3), Layout.of((37, 21)), 0.02, {}),
        (NOISY, Layout.of((70, 40)), 1.0, {"scheme": "mean_count", "max_length": 70}),
    ],
)
def test_all_engines_agree_on_every_device(device, layout, rate, pulses, as_if_accelerator, retune):
    def result(engine):
        return sent(device, layout, batch_on(layout, rate, engine=engine, **pulses))

    expected = result("exact")
    assert (expected["pulses_up"] > 0).mean() > 0.1
    retune(array_walk, _BLOCK=5000)  # Several blocks.
    assert_close(result("kernel"), expected)
    as_if_accelerator()
    assert_close(result("exact"), expected)


def test_the_fast_engine_counts_the_same_pulses():
    layout = Layout.of((70, 64))
    fast, exact = (
        sent(ja.presets.reram_sb, layout, batch_on(layout, 0.001, engine=engine))
        for engine in ("fast", "exact")
    )
    assert (fast.pop("w") != exact.pop("w")).mean() > 0.5
    assert_close(fast, exact, 1e-7)


@pytest.mark.parametrize(
    ("algorithm", "device", "settings"),
    [
        ("sgd", ja.cells.OneSidedPair(device=ja.presets.gokmen_vlasov), {}),
        ("tiki_taka", ja.presets.gokmen_vlasov, {"transfer_period": 3, "transfer_unit": "rows"}),
        ("agad", ja.presets.reram_sb, {"transfer_rate": 100, "chop_period": 2}),
        ("mixed_precision", ja.presets.reram_sb, {}),
    ],
)
def test_an_accelerators_fixed_trips_change_no_result(
    algorithm, device, settings, as_if_accelerator
):
    x, d = normal(1, 40, 9), normal(2, 40, 7)
    start = ja.tile.init(None, normal(0, 9, 7) / 8, ja.TileConfig(max_inputs=5))
    rate = optax.sgd(0.01) if algorithm == "mixed_precision" else 0.1

    def updated(engine):
        pulses = ja.Pulses(engine=engine)
        tx = getattr(ja.optim, algorithm)(rate, device, key=KEY, pulses=pulses, **settings)
        grads = ja.grad(lambda tile: jnp.sum(ja.tile.mvm(None, tile, x) * d))(start)
        updates, state = jax.jit(tx.update)(grads, tx.init(start), start)
        assert (updates.weights != 0).any()
        return updates.weights, state.hidden

    expected = updated("exact")
    as_if_accelerator()
    assert_close(updated("kernel"), expected)


@pytest.mark.parametrize("management", ["iterative", "worst_case"])
def test_an_accelerator_repeats_reads_at_once_with_the_same_result(management, as_if_accelerator):
    io = ja.presets.training_tile.forward.replace(adc_bound=2, bound_management=management)
    config = ja.TileConfig(forward=io, max_inputs=40)
    tile, x = ja.tile.init(None, normal(0, 70, 5), config), normal(1, 30, 70)
    expected = ja.tile.forward(KEY, tile, x)
    assert np.abs(expected).max() > 20
    as_if_accelerator()
    assert "while" not in jax.jit(ja.tile.forward).lower(KEY, tile, x).as_text()
    assert_close(ja.tile.forward(KEY, tile, x), expected)


def test_constant_and_unused_operands_compile():
    """XLA folds the whole update's inputs here, and the device has no use for its seed."""
    state = ja.tile.init(KEY, np.zeros((2, 2)), device=ja.devices.ConstantStep(step=0.125))
    update = jax.jit(lambda: ja.tile.update(KEY, state, np.ones((3, 2)), -np.ones((3, 2)), 0.125))
    np.testing.assert_array_equal(update().weights, 0.375)


def test_an_update_has_a_forward_derivative_and_can_be_passed_straight_through():
    device, x = ja.devices.SoftBounds(step=0.125), np.ones((3, 2), "f")
    state = ja.tile.init(KEY, np.zeros((2, 2)), device=device)

    def new(w):
        return ja.tile.update(KEY, state.with_weights(w), x, -x, 0.125).weights

    w = jnp.full((2, 2), 0.25)
    assert_close(jax.jvp(new, (w,), (4 * w,))[1], jnp.full((2, 2), 0.875**3))
    found = jax.grad(lambda w: jnp.sum(w * jax.lax.stop_gradient(new(w))))(w)
    assert_close(found, jnp.full((2, 2), 1 - 0.75 * 0.875**3))


def exported(device, engine, platform):
    state, pulses = ja.tile.init(KEY, jnp.zeros((9, 7)), device=device), ja.Pulses(engine=engine)
    update = jax.jit(lambda x, d: ja.tile.update(KEY, state, x, d, 0.1, pulses).weights)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=CARD)):
        traced = update.trace(normal(1, 4, 9), normal(2, 4, 7))
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("platform", "engine", "is_native", "has_kernel"),
    [
        ("cpu", "fast", True, False),
        ("cuda", "fast", False, False),
        ("tpu", "fast", False, False),
        ("cuda", "kernel", False, True),
    ],
)
def test_the_engine_follows_the_platform_that_is_lowered_for(
    platform, engine, is_native, has_kernel
):
    program = exported(NOISY, engine, platform)
    assert ("xla_cpu_small_call" in program, "triton" in program) == (is_native, has_kernel)


@pytest.mark.parametrize(
    "device",
    [
        ja.presets.ecram,
        ja.presets.reram_es,
        ja.devices.PowerStep(power=0.5),
        ja.cells.OneSidedPair(device=ja.presets.gokmen_vlasov),
        Wearing(),
    ],
)
def test_the_kernel_lowers_for_a_gpu(device):
    assert "triton" in exported(device, "kernel", "cuda")


@pytest.mark.parametrize(
    ("platform", "engine", "mark"),
    [("cpu", "fast", "xla_cpu_small_call"), ("cuda", "kernel", "triton")],
)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_replicas_get_the_same_engine(platform, engine, mark, is_mapped):
    state, pulses = ja.tile.init(KEY, jnp.zeros((9, 7)), device=NOISY), ja.Pulses(engine=engine)
    mesh = jax.sharding.AbstractMesh((2,), ("data",), abstract_device=CARD)

    def update(x, d):
        return ja.tile.update(
            KEY, state, x, d, 0.1, pulses, axis_name=() if is_mapped else None
        ).weights

    if is_mapped:
        update = jax.shard_map(update, in_specs=jax.P("data"), out_specs=jax.P("data"))
    rows = [
        jax.ShapeDtypeStruct((4, n), "f", sharding=jax.NamedSharding(mesh, jax.P("data")))
        for n in (9, 7)
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        assert mark in jax.jit(update).trace(*rows).lower(lowering_platforms=(platform,)).as_text()


def test_a_kernel_that_cannot_hold_a_response_says_so():
    with refused("engine is 'kernel'.*Sorting uses .*sort.*'exact'"):
        exported(Sorting(), "kernel", "cuda")

"""A diagnosis gives the shares that were worked out by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import KEY, normal, refused

import jaxanalog as ja


def row(w, x, **config):
    state = ja.tile.init(KEY, jnp.asarray(w, jnp.float32), ja.TileConfig(**config))
    return ja.diagnose(state, jnp.asarray(x, jnp.float32), key=KEY).layers[""]


def test_clipped_shares():
    x = [[0.5, 3, -3, 1, 0], [0, 0, 0, 0, 0], [0.1, 0.2, 0.3, 0.4, 9]]  # The zeros are padding.
    assert row(np.eye(5), x, forward=ja.IO(dac_bound=1.0), max_inputs=2)[:2] == pytest.approx(
        (0.3, 0)
    )
    assert row(np.eye(5), x, input_range=ja.InputRange(initial=4))[0] == pytest.approx(0.1)
    assert row(np.eye(5), x, forward=ja.IO(dac_bound=1.0, input_scaling="abs_max"))[0] == 0
    adc = ja.IO(adc_bound=2.0)
    assert row(np.eye(5), x, forward=adc, max_outputs=2)[:2] == pytest.approx((0, 0.3))
    assert row(np.eye(5), x, forward=adc.replace(bound_management="iterative"))[1] == 0
    once = adc.replace(bound_management="iterative", max_rereads=1)
    assert row(np.eye(5), x, forward=once)[1] == pytest.approx(0.1)


def test_the_signal_to_noise_ratio():
    w, x = normal(0, 30, 40), normal(1, 200, 30)
    expected = 10 * np.log10(np.mean((x @ w) ** 2) / 0.5**2)
    assert row(w, x, forward=ja.IO(out_noise=0.5)).snr_db == pytest.approx(expected, abs=0.3)
    assert row(w, x).snr_db == np.inf
    with refused("no analog layer an input other than 0"):
        row(w, 0 * x)


def test_later_layers_see_what_earlier_ones_clipped():
    layers = [
        ja.nnx.AnalogLinear(
            2,
            2,
            tile=ja.TileConfig(forward=io),
            rngs=nnx.Rngs(0),
            kernel_init=lambda *_: jnp.eye(2),
        )
        for io in (ja.IO(adc_bound=1.0), ja.IO(dac_bound=2.0))
    ]
    found = ja.diagnose(nnx.Sequential(*layers), jnp.array([[5.0, 0.5]]), key=KEY)
    assert [one[:2] for one in found.layers.values()] == [(0, 0.5), (0, 0)]
    assert "Outputs clip in layers/0: raise forward.adc_bound" in repr(found)


@pytest.mark.parametrize(
    ("name", "share"), [("sgd", 0.5), ("tiki_taka", 0.25), ("mixed_precision", None)]
)
def test_saturated_weights_and_trains(name, share):
    model = ja.nnx.AnalogLinear(4, 1, use_bias=False, rngs=nnx.Rngs(0))
    model.kernel[...] = jnp.array([[0.99], [-3.0], [0.9], [0.0]])
    first = optax.sgd(0.1) if name == "mixed_precision" else 0.1
    more = {"fast_rate": 0.5} if name == "tiki_taka" else {}
    tx = getattr(ja.optim, name)(first, ja.devices.ConstantStep(step=0.01), key=KEY, **more)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    x = jnp.diag(jnp.array([1.0, 3.0, 4.0, 8.0]))  # They need 10, 30, 40 and 80 of the 31 slots.
    grads = ja.nnx.grad(lambda model: model(x).sum())(model)
    found = ja.diagnose(model, x, key=KEY, optimizer=optimizer, grads=grads, learning_rate=0.1)
    assert found.layers[""][2:4] == (0.5, share)
    with refused("learning_rate is None"):
        ja.diagnose(model, x, key=KEY, optimizer=optimizer, grads=grads)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        tile = ja.TileConfig(forward=ja.IO(dac_bound=3.0, out_noise=1e-3))
        return ja.linen.AnalogDense(2, tile=tile, kernel_init=lambda *_: 2 * jnp.eye(2))(x), None


def test_stacked_linen_layers_get_a_row_each():
    streams = {"params": True, "noise": True}
    module = nn.scan(Step, variable_axes={"params": 0}, split_rngs=streams, length=3)()
    x = jnp.array([[0.5, 1.0]])
    variables = module.init({"params": KEY, "noise": KEY}, x, None)

    def apply(variables, key, x):
        return module.apply(variables, x, None, rngs={"noise": key})[0]

    state = ja.optim.ttv2(0.1, ja.devices.SoftBounds(w_max=2), key=KEY).init(variables["params"])
    grads = ja.grad(lambda params: apply({"params": params}, KEY, x).sum())(variables["params"])
    options = {"optimizer": state, "grads": grads, "learning_rate": 0.1}
    found = ja.diagnose(variables, x, key=KEY, apply=apply, **options).layers
    assert list(found) == [f"AnalogDense_0[{i}]" for i in range(3)]
    assert [(one[0], one[2], one[3]) for one in found.values()] == [
        (0, 0.5, 0),
        (0, 0.5, 0),
        (0.5, 0.5, 0),
    ]
    with refused("apply is None"):
        ja.diagnose(variables, x, key=KEY)


def test_it_changes_nothing_and_reads_programmed_convolutions():
    model = ja.nnx.AnalogConv(2, 4, (3, 3), tile=ja.presets.inference_tile, rngs=nnx.Rngs(0))
    model.eval()
    x, chip = (
        normal(0, 2, 6, 6, 2),
        ja.nnx.drift(model, seconds=1e6, key=KEY, memory=ja.presets.pcm_memory),
    )
    program, twin = str(jax.make_jaxpr(lambda m: m(x))(model)), nnx.clone(model)
    before, after = (ja.diagnose(one, x, key=KEY).layers[""] for one in (model, chip))
    assert after.snr_db < before.snr_db - 2
    assert before.saturated_weights >= 1 / 18
    np.testing.assert_array_equal(model(x), twin(x))
    assert "tap" not in program

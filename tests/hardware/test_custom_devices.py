import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom_device import Wearing
from support import KEY, assert_close, refused

import jaxanalog as ja


def test_parameters_and_hidden_states_follow_each_pulse():
    device = Wearing(step=0.01, endurance=20, endurance_variation=0.5)
    state = ja.tile.init(KEY, np.zeros((30, 20), "f"), device=device)
    x, d = np.ones((25, 30)), -np.ones((25, 20))
    x[:, 0] = 0
    hidden = ja.probe.hidden(ja.tile.update(KEY, state, x, d, 0.02))
    ratio = np.exp(-1 / hidden["endurance"][1:])
    assert np.log(hidden["endurance"]).std() == pytest.approx(0.5, rel=0.12)
    assert (hidden["cycles"] == 50 * x[:1].T).all()
    assert_close(hidden["w"][1:], 0.01 * (1 - ratio**50) / (1 - ratio), 1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators(platform):
    tx, params = ja.optim.agad(0.1, Wearing(), key=KEY), ja.tile.init(None, np.zeros((4, 3), "f"))

    def step(params):
        grads = ja.grad(lambda p: ja.tile.mvm(None, p, jnp.ones((9, 4))).sum())(params)
        return jax.tree.leaves(tx.update(grads, tx.init(params), params))

    exported = jax.export.export(jax.jit(lambda: step(params)), platforms=[platform])()
    assert "callback" not in exported.mlir_module()


def test_new_equations_lose_their_parents_shortcut():
    class Bent(ja.devices.ConstantStep):
        def response(self, w, own):
            return own["step_up"] * (1 - w), -own["step_down"]

    class Renamed(ja.devices.ConstantStep):
        pass

    assert (Bent().shortcut, Renamed().shortcut) == (None, "constant")


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"response": lambda self, w: (w, w)}, r"define response\(self, w, own\)"),
        ({"response": lambda self, w, own: w}, r"return \(up, down\)"),
        ({"response": lambda self, w, own: (w.sum(0), w)}, r"gives up with shape \(5,\)"),
        ({"response": lambda self, w, own: (own["stepup"], w)}, "did you mean 'step_up'"),
        ({"response": lambda self, w, own: (np.exp(w), w)}, "use jax.numpy"),
        ({"response": lambda self, w, own: (w if w.max() > 0 else 0, w)}, "jnp.where in place"),
        ({"parameters": lambda self, key, shape: {"endurance": 1.0}}, "one value for each device"),
        ({"parameters": lambda self, key, shape: {"w": jnp.ones(shape)}}, "uses the name 'w'"),
        ({"parameters": lambda self, key: {}}, r"define parameters\(self, key, shape\)"),
        ({"hidden_states": lambda self: {"cycles": np.ones(2)}}, "one finite number"),
        ({"advance": lambda self, w, own, is_up: {}}, "return a new value for each"),
        ({"advance": lambda self, w, own, is_up: w}, "return a dict"),
        ({"noise": lambda self, w, own, step, is_up: step}, "cycle_noise is None, so"),
        ({"shortcut": "lineal"}, "did you mean 'linear'"),
        ({"__annotations__": {"heat": float}, "heat": 1.0}, "is not a dataclass"),
    ],
)
def test_a_wrong_device_raises_when_built(methods, message):
    with refused(message):
        type("Mine", (Wearing,), methods)()


def test_a_field_must_be_hashable():
    table = dataclasses.make_dataclass(
        "Table", [("rows", tuple, ())], bases=(Wearing,), frozen=True
    )
    with refused("use numbers and tuples"):
        table(rows=[1, 2])


def test_a_mixins_response_drops_the_parents_shortcut():
    class Threshold:
        def response(self, w, own):
            return jnp.where(w > 0.01, 0.1, 1) * own["step_up"], -own["step_down"]

    assert type("Mixed", (Threshold, ja.devices.ConstantStep), {}).shortcut is None
    with refused("an ideal device gets no pulses"):
        type("Mixed", (Threshold, ja.devices.Ideal), {})()


@pytest.mark.parametrize("step", [0.0, -0.01, lambda self: 0.01])
def test_the_nominal_step_is_a_positive_number(step):
    with refused("Odd.nominal_step is"):
        type("Odd", (Wearing,), {"nominal_step": step})()

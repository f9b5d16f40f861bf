"""The names under which the device state is stored, which are those of version 0.1.0."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx, serialization, traverse_util
from support import KEY

import jaxanalog as ja
import jaxanalog.linen  # It registers the states with Flax.

DEVICE = ja.devices.ConstantStep()
PARAMS = {"w": ja.AnalogWeight(np.zeros((2, 3), "f"))}
CLOCKS = "since_transfer transfers"
CASES = {
    "chain": (
        ja.optim.buffered_transfer(0.1, DEVICE, key=KEY, middle_devices=[DEVICE]),
        f"buffer buffer_2 fast/only/w middle/only/w {CLOCKS} since_transfer_2 transfers_2",
    ),
    "choppers": (
        ja.optim.chopped_ttv2(0.1, DEVICE, key=KEY, cross_chop_probability=0.1),
        f"buffer chopper cross_chopper error_peak fast/only/w input_peak {CLOCKS}",
    ),
    "pair": (
        ja.optim.mixed_precision(
            optax.sgd(0.1), ja.cells.OneSidedPair(device=DEVICE, refresh_period=2), key=KEY
        ),
        f"buffer only/minus/w only/plus/w only/since_refresh {CLOCKS}",
    ),
    "turns": (
        ja.optim.sgd(
            0.1,
            ja.cells.Parallel(devices=[DEVICE] * 2, choice="sequential"),
            key=KEY,
            count_pulses=True,
        ),
        "only/device0/w only/device1/w only/turn",
    ),
}


def leaf_names(tree):
    paths = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(keys, simple=True, separator="/") for keys, _ in paths]


@pytest.mark.parametrize(("tx", "names"), CASES.values(), ids=CASES)
def test_jax_flax_and_nnx_see_the_stored_names(tx, names):
    state = jax.eval_shape(tx.init, PARAMS)
    assert leaf_names(state.hidden["w"].state) == sorted(names.split())
    stored = serialization.to_state_dict(state)
    assert sorted(traverse_util.flatten_dict(stored, sep="/")) == sorted(leaf_names(state))
    assert serialization.from_state_dict(state, stored) == state
    variables = nnx.state(jax.tree.map(nnx.Variable, state))
    assert sorted(leaf_names(nnx.to_pure_dict(variables))) == sorted(leaf_names(state))


def test_a_tree_of_nones_keeps_the_structure():
    """Such trees serve as `in_axes` and as shardings."""
    state = jax.eval_shape(CASES["choppers"][0].init, PARAMS).hidden
    nones = jax.tree.map(lambda _: None, state)
    assert jax.tree.structure(nones, is_leaf=lambda a: a is None) == jax.tree.structure(state)

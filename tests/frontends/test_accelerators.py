"""What can be shown about GPUs and TPUs without one."""

import re

import jax
import jax.numpy as jnp
import pytest
import trainers
from flax import nnx
from support import KEY
from trainers import Trainer, batch

import jaxanalog as ja


def assert_lowers(function, state, *data):
    """It lowers for both, with no call to the host or to a CPU's library, and no 64-bit array."""
    leaves, structure = jax.tree.flatten(state)

    def flat(leaves, *data):
        return jax.tree.leaves(function(jax.tree.unflatten(structure, leaves), *data))

    exported = jax.export.export(jax.jit(flat), platforms=["cuda", "tpu"])(leaves, *data)
    text = exported.mlir_module()
    assert exported.platforms == ("cuda", "tpu")
    assert "dot_general" in text
    assert set(re.findall(r"custom_call @(\w+)", text)) <= {"cu_threefry2x32_ffi", "Sharding"}
    assert not re.search(r"tensor<(\d+x)*f64>", text)


@pytest.mark.parametrize("method", trainers.METHODS)
def test_a_training_step_lowers(method):
    trainer = Trainer("linen", method, dtype=jnp.bfloat16)
    assert_lowers(trainer.step, jax.eval_shape(trainer.start), *batch(0))


def test_programming_drift_and_inference_lower():
    model = ja.nnx.AnalogConv(2, 4, 3, tile=ja.presets.inference_tile, rngs=nnx.Rngs(0))
    model.eval()

    def infer(model, x):
        return ja.nnx.drift(model, seconds=86_400, key=KEY, memory=ja.presets.pcm_memory)(x)

    assert_lowers(infer, model, jnp.ones((2, 5, 2)))


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_bfloat16_activations_train_float32_devices(api):
    trainer = Trainer(api, "sgd", ja.TileConfig(), dtype=jnp.bfloat16)
    start = trainer.start()
    state, losses = trainers.trained(jax.jit(trainer.step), start, 40)
    y = state[0](batch(0)[0]) if api == "nnx" else trainer.module.apply(state[0], batch(0)[0])
    assert y.dtype == jnp.bfloat16
    assert {a.dtype.name for a in trainers.arrays(state)} <= {"float32", "int32", "uint32"}
    assert losses[-1] < losses[0] / 4

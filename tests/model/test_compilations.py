"""Outside jit, a model's work is compiled once for each shape, and not operation by operation."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import KEY

import jaxanalog as ja


@pytest.fixture
def compilations():
    """Return a function that gives the number of programs that a call has compiled."""
    events = []

    def listen(event, *_, **__):
        events.append(event.endswith("backend_compile_duration"))

    def count(call):
        events.clear()
        call()
        return sum(events)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield count
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_new_shape_costs_a_few_programs_and_more_layers_none(compilations):
    tx = ja.optim.sgd(0.1, ja.presets.gokmen_vlasov, key=KEY)
    tile = ja.presets.training_tile

    def counts(width, depth):
        layers = (
            ja.nnx.AnalogLinear(width, width, tile=tile, rngs=nnx.Rngs(i)) for i in range(depth)
        )
        model, x, pcm = nnx.Sequential(*layers), jnp.ones((2, width)), ja.presets.pcm_memory
        model.eval()
        return {
            "forward": compilations(lambda: model(x)),
            "init": compilations(lambda: tx.init(nnx.state(model, nnx.Param))),
            "drift": compilations(
                lambda: ja.inference.drift(model, seconds=9, key=KEY, memory=pcm)
            ),
        }

    counts(3, 1)
    new_shape = counts(4, 1)
    assert new_shape["init"] == 1
    assert 0 < new_shape["forward"] <= 8
    assert 0 < new_shape["drift"] <= 6  # Programming, its check, drift, and copies of arrays.
    assert counts(4, 3) == dict.fromkeys(new_shape, 0)
